"""One row on its way through a plan."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokensampler.reference import arithmetic
from tokensampler.reference.arithmetic import Floats
from tokensampler.reference.philox import Key


@dataclass
class Ranking:
    """The survivors of a row, by score descending and then id ascending."""

    ids: NDArray[np.intp]
    scores: Floats
    exponents: Floats
    weights: NDArray[np.uint64]

    @property
    def mass(self) -> int:
        return int(self.weights.sum())

    @property
    def log2_mass(self) -> float:
        """The top token's surprise in bits. Any token's is this less its exponent."""
        return arithmetic.log2(float(self.mass) / arithmetic.TOP_WEIGHT)

    @property
    def depths(self) -> Floats:
        """How many bits each token lies below the top one, as far as weights can tell."""
        return -np.maximum(self.exponents, arithmetic.LOWEST_EXPONENT)

    @property
    def moments(self) -> NDArray[np.uint64]:
        """Weight times depth, as integers, so that their sum does not depend on its order."""
        products: Floats = self.weights.astype(np.float32) * self.depths
        return np.rint(products).astype(np.uint64)

    @property
    def mean_depth(self) -> float:
        return float(int(self.moments.sum())) / float(self.mass)

    @property
    def entropy(self) -> float:
        """In bits."""
        return self.log2_mass + self.mean_depth


@dataclass
class Row:
    scores: Floats  # -inf where masked or cut; never NaN
    key: Key
    history: list[int]
    generated: int  # how many of the history's last tokens are not the prompt's
    allowed: NDArray[np.bool_]  # by the vocabulary's size and the bitmask
    temperature: float = 1.0

    def recent(self, window: float, spares_prompt: float = False) -> list[int]:
        length = min(window, self.generated) if spares_prompt else window
        return self.history[int(max(len(self.history) - length, 0)) :]

    def rank(self) -> Ranking:
        """Rank the survivors, of which there is at least one and none is +inf."""
        ids = np.flatnonzero(self.scores > -np.inf)
        ids = ids[np.argsort(-arithmetic.rank_key(self.scores[ids]), kind="stable")]
        scores = self.scores[ids]
        exponents = arithmetic.exponents(scores, scores[0], arithmetic.scale_of(self.temperature))
        return Ranking(ids, scores, exponents, arithmetic.weights(exponents))

    def drop(self, ids: NDArray[np.intp]) -> None:
        self.scores[ids] = -np.inf

    def keep_top(self, count: int) -> None:
        self.drop(self.rank().ids[count:])
