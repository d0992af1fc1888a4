"""One call's inputs as the caller gave them, and their reduction to a batch in host memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from tokensampler import _core
from tokensampler._core import History
from tokensampler.arrays import Array, Framework, find_framework, to_numpy
from tokensampler.backends.text import Text
from tokensampler.caller import warn
from tokensampler.plan import Batch, Plan
from tokensampler.reference import philox
from tokensampler.typing import Ids, Key, Mask

Past: TypeAlias = Ids | Text | _core.History  # of one row, or as ids of each
KEY_BITS = {"seed": 64, "stream": 32, "position": 64}
_INT32 = np.dtype(np.int32)


@dataclass(slots=True)
class Request:
    """The record that every route to a back end takes. Its values have not been checked yet."""

    scores: Array
    framework: Framework
    seed: Key | None = None  # None: take one from the framework's global generator
    stream: Key | None = None  # None: number the rows that seed and position do not tell apart
    position: Key = 0
    tokens: Past | Sequence[Past | None] | None = None
    mask: Mask | Sequence[Mask | None] | None = None
    state: NDArray[np.float64] | float | None = None
    generated: Key | None = None  # a count of the ids after the prompt; None: the position
    given: Key | None = None  # as in `Batch`
    forced: NDArray[np.int64] | None = None  # the token that each row must get, or -1
    host: NDArray[Any] | None = None  # the scores, if they have been read
    unseeded: bool = False  # the caller gave no seed, and the engine has put one in

    @property
    def counted(self) -> bool:
        """Whether the position comes from a counter, which mx.compile would freeze."""
        return self.generated is not None and self.seed is not None and not self.unseeded

    def key(self) -> philox.Key:
        """That of a generation's request, which has one integer for each part."""
        return philox.Key(*cast(tuple[int, int, int], (self.seed, self.stream, self.position)))

    def history_as_it_is(self) -> "Array | _core.History | None":
        """A generation's ids for a GPU, with no wait for those that are lazy."""
        text = self.tokens
        return text.as_it_is(self.framework, self.scores) if isinstance(text, Text) else None

    def to_batch(self, plan: Plan) -> Batch:
        scores = self.framework.read(self.scores) if self.host is None else self.host
        rows = scores.shape[:-1]
        seed = self.framework.fresh_seed() if self.seed is None else self.seed
        batch = Batch(
            scores,
            table("the per-row settings", plan.settings, rows, 2),
            keys(seed, self.stream, self.position, rows),
        )
        if self.tokens is not None:
            batch.history = table("tokens", history(self.tokens), rows, 1)
        if self.mask is not None:
            batch.mask = table("mask", bitmask(self.mask), rows, 1)
            refuse_flags(batch.mask, scores.shape[-1])
        if self.state is not None:
            batch.state = table("state", _state(self.state), rows, 0)
        if self.generated is not None:
            batch.generated = table("position", key_part("position", self.generated), rows, 0)
        if self.given is not None:
            batch.given = table("tokens", to_numpy(self.given).astype(np.int64), rows, 0)
        return batch


def table(name: str, values: NDArray[Any], rows: tuple[int, ...], inner: int) -> NDArray[Any]:
    """A table for `Batch`. All but the last `inner` axes line up with `rows` from the first."""
    split = values.ndim - inner
    outer, entry = values.shape[:split], values.shape[split:]
    while outer and outer[-1] == 1:
        outer = outer[:-1]
    if outer != rows[: len(outer)]:
        if len(outer) > len(rows) or any(
            m not in (1, n) for m, n in zip(outer, rows, strict=False)
        ):
            raise ValueError(
                f"{name} must be for one row or for each, but the rows of "
                f"{name} have shape {values.shape[:split]} and those of the scores {rows}"
            )
        values = np.broadcast_to(values.reshape(outer + entry), rows[: len(outer)] + entry)
        outer = rows[: len(outer)]
    values = values.reshape(math.prod(outer), *entry)
    return values if values.flags.c_contiguous and values.flags.aligned else values.copy()


def _is_word(value: Any, bits: int = 64) -> bool:
    return type(value) is int and 0 <= value < 1 << bits


def key_part(name: str, value: Any) -> NDArray[np.uint64]:
    """A seed, stream or position, or an array of them."""
    bits = KEY_BITS[name]
    if _is_word(value, bits):
        return np.array(value, np.uint64)
    if find_framework(value):
        array = to_numpy(value)
        integers = array.dtype.kind in "iu"
    else:  # as objects, since NumPy would round a list of large and small integers to floats
        array = np.array(value, object)
        integers = all(isinstance(x, int | np.integer) and type(x) is not bool for x in array.flat)
    if not integers or (array.size and not 0 <= int(array.min()) <= int(array.max()) < 1 << bits):
        raise (ValueError if integers else TypeError)(
            f"{name} must be an integer from 0 to 2^{bits} - 1, or one for each row, "
            f"but is {value!r}"
        )
    return array.astype(np.uint64)


def one_key(name: str, value: object) -> int:
    """The seed or stream of one request."""
    part = key_part(name, value)
    if part.ndim:
        raise ValueError(f"{name} must be one integer for one request, but is {part.tolist()}")
    return int(part)


def check_spans(name: str, shape: tuple[int, ...], rows: tuple[int, ...]) -> tuple[int, ...]:
    """The shape with as many axes as `rows`, against which it must broadcast as in NumPy."""
    padded = (1,) * (len(rows) - len(shape)) + shape
    extra = len(padded) - len(rows)
    if any(m not in (1, n) for m, n in zip(padded, (1,) * extra + rows, strict=True)):
        hint = f"; for one value a sequence, use shape ({rows[0]}, 1)" if len(rows) == 2 else ""
        raise ValueError(
            f"{name} has shape {shape}, which does not broadcast to the scores' {rows} rows{hint}"
        )
    if name != "position" and len(shape) == 1 < len(rows) and shape[0] == rows[0] == rows[-1] > 1:
        warn(
            f"{name} has shape {shape}, so it follows the last axis of the scores' {rows} rows, "
            f"while settings follow the first: for one {name} a sequence, give it as "
            f"[[1], [2]] and not as [1, 2], that is with shape ({rows[0]}, 1)"
        )
    return padded[extra:]


def warn_if_positions_share(request: Request) -> None:
    """Of scores [..., T, V] with a stream given, which turns the numbering of the rows off."""
    length = request.scores.shape[-2]
    keys: list[Any] = [request.seed, request.stream, request.position]
    shapes = [key.shape if hasattr(key, "shape") else np.shape(key) for key in keys]
    if length > 1 and all(tuple(shape[-1:]) != (length,) for shape in shapes):
        warn(
            f"the {length} positions of each sequence have one seed, stream and position, so they "
            "share their random numbers: give each its own with position=first + "
            f"np.arange({length}), or draw only the last with last=True"
        )


def default_streams(rows: tuple[int, ...], *spans: tuple[int, ...]) -> NDArray[np.uint64]:
    """0, 1, 2, ... in C order along the axes that none of the padded shapes spans."""
    free = [n if all(span[axis] == 1 for span in spans) else 1 for axis, n in enumerate(rows)]
    return np.arange(math.prod(free), dtype=np.uint64).reshape(free)


def keys(seed: Any, stream: Any, position: Any, rows: tuple[int, ...]) -> NDArray[np.uint64]:
    """[rows, 3]: each row's seed, stream and position."""
    result = np.empty((*rows, 3), np.uint64)
    spans = []
    for column, name, value in (0, "seed", seed), (1, "stream", stream), (2, "position", position):
        if value is not None or name != "stream":
            part = key_part(name, value)
            if part.ndim:
                spans.append(check_spans(name, part.shape, rows))
                part = part.reshape(spans[-1])
            result[..., column] = part
    if stream is None:
        result[..., 1] = default_streams(rows, *spans) if result.size > 3 else 0
    return result.reshape(-1, 3)


def history(tokens: Any) -> NDArray[np.int64]:
    """Token ids [..., length]. Histories of unequal length are padded on the left with -1."""
    if isinstance(tokens, History):
        return tokens.array()
    if isinstance(tokens, list | tuple) and tokens and _is_flat(tokens[0]):
        each = [history(row) for row in tokens]
        longest = max(map(len, each))
        return np.stack([np.pad(row, (longest - len(row), 0), constant_values=-1) for row in each])
    rule = "tokens must be a sequence of integer ids, or one for each row"
    try:
        array = to_numpy(tokens)
    except ValueError:
        if find_framework(tokens):
            raise
        raise TypeError(f"{rule}, but is unevenly nested") from None
    if array.ndim == 0 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"{rule}, but has shape {array.shape} and dtype {array.dtype}")
    return array.astype(np.int64, copy=False)


def _is_flat(ids: Any) -> bool:
    if isinstance(ids, list | tuple):
        return not ids or np.ndim(ids[0]) == 0
    return np.ndim(ids) == 1


def bitmask(mask: Any) -> NDArray[np.int32]:
    if type(mask) is np.ndarray and mask.dtype is _INT32 and mask.ndim:
        return mask
    array = to_numpy(mask)
    if array.ndim == 0 or array.dtype not in (np.int32, np.uint32):
        raise TypeError(
            "mask must be an int32 bitmask [..., ceil(V / 32)] in which bit i % 32 of word i // 32 "
            f"allows token i, but has shape {array.shape} and dtype {array.dtype}"
        )
    return array.view(np.int32)


def refuse_flags(mask: NDArray[np.int32], size: int) -> None:
    """An int32 0 or 1 for each token would pass for a bitmask, and allow the wrong ones."""
    if mask.shape[-1] == size > 1 and mask.size and not (mask & ~1).any():
        raise ValueError(
            f"mask must be a bitmask of {-(-size // 32)} words a row, in which bit i % 32 of word "
            f"i // 32 allows token i, but has a word for each token ({size})"
        )


def _state(state: Any) -> NDArray[np.float64]:
    array = to_numpy(state)
    if array.dtype != np.float64 or not np.isfinite(array).all():
        raise ValueError(f"state must be the .state of an earlier draw, but is {state!r}")
    return array
