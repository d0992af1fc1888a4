"""Many draws from one distribution, by searching its stored fixed-point CDF."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tokensampler.arrays import Array, dtype_name, find_framework, framework_of, to_numpy
from tokensampler.arrays.tracing import mlx
from tokensampler.backends.cpu import cdf as native
from tokensampler.backends.metal import search as metal

AXIS_LIMIT = 1 << 31  # exclusive, as in MLX

Shape = tuple[int, ...]


def categorical(
    logits: Array,
    axis: int = -1,
    shape: Sequence[int] | None = None,
    num_samples: int | None = None,
    key: Array | None = None,
    *,
    seed: int | None = None,
    replace: bool = True,
) -> Array:
    """Draw uint32 indices from softmax(logits), as `mx.random.categorical` does.

    M draws from N categories take O(N + M) memory. The first +inf wins, NaN is masked, and a row
    of only NaN and -inf gives 0.

    Args:
        logits: a NumPy, torch or MLX array, never changed.
        axis: the axis of the categories. The other axes are the rows.
        shape: the shape of the result, to which the rows must broadcast. By default, theirs.
        num_samples: in place of `shape`, this many draws from each row, along a new last axis.
        key: two uint32 values. `mx.random.key(s)` gives the draws of `seed=s`.
        seed: in place of `key`, an integer below 2^64. With neither, the call takes a seed from
            the global generator of the logits' framework.
        replace: if false, a row's draws are all different, and each is in proportion to the
            weights of the categories that are left. A row with too few categories that have weight
            is refused, as is a call under `mx.compile` or `mx.vmap`.
    """
    framework = framework_of(logits, "logits")
    order, rows, length = _split_axis(logits, axis)
    layout = _draw_layout(rows, shape, num_samples)
    table = (layout.rows, length)
    _check_replace(replace, layout.count, length)
    randomness = _randomness(key, seed, logits)
    if framework.name == "mlx" and _traced(logits, randomness):
        if not replace:
            raise ValueError(
                "replace=False must count the categories that have weight, which cannot be done "
                "under mx.compile or mx.vmap: call it outside, on the whole batch"
            )
        from tokensampler.backends import traced_cdf

        scores = framework.float32_copy(logits).transpose(order).reshape(table)
        key = traced_cdf.key_of(randomness)
        return layout.from_rows(traced_cdf.categorical(scores, key, layout.count))
    scores = framework.read(logits).transpose(order).reshape(table)
    if replace:
        draws = native.categorical(scores, _seed_of(randomness), layout.count)
    else:
        draws, drawn = native.without_replacement(scores, _seed_of(randomness), layout.count)
        _check_drawn(drawn, layout.count, rows)
    return framework.from_numpy(np.asarray(layout.from_rows(draws), order="C"), logits)


def fixed_point_cdf(logits: Array, axis: int = -1) -> Array:
    """The inclusive uint64 CDF that `categorical` searches, with the categories last.

    Each row has the finest power-of-two grid on which its total fits, so the total exceeds 2^62.
    """
    framework = framework_of(logits, "logits")
    order, rows, length = _split_axis(logits, axis)
    table = (math.prod(rows), length)
    if framework.name == "mlx" and _traced(logits):
        from tokensampler.backends import traced_cdf

        scores = framework.float32_copy(logits).transpose(order).reshape(table)
        return traced_cdf.fixed_point_cdf(scores).reshape(*rows, length)
    cdf = native.fixed_point_cdf(framework.read(logits).transpose(order).reshape(table))
    return framework.from_numpy(cdf.reshape(*rows, length), logits)


def categorical_search(cdf: Array, bits: Array) -> Array:
    """For each word, the first index whose CDF value exceeds floor(word * total / 2^width).

    Args:
        cdf: uint64 [..., N], never decreasing along a row, which is not checked. A row's total
            is its last value, and a total of 0 gives index 0.
        bits: uint32 or uint64 words [..., M]. The leading axes broadcast against the CDF's.

    Returns:
        uint32 [..., M], in the framework of `cdf`.
    """
    framework = framework_of(cdf, "cdf")
    _check_words("cdf", cdf, "uint64")
    _check_words("bits", bits, "uint32", "uint64")
    *rows, length = cdf.shape
    _check_length("cdf", length, cdf.shape)
    try:
        shape = (*np.broadcast_shapes(rows, bits.shape[:-1]), bits.shape[-1])
    except ValueError:
        raise ValueError(
            "the leading axes of cdf and bits must broadcast, but their shapes are "
            f"{tuple(cdf.shape)} and {tuple(bits.shape)}"
        ) from None
    layout = _Layout((*rows, 1), shape)
    if framework.name == "mlx" and (search := _lazy_search(cdf, bits)):
        mx = mlx()
        words = mx.broadcast_to(bits if _is_mlx(bits) else mx.array(to_numpy(bits)), shape)
        return layout.from_rows(search(cdf.reshape(layout.rows, length), layout.to_rows(words)))
    words = layout.to_rows(np.broadcast_to(to_numpy(bits), shape))
    found = native.search(to_numpy(cdf).reshape(layout.rows, length), words)
    return framework.from_numpy(np.asarray(layout.from_rows(found), order="C"), cdf)


class _Layout:
    """Between an array of `shape` and a table [rows, count] of what belongs to each row.

    The rows broadcast to `shape`. A row's entries are in C order over the axes that it spreads on.
    """

    def __init__(self, rows: Shape, shape: Shape) -> None:
        self.shape = shape
        self.rows = math.prod(rows)
        own = [axis for axis, n in enumerate(rows, len(shape) - len(rows)) if n != 1]
        spread = [axis for axis in range(len(shape)) if axis not in own]
        self.order = own + spread
        self.count = math.prod([shape[axis] for axis in spread])

    def to_rows(self, array: Array) -> Array:
        return array.transpose(self.order).reshape(self.rows, self.count)

    def from_rows(self, table: Array) -> Array:
        ordered = table.reshape([self.shape[axis] for axis in self.order])
        return ordered.transpose([self.order.index(axis) for axis in range(len(self.order))])


def _draw_layout(rows: Shape, shape: Any, num_samples: Any) -> _Layout:
    if num_samples is not None:
        if shape is not None:
            raise ValueError(
                f"give shape or num_samples, not both, but they are {shape!r} and {num_samples!r}"
            )
        layout = _Layout((*rows, 1), (*rows, _size("num_samples", num_samples)))
    elif shape is not None:
        if not np.iterable(shape):
            raise TypeError(f"shape must be a sequence of integers, but is {shape!r}")
        shape = tuple(_size("each size in shape", size) for size in shape)
        pairs = zip(reversed(rows), reversed(shape), strict=False)
        if len(shape) < len(rows) or any(n not in (1, size) for n, size in pairs):
            raise ValueError(
                f"shape must be one that the logits' {rows} rows broadcast to, but is {shape}"
            )
        layout = _Layout(rows, shape)
    else:
        layout = _Layout(rows, rows)
    if layout.rows != 1 and 0 in layout.shape:  # MLX's rule
        raise ValueError(
            f"only a single row can give an empty result, but the logits have {rows} rows "
            f"and the result would have shape {layout.shape}"
        )
    return layout


def _size(name: str, value: Any) -> int:
    size = _integer(name, value)
    if not 0 <= size < AXIS_LIMIT:  # to MLX, an integer beyond 32 bits is of the wrong type
        raise (ValueError if size < 0 else TypeError)(
            f"{name} must be an integer from 0 to 2^31 - 1, but is {value!r}"
        )
    return size


def _integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, but is {value!r}") from None


def _split_axis(logits: Array, axis: int) -> tuple[list[int], Shape, int]:
    """The order of axes that puts the categories last, the shape of the rows, and their length."""
    rows, order = list(logits.shape), list(range(logits.ndim))
    axis = _integer("axis", axis)
    if not -len(rows) <= axis < len(rows):
        raise IndexError(f"axis must be an axis of logits of shape {tuple(rows)}, but is {axis}")
    order.append(order.pop(axis))
    length = rows.pop(axis)
    _check_length("logits", length, logits.shape)
    return order, tuple(rows), length


def _check_length(name: str, length: int, shape: Shape) -> None:
    if not 0 < length < AXIS_LIMIT:
        raise ValueError(
            f"{name} must have 1 to 2^31 - 1 categories, but has {length} in shape {tuple(shape)}"
        )


def _check_replace(replace: object, count: int, length: int) -> None:
    if not isinstance(replace, bool | np.bool_):
        raise TypeError(f"replace must be True or False, but is {replace!r}")
    if not replace and count > length:
        raise ValueError(
            f"replace=False cannot take {count} samples from a row of {length} categories"
        )


def _check_drawn(drawn: list[int], count: int, rows: Shape) -> None:
    if drawn and (fewest := min(drawn)) < count:
        index = [int(i) for i in np.unravel_index(drawn.index(fewest), rows)]
        raise ValueError(
            f"replace=False cannot take {count} samples from {f'row {index}' if rows else 'a row'} "
            f"in which the number of categories that have weight is {fewest}. A category has none "
            "if its logit is NaN or -inf, if its probability is below about 2^-64, or if another "
            "is the row's first +inf"
        )


def _check_words(name: str, array: Array, *dtypes: str) -> None:
    framework_of(array, name)
    if dtype_name(array) not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(dtypes)}, but has {array.dtype}")
    if array.ndim == 0:
        raise ValueError(f"{name} must have at least one axis, but has shape ()")


def _randomness(key: Any, seed: Any, logits: Array) -> int | Array:
    """A checked seed, or a key, whose values cannot be looked at yet because it may be traced."""
    if key is not None:
        if seed is not None:
            raise ValueError(f"give key or seed, not both, but there is a key and seed is {seed!r}")
        framework_of(key, "key")
        if key.shape != (2,) or dtype_name(key) != "uint32":
            raise ValueError(
                "key must be two uint32 values, as from mx.random.key, but has shape "
                f"{tuple(key.shape)} and dtype {key.dtype}"
            )
        return key if _is_mlx(key) else _seed_of(key)
    if seed is None:
        if _is_mlx(logits):
            mx = mlx()
            return mx.random.randint(0, 2**31 - 1, (2,), mx.uint32)
        return framework_of(logits).fresh_seed()
    if _traced(seed):
        raise TypeError("seed must be an integer, but is a traced array: pass a key as key=")
    value = to_numpy(seed).tolist() if find_framework(seed) else seed
    is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not is_integer or not 0 <= int(value) < 1 << 64:
        raise (ValueError if is_integer else TypeError)(
            f"seed must be an integer from 0 to 2^64 - 1, but is {seed!r}"
        )
    return int(value)


def _seed_of(randomness: int | Array) -> int:
    if isinstance(randomness, int):
        return randomness
    high, low = to_numpy(randomness).tolist()
    return int(high << 32 | low)


def _is_mlx(value: object) -> bool:
    framework = find_framework(value)
    return framework is not None and framework.name == "mlx"


def _traced(*values: object) -> bool:
    """Whether any is an MLX array inside a transformation. If not, they start to be evaluated."""
    if arrays := [value for value in values if _is_mlx(value)]:
        try:
            mlx().async_eval(arrays)
        except ValueError as error:
            if "transformation" not in str(error):
                raise
            return True
    return False


def _lazy_search(cdf: Array, bits: Array) -> Callable[[Array, Array], Array] | None:
    """A search of MLX tables that reads nothing back, or None if the CPU is to do it."""
    if _traced(cdf, bits):
        from tokensampler.backends import traced_cdf

        return traced_cdf.search
    return metal.search if metal.is_usable(dtype_name(bits)) else None
