"""The shapes of MLX's `categorical`, and how they become the tables that the back ends take."""

import functools
import math
import operator
from collections.abc import Iterable
from typing import SupportsIndex

import numpy as np

from tokensampler.arrays import Array, framework_of
from tokensampler.arrays.tracing import mlx

AXIS_LIMIT = 1 << 31  # exclusive, as in MLX

Shape = tuple[int, ...]


class Layout:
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
        self._ordered_shape = [shape[axis] for axis in self.order]
        self._inverse_order = [self.order.index(axis) for axis in range(len(shape))]

    def to_rows(self, array: Array) -> Array:
        return array.transpose(self.order).reshape(self.rows, self.count)

    def from_rows(self, table: Array) -> Array:
        return table.reshape(self._ordered_shape).transpose(self._inverse_order)


_layout = functools.lru_cache(maxsize=64)(Layout)  # making one costs as much as a short row's draws


def draw_layout(rows: Shape, shape: Iterable[int] | None, num_samples: int | None) -> Layout:
    if num_samples is not None:
        if shape is not None:
            raise ValueError(
                f"give shape or num_samples, not both, but they are {shape!r} and {num_samples!r}"
            )
        layout = _layout((*rows, 1), (*rows, _size("num_samples", num_samples)))
    elif shape is not None:
        if not np.iterable(shape):
            raise TypeError(f"shape must be a sequence of integers, but is {shape!r}")
        shape = tuple(_size("each size in shape", size) for size in shape)
        pairs = zip(reversed(rows), reversed(shape), strict=False)
        if len(shape) < len(rows) or any(n not in (1, size) for n, size in pairs):
            raise ValueError(
                f"shape must be one that the logits' {rows} rows broadcast to, but is {shape}"
            )
        layout = _layout(rows, shape)
    else:
        layout = _layout(rows, rows)
    if layout.rows != 1 and 0 in layout.shape:  # MLX's rule
        raise ValueError(
            f"only a single row can give an empty result, but the logits have {rows} rows "
            f"and the result would have shape {layout.shape}"
        )
    return layout


def _size(name: str, value: SupportsIndex) -> int:
    size = _integer(name, value)
    if not 0 <= size < AXIS_LIMIT:  # to MLX, an integer beyond 32 bits is of the wrong type
        raise (ValueError if size < 0 else TypeError)(
            f"{name} must be an integer from 0 to 2^31 - 1, but is {value!r}"
        )
    return size


def _integer(name: str, value: SupportsIndex) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, but is {value!r}") from None


def categories_last(logits: Array, axis: int) -> tuple[Array, Shape, int]:
    """A view of the logits with the categories last, the shape of the rows, and their length.

    This comes before any cast, which takes a large offset off float64 rows along the last axis.
    """
    shape = tuple(logits.shape)
    axis = _integer("axis", axis)
    if not -len(shape) <= axis < len(shape):
        raise IndexError(f"axis must be an axis of logits of shape {shape}, but is {axis}")
    axis %= len(shape)
    check_length("logits", shape[axis], shape)
    if axis < len(shape) - 1:
        logits = _move_last(logits, axis)
    return logits, shape[:axis] + shape[axis + 1 :], shape[axis]


def _move_last(array: Array, axis: int) -> Array:
    name = framework_of(array).name
    if name == "mlx":
        mx = mlx()
        stream = mx.cpu if array.dtype == mx.float64 else None  # no GPU has float64
        return mx.moveaxis(array, axis, -1, stream=stream)
    return (
        np.moveaxis(array, axis, -1) if isinstance(array, np.ndarray) else array.movedim(axis, -1)
    )


def check_length(name: str, length: int, shape: Shape) -> None:
    if not 0 < length < AXIS_LIMIT:
        raise ValueError(
            f"{name} must have 1 to 2^31 - 1 categories, but has {length} in shape {tuple(shape)}"
        )
