"""Many draws from one row: `ts.categorical` against each framework's own call."""

import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial

import mlx.core as mx
import numpy as np
import torch

import tokensampler as ts
from benchmarks import report
from benchmarks.options import Options
from benchmarks.report import NOT_RUN, at_least
from benchmarks.timing import race

Call = Callable[[int], object]
"""Logits in, evaluated indices out, with the random numbers of this seed."""

ROWS = 8
GUMBEL = "Gumbel-max in MLX"
GUMBEL_TARGETS = 27, 76  # times as long, and times as much memory


def main(options: Options) -> None:
    size, count = options.size((1024, 24), (64, 1))
    report.paragraph(
        f"`ts.categorical` makes {size:,} draws from each of {ROWS} rows of {size:,} N(0,1) "
        "logits, on the CPU, with a seed and the arrays of the peer's framework. A peer's "
        "time includes its softmax. Memory is the peak of Python's and MLX's allocators."
    )
    lines = []
    with mx.stream(mx.cpu):
        for name, peer, ours in _contests(size, count):
            calls = {"peer": partial(partial, peer), "ours": partial(partial, ours)}
            theirs, own = (timing.median for timing in race(calls, count).values())
            if name == GUMBEL:
                ratios = theirs / own, _peak_bytes(peer) / _peak_bytes(ours)
                lines.append([name, *map(at_least, ratios, GUMBEL_TARGETS)])
            else:
                lines.append([name, report.number(theirs / own), NOT_RUN])
    report.table(["Peer", "Its time over ours", "Its memory over ours"], lines)


def _contests(size: int, seeds: int) -> Iterator[tuple[str, Call, Call]]:
    """Each peer's name and call, and ours."""
    generator = np.random.default_rng(0)
    logits = generator.standard_normal((ROWS, size), np.float32)
    in_torch, in_mlx = torch.from_numpy(logits), mx.array(logits)
    keys = [mx.random.key(seed) for seed in range(seeds + ROWS)]

    def ours(array: object, replace: bool = True) -> Call:
        return lambda seed: ts.categorical(array, num_samples=size, replace=replace, seed=seed)

    def gumbel_max(seed: int) -> None:
        noise = mx.random.gumbel((ROWS, size, size), key=keys[seed])
        draws = mx.argmax(noise + in_mlx[:, None], axis=-1)
        del noise  # so that MLX can add in place
        mx.eval(draws)

    def mlx_rows(seed: int) -> None:  # at this size, faster than one call for all rows
        draw = mx.random.categorical
        mx.eval([draw(row, num_samples=size, key=keys[seed + i]) for i, row in enumerate(in_mlx)])

    def multinomial(replace: bool) -> Call:
        return lambda _: torch.multinomial(in_torch.softmax(-1), size, replacement=replace)

    def choice(_: int) -> object:
        weights = np.exp(logits - logits.max(axis=-1, keepdims=True), dtype=np.float64)
        return [generator.choice(size, size, p=row / row.sum()) for row in weights]

    yield GUMBEL, gumbel_max, ours(in_mlx)
    yield "`mx.random.categorical`, row by row", mlx_rows, ours(in_mlx)
    yield "`Generator.choice`", choice, ours(logits)
    yield "`torch.multinomial`", multinomial(True), ours(in_torch)
    yield "the same, without replacement", multinomial(False), ours(in_torch, replace=False)


def _peak_bytes(call: Call) -> int:
    """The peak of Python's and NumPy's allocators, which our native code uses, plus MLX's."""
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    tracemalloc.start()
    try:
        call(0)
        return tracemalloc.get_traced_memory()[1] + max(mx.get_peak_memory() - before, 0)
    finally:
        tracemalloc.stop()
