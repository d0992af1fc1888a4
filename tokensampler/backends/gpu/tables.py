"""A call's inputs as tables on the GPU, made without waiting for it.

A table is [m, width] and, as in `Batch`, its m rows serve m equal runs of the rows of scores.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokensampler import _core
from tokensampler.arrays import Array, Framework, dtype_name
from tokensampler.backends import request
from tokensampler.backends.gpu import sequence
from tokensampler.backends.gpu.kernel import FORMATS, PADDED_WIDTH
from tokensampler.backends.gpu.launcher import Launcher, Shape
from tokensampler.backends.gpu.thoughts import NO_TOKEN, HostIds, ThoughtLimit, last_ids

_NO_IDS = np.empty(0, np.int64)


def lined_up(launcher: Launcher, name: str, table: Array, outer: Shape, rows: Shape) -> Array:
    """A table with a row for each index of `outer`, which lines up with `rows` from the first."""
    if len(table) == 1:
        return table
    entries = request.table(name, np.arange(len(table)).reshape(outer), rows, 0)
    return table if len(entries) == len(table) else table[launcher.upload(entries)]


def flat(values: Array) -> Array:
    return values.reshape(math.prod(values.shape[:-1]), values.shape[-1])


def _holds_integers(launcher: Launcher, value: object) -> bool:
    return launcher.holds(value) and "int" in dtype_name(value)


def scores_table(launcher: Launcher, scores: Array, framework: Framework) -> Array:
    if not launcher.holds(scores):
        scores = launcher.upload(framework.read(scores))
    elif dtype_name(scores) not in FORMATS:
        scores = framework.float32_copy(scores)
    return launcher.widened(flat(scores), -np.inf)


def host_ids(tokens: Any) -> HostIds:
    """One row's history, or None, on the host. This alone reads ids that are on the GPU."""
    if isinstance(tokens, _core.History):
        return tokens
    return request.history([] if tokens is None else tokens)


def _history(launcher: Launcher, tokens: Any, window: int) -> Array:
    if _holds_integers(launcher, tokens) and tokens.ndim:
        return launcher.cast(tokens, "int64")
    ids = host_ids(tokens)
    if isinstance(ids, _core.History):
        return launcher.upload(last_ids(ids, window))
    end = ids[..., max(ids.shape[-1] - window, 0) :]
    return launcher.upload(ids if (end < 0).any() else end)  # padding does not count


def history_table(launcher: Launcher, tokens: Any, rows: Shape, window: int) -> Array:
    """At least the last `window` tokens of each history."""
    ids = _history(launcher, tokens, window)
    return launcher.widened(lined_up(launcher, "tokens", flat(ids), ids.shape[:-1], rows), -1)


def recalled(launcher: Launcher, history: Array, window: int) -> Array:
    """The recent tokens of a table of histories, newest first, at the cost of a dispatch."""
    width = sequence.recall_width(history.shape[1], window)
    return launcher.run(sequence.recall, width, history, reuse=False)[0]


def recent_table(launcher: Launcher, each: Sequence[Any], windows: Sequence[int]) -> Array:
    """The same from a history or None for each row. Those all on the host need no dispatch."""
    pairs, window = list(zip(each, windows, strict=True)), max(windows)
    if any([size and launcher.holds(ids) for ids, size in pairs]):
        rows = [_history(launcher, ids if size else None, size) for ids, size in pairs]
        return recalled(launcher, launcher.widened(launcher.stacked(rows, NO_TOKEN), -1), window)
    ends = [last_ids(host_ids(ids), size)[::-1] if size else _NO_IDS for ids, size in pairs]
    width = sequence.recall_width(max(map(len, ends)), window)
    return launcher.upload(_padded(ends, width, NO_TOKEN))


def _padded(rows: Sequence[NDArray[Any]], width: int, fill: int) -> NDArray[Any]:
    """A table of arrays of one dtype, each cut or padded on the right to this width."""
    if len(rows) == 1 and len(rows[0]) == width:
        return rows[0][None]
    table = np.empty((len(rows), width), rows[0].dtype)
    for padded, row in zip(table, rows, strict=True):
        padded[: len(row)], padded[len(row) :] = row[:width], fill
    return table


def forced_table(
    launcher: Launcher, each: Sequence[Any], limits: Sequence[list[ThoughtLimit]], size: int
) -> Array:
    """For each row's history and thinking budgets, the ids that are due and that the row has."""
    due = [[x.due(host_ids(ids)) for x in own] for ids, own in zip(each, limits, strict=True)]
    table = np.full((len(due), max(PADDED_WIDTH, *map(len, due))), NO_TOKEN, np.int64)
    for row, ids in zip(table, due, strict=True):
        row[: len(ids)] = [token if token < size else NO_TOKEN for token in ids]
    return launcher.upload(table)


def _host_mask(mask: Any, size: int) -> NDArray[np.uint32]:
    words = request.bitmask(mask)
    request.refuse_flags(words, size)
    return words.view(np.uint32)


def _mask(launcher: Launcher, mask: Any, size: int) -> Array:
    """Only a mask with a word for each of `size` tokens is read: it may be flags and no bitmask."""
    if not (launcher.holds(mask) and mask.ndim and dtype_name(mask) in ("int32", "uint32")):
        return launcher.upload(_host_mask(mask, size))
    if mask.shape[-1] == size > 1:  # if it has no values, its shape alone decides
        words = request.bitmask(mask) if launcher.has_values(mask) else np.zeros(size, np.int32)
        request.refuse_flags(words, size)
    return launcher.cast(mask, "uint32")


def mask_table(launcher: Launcher, mask: Any, rows: Shape, size: int) -> Array:
    words = _mask(launcher, mask, size)
    return launcher.widened(lined_up(launcher, "mask", flat(words), words.shape[:-1], rows), 0)


def masks_table(launcher: Launcher, each: Sequence[Any], size: int) -> Array:
    """The same from a mask or None for each row. If all are on the host, they go up as one."""
    width = max(-(-size // 32), PADDED_WIDTH)
    each = [_everything(width) if mask is None else mask for mask in each]
    if any(map(launcher.holds, each)):
        return launcher.widened(launcher.stacked([_mask(launcher, x, size) for x in each], 0), 0)
    return launcher.upload(_padded([_host_mask(mask, size) for mask in each], width, 0))


@functools.lru_cache(maxsize=4)
def _everything(width: int) -> NDArray[np.int32]:
    return np.full(width, -1, np.int32)


def key_tables(
    launcher: Launcher, seed: Any, stream: Any, position: Any, rows: Shape
) -> list[Array]:
    """Seeds, streams and positions as in `request.keys`, for `seed_in` and its like in integers.h.

    The positions also serve as counts. The range of arrays on the GPU is not checked.
    """
    number = 0 if stream is None and math.prod(rows) == 1 else stream
    is_one_key = type(seed) is type(number) is type(position) is int
    if is_one_key and (seed | position) >> 64 == number >> 32 == 0:
        key = seed, number, position, position, 0, 0, 0, 0
        return [launcher.upload(np.array([key], np.uint64))] * 3
    given = {"seed": seed, "stream": stream, "position": position}
    on_gpu = {name: x for name, x in given.items() if _holds_integers(launcher, x)}
    # The host's keys go in one table. Those on the GPU still decide which rows get streams.
    given |= {name: np.broadcast_to(np.uint64(0), tuple(x.shape)) for name, x in on_gpu.items()}
    keys = request.keys(given["seed"], given["stream"], given["position"], rows)
    words = np.zeros((len(keys), PADDED_WIDTH), np.uint64)
    words[:, :3], words[:, 3] = keys, keys[:, 2]
    tables = dict.fromkeys(given, launcher.upload(words))
    for name, values in on_gpu.items():
        outer = request.check_spans(name, tuple(values.shape), rows)
        column = launcher.cast(values, "uint64").reshape(math.prod(outer), 1)
        tables[name] = launcher.widened(lined_up(launcher, name, column, outer, rows), None)
    return list(tables.values())
