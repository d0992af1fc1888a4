"""A call's inputs as tables on the GPU, made without evaluating anything.

A table is [m, width] and, as in `Batch`, its m rows serve m equal runs of the rows of scores.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tokensampler.arrays import Array, Framework, framework_of
from tokensampler.arrays.tracing import is_placeholder, is_traced, mlx
from tokensampler.backends import request
from tokensampler.backends.metal.kernel import FEWEST_ELEMENTS

Shape = tuple[int, ...]


def float_bits(value: Any) -> int:
    return int(np.float32(value).view(np.uint32))


def word_table(rows: Sequence[Any]) -> Array:
    """uint32 rows, padded with 0. It is no lazy array, so any thread can use it."""
    words = np.zeros((len(rows), max(FEWEST_ELEMENTS, *map(len, rows))), np.uint32)
    for padded, row in zip(words, rows, strict=True):
        padded[: len(row)] = row
    return mlx().array(words)


def widened(table: Array, fill: float) -> Array:
    """The table, padded on the right if it is empty or too small to stay in device memory."""
    if table.size >= FEWEST_ELEMENTS:
        return table
    mx = mlx()
    padding = mx.full((len(table), FEWEST_ELEMENTS), fill, table.dtype)
    return mx.concatenate([table, padding], axis=1)


def lined_up(name: str, table: Array, outer: Shape, rows: Shape) -> Array:
    """A table with a row for each index of `outer`, which lines up with `rows` from the first."""
    if len(table) == 1:
        return table
    entries = request.table(name, np.arange(len(table)).reshape(outer), rows, 0)
    return table if len(entries) == len(table) else table[mlx().array(entries)]


def _flat(values: Array) -> Array:
    return values.reshape(math.prod(values.shape[:-1]), values.shape[-1])


def scores_table(scores: Array, framework: Framework) -> Array:
    mx = mlx()
    if framework.name != "mlx":
        host = framework.read(scores)
        scores = mx.array(np.ascontiguousarray(host))
        if host.dtype == np.uint16:
            scores = scores.view(mx.bfloat16)
    elif scores.dtype not in (mx.float32, mx.float16, mx.bfloat16):
        scores = framework.float32_copy(scores)
    return mx.contiguous(_flat(scores))  # once, rather than for each kernel


def history_table(tokens: Any, rows: Shape) -> Array:
    mx = mlx()
    if not (isinstance(tokens, mx.array) and tokens.ndim and _holds_integers(tokens)):
        tokens = mx.array(np.ascontiguousarray(request.history(tokens)))
    table = lined_up("tokens", _flat(tokens).astype(mx.int64), tokens.shape[:-1], rows)
    return widened(table, -1)


def mask_table(mask: Any, rows: Shape, size: int) -> Array:
    """Only a mask with a word for each of `size` tokens is read: it may be flags and no bitmask."""
    mx = mlx()
    if not (isinstance(mask, mx.array) and mask.ndim and mask.dtype in (mx.int32, mx.uint32)):
        mask = mx.array(np.ascontiguousarray(request.bitmask(mask)))
    table = lined_up("mask", _flat(mask), mask.shape[:-1], rows)
    if mask.shape[-1] == size > 1:  # a placeholder has no values, so its shape alone decides
        words = np.zeros(size, np.int32) if is_placeholder(mask) else request.bitmask(mask)
        request.refuse_flags(words, size)
    return widened(table, 0).astype(mx.uint32)


def _holds_integers(array: Array) -> bool:
    return bool(mlx().issubdtype(array.dtype, mlx().integer))


def fresh_seed() -> Array:
    """The seed that the CPU would take from MLX's global generator, as a lazy uint64."""
    mx = mlx()
    framework: Any = framework_of(mx.array(0))
    return framework.seed_halves().view(mx.uint64).reshape(())


def key_tables(seed: Any, stream: Any, position: Any, rows: Shape) -> list[Array]:
    """Seeds, streams and positions as in `request.keys`: uint64 tables whose first column counts.

    The values of MLX arrays are not read, so their range is not checked.
    """
    given = {"seed": fresh_seed() if seed is None else seed, "position": position}
    if stream is not None:
        given["stream"] = stream
    parts, spans = {}, {}
    for name, value in given.items():
        is_lazy = isinstance(value, mlx().array) and _holds_integers(value)
        parts[name] = value if is_lazy else request.key_part(name, value)
        spans[name] = request.check_spans(name, tuple(parts[name].shape), rows)
    if stream is None:
        parts["stream"] = request.default_streams(rows, *spans.values())
        spans["stream"] = parts["stream"].shape
    return [_key_table(name, parts[name], spans[name], rows) for name in request.KEY_BITS]


def _key_table(name: str, part: Array, outer: Shape, rows: Shape) -> Array:
    mx = mlx()
    shape = part.size, 1 if part.size >= FEWEST_ELEMENTS else FEWEST_ELEMENTS
    if isinstance(part, np.ndarray):
        table = mx.array(part.repeat(shape[1]).reshape(shape))
    else:
        table = mx.broadcast_to(part.astype(mx.uint64).reshape(-1, 1), shape)
    return lined_up(name, table, outer, rows)


def over_rows(function: Callable[..., Sequence[Array]], *tables: Array) -> Sequence[Array]:
    """function(*tables), whose results lead with the rows of scores, with a rule for mx.vmap.

    The mapped axis becomes more rows of every table, so each kernel still runs once.
    """
    if not any(map(is_traced, tables)):
        return function(*tables)
    mx = mlx()

    def mapped(inputs: Sequence[Array], axes: Sequence[int | None]) -> tuple[Any, Any]:
        pairs = list(zip(inputs, axes, strict=True))
        size = next(x.shape[axis] for x, axis in pairs if axis is not None)
        stacks = [
            mx.broadcast_to(x, (size, *x.shape)) if axis is None else mx.moveaxis(x, axis, 0)
            for x, axis in pairs
        ]
        results = over_rows(function, *(mx.contiguous(_flat(stack)) for stack in stacks))
        results = tuple(x.reshape(size, len(x) // size, *x.shape[1:]) for x in results)
        return results, (0,) * len(results)

    custom = mx.custom_function(lambda *inputs: tuple(function(*inputs)))
    custom.vmap(mapped)
    results: Sequence[Array] = custom(*map(mx.stop_gradient, tables))
    return results
