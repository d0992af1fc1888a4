"""What a back end is given and what it gives back: a chain and a batch, reduced to numbers."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

VOCABULARY_LIMIT = 1 << 24  # exclusive: so many weights of 2^40 would overflow 64 bits
SETTINGS_PER_STEP = 5


class Op(enum.IntEnum):
    """The kinds of step, each with its settings in order. core/job.h has the same numbers."""

    VOCAB_SIZE = 0  # size; only ever the first step
    BIAS = 1  # (ids and values; a value of -inf bans)
    ALLOW = 2  # (ids)
    REPETITION_PENALTY = 3  # penalty, window
    PRESENCE_PENALTY = 4  # penalty, window
    FREQUENCY_PENALTY = 5  # penalty, window
    DRY = 6  # multiplier, base, allowed length, window (ids: breakers, each ended by -1)
    TEMPERATURE = 7  # temperature
    DYNAMIC_TEMPERATURE = 8  # low, high, exponent
    TOP_K = 9  # k, keep ties
    TOP_P = 10  # p, fewest kept, keep ties
    MIN_P = 11  # p, fewest kept
    TYPICAL = 12  # p, fewest kept, keep ties
    EPSILON = 13  # epsilon, fewest kept
    ETA = 14  # epsilon, fewest kept
    TOP_H = 15  # h
    TOP_N_SIGMA = 16  # n
    XTC = 17  # probability, threshold, fewest kept, keep ties, coin number (ids: spared)
    MIROSTAT = 18  # tau, eta
    ADAPTIVE_P = 19  # target, decay


class Status(enum.IntFlag):
    """What was wrong with a row of scores. A row can have several faults."""

    OK = 0
    NAN = 1  # it held NaN, which counted as masked
    INFINITE = 2  # it held +inf, and the first one won
    EMPTY = 4  # nothing was left to draw from, so the token is 0


class Step(NamedTuple):
    """One stage as numbers. Each setting is a number, or nested tuples with one for each row."""

    op: Op
    settings: tuple[Any, ...] = ()
    ids: tuple[int, ...] = ()
    values: tuple[float, ...] = ()


class Plan:
    """Steps that a back end runs in one go. `settings` is float64 [*rows, steps, 5]."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = tuple(steps)
        columns = {
            (i, j): np.asarray(setting, np.float64)
            for i, step in enumerate(self.steps)
            for j, setting in enumerate(step.settings)
        }
        # Settings line up from the first axis, the reverse of NumPy's rule: hence the transposes.
        shapes = [column.shape for column in columns.values() if column.ndim]
        try:
            self.shape = np.broadcast_shapes(*(shape[::-1] for shape in shapes))[::-1]
        except ValueError:
            raise ValueError(
                f"per-row settings must be for the same rows, but their shapes are {shapes}"
            ) from None
        self.settings = np.zeros((*self.shape, len(self.steps), SETTINGS_PER_STEP))
        for (i, j), column in columns.items():
            self.settings.T[j, i] = column.T


@dataclass(slots=True)
class Want:
    """What to report besides token, status and state."""

    mass: bool = False  # Outcome.mass, .weight and .cut
    top: int = 0  # Outcome.top_ids and .top_weights, this many a row
    weights: bool = False  # Outcome.weights
    scores: bool = False  # Outcome.scores and .temperature


@dataclass(slots=True)
class Batch:
    """Rows in host memory, numbered in C order over the leading axes of `scores`.

    The other fields are C-contiguous tables. Of a table with m entries, row r of n takes entry
    r * m // n, so that one entry can serve every row, or every position of one sequence.
    """

    scores: NDArray[Any]  # [..., V], any strides: float32, float16, or bfloat16 as uint16
    settings: NDArray[np.float64]  # [m, steps, 5]
    keys: NDArray[np.uint64]  # [m, 3]: seed, stream, position
    history: NDArray[np.int64] | None = None  # [m, length]; negative ids are padding
    mask: NDArray[np.int32] | None = None  # [m, words]: one bit for each allowed id
    state: NDArray[np.float64] | None = None  # [m]; None at the start of a sequence


@dataclass(slots=True)
class Outcome:
    """Arrays with the leading shape of the scores. What was not wanted is None."""

    token: Any  # int64
    status: Any  # uint8
    state: Any = None  # float64: the memory of a last step that has one
    mass: Any = None  # uint64: the total weight drawn from
    weight: Any = None  # uint64: the token's weight
    cut: Any = None  # int64: the id of the last-ranked survivor
    top_ids: Any = None  # int64 [..., top], by rank, padded with -1
    top_weights: Any = None  # uint64 [..., top], padded with 0
    weights: Any = None  # uint64 [..., V]
    scores: Any = None  # float32 [..., V]: edited, untempered, and -inf where cut
    temperature: Any = None  # float64: what those scores are still to be divided by

    @classmethod
    def blank(cls, plan: Plan, shape: tuple[int, ...], want: Want) -> "Outcome":
        """An outcome for scores of this shape, with padding in place and the rest to be filled."""
        rows = shape[:-1]
        outcome = cls(np.empty(rows, np.int64), np.empty(rows, np.uint8))
        if plan.steps and plan.steps[-1].op >= Op.MIROSTAT:
            outcome.state = np.empty(rows)
        if want.mass:
            outcome.mass = np.empty(rows, np.uint64)
            outcome.weight = np.empty(rows, np.uint64)
            outcome.cut = np.empty(rows, np.int64)
        if want.top:
            outcome.top_ids = np.full((*rows, want.top), -1, np.int64)
            outcome.top_weights = np.zeros((*rows, want.top), np.uint64)
        if want.weights:
            outcome.weights = np.zeros(shape, np.uint64)
        if want.scores:
            outcome.scores = np.full(shape, -np.inf, np.float32)
            outcome.temperature = np.empty(rows)
        return outcome

    def tempered_scores(self) -> NDArray[np.float32]:
        """`scores` over their temperature, less a row's top score where that would overflow."""
        scores: NDArray[np.float32] = self.scores
        temperature = self.temperature[..., None].astype(np.float32)
        if np.any(temperature != 1):
            with np.errstate(over="ignore", under="ignore"):
                top = scores.max(axis=-1, keepdims=True)
                overflows = np.isfinite(top) & np.isinf(top / temperature)
                scores = (scores - np.where(overflows, top, np.float32(0))) / temperature
        return scores
