"""Steps with memory. Each ends a plan, and its state is one float64 for each row."""

import numpy as np

from tokensampler.reference.arithmetic import log2
from tokensampler.reference.cuts import count_at_least
from tokensampler.reference.row import Ranking, Row


def _probability(ranking: Ranking, token: int) -> float:
    return float(ranking.weights[ranking.ids == token].sum()) / float(ranking.mass)


class MirostatMemory:
    """Mirostat 2. The state is mu, the most surprise in bits that a kept token may have."""

    def __init__(self, state: float | None, tau: float, eta: float) -> None:
        self.state = 2 * tau if state is None else state
        self.tau, self.eta = tau, eta

    def apply(self, row: Row) -> None:
        row.keep_top(max(count_at_least(row.rank(), -self.state), 1))
        self.drawn_from = row.rank()

    def observe(self, token: int) -> None:
        if probability := _probability(self.drawn_from, token):  # a given token may have none
            self.state -= self.eta * (-log2(probability) - self.tau)


class AdaptivePMemory:
    """The state is a moving average of the probabilities that the chosen tokens came in with."""

    WIDTH, PEAK, SHARPNESS = np.float32(0.3), np.float32(5), np.float32(10)

    def __init__(self, state: float | None, target: float, decay: float) -> None:
        self.state = target if state is None else state
        self.target, self.decay = target, decay

    def apply(self, row: Row) -> None:
        self.before = before = row.rank()
        aim = np.float32(min(max(2 * self.target - self.state, 0.0), 1.0))
        probabilities = before.weights.astype(np.float32) * np.float32(1 / float(before.mass))
        with np.errstate(under="ignore"):
            d = np.abs(probabilities - aim) / self.WIDTH
            row.scores[before.ids] = self.PEAK - self.SHARPNESS * d * d / (np.float32(1) + d)
        row.temperature = 1.0

    def observe(self, token: int) -> None:
        if token in self.before.ids:
            probability = _probability(self.before, token)
            self.state = self.decay * self.state + (1 - self.decay) * probability
