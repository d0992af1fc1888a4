"""Time and memory at ten times the usual size, and memory over a million calls."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from benchmarks import max_pass, report
from benchmarks.compiled import BUILD
from benchmarks.contestants import fed, from_numpy, max_passes, our_sampler
from benchmarks.inputs import SETTINGS, USUAL, Feed, model_rows
from benchmarks.options import Options
from benchmarks.report import at_most, microseconds, number, verdict
from benchmarks.timing import race

SCALE = 10
SLACK = 1.25  # for noise: how far above linear still counts as linear
MEGABYTE = 1e6
RESOLUTION = 0.5 * MEGABYTE  # the allocators take memory from the system in steps
CASES = {name: SETTINGS[name] for name in ("greedy", USUAL, "T=0.8", "p=0.95", "T=1.5, p=0.95")}


def main(options: Options) -> None:
    report.heading("Ten times the size")
    report.paragraph(
        f"A long row is a real one {SCALE} times over. One call on a large input is timed against "
        f"{SCALE} calls on its parts, which lie in the same memory: the ratio is 1 if time is "
        "linear, whatever the caches hold. Medians."
    )
    header = ["Scores", "Setting", "µs in parts", "µs whole", "Times one max pass", "Whole / parts"]
    report.table(header, _time_lines(options), labels=2)
    report.paragraph(
        "Memory is the rise of a fresh process's peak resident size while it samples with several "
        f"settings. Differences below {RESOLUTION / MEGABYTE} MB are the allocator's."
    )
    header = ["Scores", "Their MB after", "Extra MB before", "Extra MB after", "Linear"]
    report.table(header, _memory_lines(options))
    calls = options.size(1_000_000, 100)
    growth = _probe("calls", calls)
    report.paragraph(
        f"Over {calls:,} calls after a warm-up, the peak resident size rose by "
        f"{growth / MEGABYTE:.2f} MB (no growth: {verdict(growth < RESOLUTION)})."
    )


def _shapes(options: Options) -> Iterator[tuple[str, tuple[int, int], tuple[int, int]]]:
    size, batch = model_rows(options).shape[1], options.size(32, 1)
    for before, after in ((1, size), (1, SCALE * size)), ((batch, size), (SCALE * batch, size)):
        yield "[{}, {:,}] to [{}, {:,}]".format(*before, *after), before, after


def _time_lines(options: Options) -> Iterator[list[str]]:
    rows = model_rows(options)[::2]
    for name, part, (batch, size) in _shapes(options):
        feed = Feed(np.tile(rows, size // rows.shape[1]), batch)
        count = options.size(32 if batch == 1 else 4, 1)
        parts = list(feed.scores.reshape(SCALE, *part))
        for setting, stages in options.select(CASES).items():
            contestants = {
                "parts": fed(feed, partial(_sample_each, our_sampler(stages), parts)),
                "whole": from_numpy(feed, our_sampler(stages)),
                **max_passes(feed),
            }
            timings = race(contestants, count, turn=max(2, count // 4))
            in_parts, whole = timings["parts"].median, timings["whole"].median
            ratios = number(whole / max_pass.limit(timings)), at_most(whole / in_parts, SLACK)
            yield [name, setting, microseconds(in_parts), microseconds(whole), *ratios]


def _sample_each(sampler: Callable, parts: list[np.ndarray]) -> None:
    for part in parts:
        sampler(part)


def _memory_lines(options: Options) -> Iterator[list[str]]:
    for name, *shapes in _shapes(options):
        before, after = (_probe("shape", *shape) for shape in shapes)
        sizes = 4 * np.prod(shapes[1]), before, after
        linear = verdict(after <= SLACK * SCALE * before + RESOLUTION)
        yield [name, *(number(size / MEGABYTE) for size in sizes), linear]


def _probe(*arguments: object) -> int:
    command = [sys.executable, "-m", "benchmarks.memory_probe", *map(str, arguments)]
    return int(subprocess.check_output(command, cwd=BUILD.parent))
