"""Many draws from one row: time and peak memory, in interleaved pairs against each peer."""

import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import torch

import tokensampler as ts
from benchmarks import report
from benchmarks.options import Options

Call = Callable[[int], object]
"""Logits in, evaluated indices out, with the random numbers of this seed."""

FEWEST_PAIRS = 5
TURN_SECONDS = 0.005
SEEDS = 500  # too many for the processor to learn their branches
RESAMPLES = 10_000
PEER_TARGET = 5
LARGEST_SIZE, LARGEST_MEGABYTES = 10**7, 400
GUMBEL = "Gumbel-max in MLX"


class Case(NamedTuple):
    rows: int
    size: int  # both categories and draws
    gumbel_targets: tuple[int, int] | None  # times faster, times less memory; None: it cannot fit


CASES = [Case(8, 1024, (27, 76)), Case(1, 8000, (160, 531)), Case(2, 10**6, None)]
QUICK_CASES = [Case(2, 64, (27, 76))]

# Without replacement: rows, categories and draws.
DISTINCT_CASES = [
    (1, 1024, 8),
    (8, 1024, 8),
    (8, 1024, 1024),
    (1, 49_152, 8),
    (1, 49_152, 16_384),
    (1, 49_152, 49_152),
    (2, 10**6, 8),
    (2, 10**6, 10**5),
    (2, 10**6, 10**6),
]
QUICK_DISTINCT_CASES = [(2, 64, 8)]
DISTINCT_TARGET = 3

_WHOLE_PROCESS = """
import numpy as np, tokensampler as ts
from benchmarks.memory_probe import peak
logits = np.random.default_rng(0).standard_normal({size}, np.float32)
{convert}
ts.categorical(logits, num_samples={size}, seed=0)
print(peak())
"""
_CONVERSIONS = {"NumPy": "", "MLX": "import mlx.core as mx; logits = mx.array(logits)"}


def contests(case: Case) -> Iterator[tuple[str, Call, Call]]:
    """Each peer's name and call, and ours on the arrays of the peer's framework."""
    rows, size = case.rows, case.size
    logits = np.random.default_rng(0).standard_normal((rows, size), np.float32)
    in_torch, in_mlx = torch.from_numpy(logits), mx.array(logits)
    generator = np.random.default_rng(0)
    keys = [mx.random.key(seed) for seed in range(SEEDS + rows)]

    def ours(array: object) -> Call:
        return lambda seed: ts.categorical(array, num_samples=size, seed=seed)

    def gumbel_max(seed: int) -> None:
        noise = mx.random.gumbel((rows, size, size), key=keys[seed])
        draws = mx.argmax(noise + in_mlx[:, None], axis=-1)
        del noise  # so that MLX can add in place
        mx.eval(draws)

    def mlx_rows(seed: int) -> None:
        draw = mx.random.categorical
        mx.eval([draw(row, num_samples=size, key=keys[seed + i]) for i, row in enumerate(in_mlx)])

    def multinomial(seed: int) -> object:
        return torch.multinomial(in_torch.softmax(-1), size, replacement=True)

    def choice(seed: int) -> object:
        weights = np.exp(logits - logits.max(axis=-1, keepdims=True), dtype=np.float64)
        return [generator.choice(size, size, p=row / row.sum()) for row in weights]

    if case.gumbel_targets:
        yield GUMBEL, gumbel_max, ours(in_mlx)
    yield "`mx.random.categorical`, row by row", mlx_rows, ours(in_mlx)
    yield "`torch.multinomial`", multinomial, ours(in_torch)
    yield "`Generator.choice`", choice, ours(logits)


def distinct_contest(rows: int, size: int, count: int) -> tuple[Call, Call]:
    """torch's call without replacement, and ours."""
    logits = torch.from_numpy(np.random.default_rng(0).standard_normal((rows, size), np.float32))
    return (
        lambda seed: torch.multinomial(logits.softmax(-1), count, replacement=False),
        lambda seed: ts.categorical(logits, num_samples=count, replace=False, seed=seed),
    )


def seconds(call: Call, seed: int) -> float:
    """The mean over a turn, so that a short call's figure does not depend on who ran before."""
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < TURN_SECONDS or not calls:
        call((seed + calls) % SEEDS)
        calls += 1
    return elapsed / calls


def peak_bytes(call: Call, seed: int) -> float:
    """The peak of Python's and NumPy's allocators, which our native code uses, plus MLX's."""
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    tracemalloc.start()
    try:
        call(seed)
        return tracemalloc.get_traced_memory()[1] + max(mx.get_peak_memory() - before, 0)
    finally:
        tracemalloc.stop()


def pairs(
    measure: Callable[[Call, int], float], peer: Call, ours: Call, budget: float
) -> np.ndarray:
    """[pairs, 2]: the peer's figure and ours. Who goes first alternates."""
    figures, deadline = [], time.perf_counter() + budget
    for seed in range(SEEDS):
        if seed >= FEWEST_PAIRS and time.perf_counter() > deadline:
            break
        step = -1 if seed % 2 else 1
        figures.append([measure(call, seed) for call in (peer, ours)[::step]][::step])
    return np.array(figures)


def cells(figures: np.ndarray, unit: float, target: int | None) -> list[str]:
    """The count, both medians, and the median ratio with its bootstrap 95% interval."""
    ratios = figures[:, 0] / figures[:, 1]
    resampled = np.random.default_rng(0).choice(ratios, (RESAMPLES, len(ratios)))
    low, high = np.percentile(np.median(resampled, axis=1), [2.5, 97.5])
    return [
        str(len(ratios)),
        *(report.number(median / unit) for median in np.median(figures, axis=0)),
        f"{report.number(np.median(ratios))} ({report.number(low)} to {report.number(high)})",
        f"{target}: {report.verdict(low >= target)}" if target else report.NOT_RUN,
    ]


def time_rows(cases: list[Case], budget: float) -> Iterator[list[str]]:
    for case in cases:
        for name, peer, ours in contests(case):
            target = case.gumbel_targets[0] if name == GUMBEL else PEER_TARGET
            peer(0), ours(0)
            yield [label(case), name, *cells(pairs(seconds, peer, ours, budget), 1e-6, target)]


def distinct_rows(cases: list[tuple[int, int, int]], budget: float) -> Iterator[list[str]]:
    for rows, size, count in cases:
        peer, ours = distinct_contest(rows, size, count)
        peer(0), ours(0)
        figures = cells(pairs(seconds, peer, ours, budget), 1e-6, DISTINCT_TARGET)
        yield [f"B={rows}, N={size:,}, M={count:,}", "`torch.multinomial`", *figures]


def memory_rows(cases: list[Case]) -> Iterator[list[str]]:
    for case in cases:
        name, peer, ours = next(contests(case))  # MLX, by Gumbel-max where that fits
        target = case.gumbel_targets[1] if name == GUMBEL else None
        yield [label(case), name, *cells(pairs(peak_bytes, peer, ours, 0), 1e3, target)]


def whole_process_rows(size: int) -> Iterator[list[str]]:
    for name, convert in _CONVERSIONS.items():
        command = [sys.executable, "-c", _WHOLE_PROCESS.format(size=size, convert=convert)]
        peak = int(subprocess.check_output(command, cwd=Path(__file__).parents[1]))
        yield [f"N=M={size:,}", name, report.at_most(peak / 1e6, LARGEST_MEGABYTES)]


def label(case: Case) -> str:
    return f"B={case.rows}, N=M={case.size:,}"


def main(options: Options) -> None:
    cases = options.size(CASES, QUICK_CASES)
    report.heading("Many draws from one row")
    report.paragraph(
        "These are CPU figures, on one thread: M draws from each of B rows of N standard normal "
        "float32 logits. Ours takes the arrays of the peer's framework. A ratio is the median over "
        "interleaved pairs of turns, with a bootstrap 95% interval, whose low end must reach the "
        "target."
    )
    with mx.stream(mx.cpu):
        header = ["Size", "Peer", "Pairs", "Peer, µs", "Ours, µs", "Times faster", "Target"]
        report.table(header, time_rows(cases, options.size(0.5, 0)), labels=2)
        report.paragraph("Without replacement:")
        distinct = options.size(DISTINCT_CASES, QUICK_DISTINCT_CASES)
        report.table(header, distinct_rows(distinct, options.size(0.5, 0)), labels=2)
        report.paragraph("Peak memory allocated by one call with replacement, result included:")
        header = ["Size", "Peer", "Pairs", "Peer, kB", "Ours, kB", "Times less", "Target"]
        report.table(header, memory_rows(cases), labels=2)
    report.paragraph("Peak resident size of a whole process that makes the logits and draws once:")
    rows = whole_process_rows(options.size(LARGEST_SIZE, 1000))
    report.table(["Size", "Arrays", "MB"], rows, labels=2)
