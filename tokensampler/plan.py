"""What a back end is given and what it gives back: a chain and a batch, reduced to numbers."""

import enum
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokensampler.operations import Kind
from tokensampler.operations import Op as Op

VOCABULARY_LIMIT = 1 << 24  # exclusive: a sum of so many weights of 2^40 would overflow 64 bits
SETTINGS_PER_STEP = 5
UNLIMITED = 2.0**53  # a count that no row or history reaches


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


def sequences_in(ids: tuple[int, ...]) -> Iterator[list[int]]:
    """The sequences in a step's ids, each of which is ended by -1."""
    start = 0
    while start < len(ids):
        end = ids.index(-1, start)
        yield list(ids[start:end])
        start = end + 1


def _reach(step: Step) -> float:
    if step.op.reach == "window":
        return float(np.max(step.settings[step.op.settings.index("window")]))
    if step.op.reach == "sequence":
        return max(map(len, sequences_in(step.ids)), default=1) - 1
    return UNLIMITED if step.op.reach else 0


class Plan:
    """Steps that a back end runs in one go.

    Attributes:
        settings: float64 [*shape, steps, 5], where `shape` is that of the per-row settings.
        reach: no step looks at more of the last tokens of the history than these.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = tuple(steps)
        self.needs_history = any(step.op.reach for step in self.steps)
        self.has_memory = any(step.op.kind == Kind.MEMORY for step in self.steps)
        self.reach = int(max(map(_reach, self.steps), default=0))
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

    def steps_with(self, settings: list[list[float]]) -> list[Step]:
        """The steps as one row has them, given its entry of `settings`."""
        return [
            step._replace(settings=tuple(values[: len(step.settings)]))
            for step, values in zip(self.steps, settings, strict=True)
        ]


@dataclass(slots=True)
class Want:
    """What to report besides token, status and state."""

    mass: bool = False  # Outcome.mass, .weight and .cut
    top: int = 0  # Outcome.top_ids and .top_weights, this many a row
    weights: bool = False  # Outcome.weights
    scores: bool = False  # Outcome.scores and .temperature
    surprise: bool = False  # Outcome.surprise
    spread: bool = False  # Outcome.entropy and .kept
    logprob: bool = False  # with `mass` alone: a GPU may give a lazy Outcome.logprob in its place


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
    generated: NDArray[np.uint64] | None = None  # [m]: tokens after the prompt; None: the position
    given: NDArray[np.int64] | None = None  # [m]: a token to report on and learn from, not drawn

    def row(self, number: int) -> "Batch":
        """One of the rows, as a batch of its own."""
        shape = self.scores.shape[:-1]
        tables: list[Any] = []
        for field in fields(self)[1:]:
            table = getattr(self, field.name)
            first = 0 if table is None else number * len(table) // math.prod(shape)
            tables.append(None if table is None else table[first : first + 1])
        return Batch(self.scores[np.unravel_index(number, shape) if shape else ()], *tables)


@dataclass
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
    surprise: Any = None  # float64: the token's, in bits, from its score, so finite at weight 0
    entropy: Any = None  # float64, in bits
    kept: Any = None  # int64: how many tokens survived
    logprob: Any = None  # float32: log(weight / mass)
    receipt: Any = None  # of a lazy token, if its back end has made one: see arrays/backlog.py

    @classmethod
    def blank(cls, plan: Plan, shape: tuple[int, ...], want: Want) -> "Outcome":
        """An outcome for scores of this shape, with padding in place and the rest to be filled."""
        rows = shape[:-1]
        outcome = cls(np.empty(rows, np.int64), np.empty(rows, np.uint8))
        if plan.has_memory:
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
        if want.surprise:
            outcome.surprise = np.empty(rows)
        if want.spread:
            outcome.entropy, outcome.kept = np.empty(rows), np.empty(rows, np.int64)
        return outcome

    def row(self, number: int) -> "Outcome":
        """One of the rows, counted in C order."""
        index = np.unravel_index(number, self.token.shape) if self.token.ndim else ()
        return replace(self, **{k: v[index] for k, v in vars(self).items() if v is not None})

    def with_rows(self, chosen: NDArray[np.bool_], other: "Outcome") -> "Outcome":
        """This outcome, with the chosen rows taken from another. Both are on the host."""
        merged = {}
        for name, own in vars(self).items():
            if own is not None and (theirs := getattr(other, name)) is not None:
                where = chosen.reshape(chosen.shape + (1,) * (np.ndim(own) - chosen.ndim))
                merged[name] = np.where(where, theirs, own)
        return replace(self, **merged)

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
