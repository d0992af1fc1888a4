"""The common settings at batch 1, against the max pass and every peer."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import machine, max_pass, report
from benchmarks.contestants import OURS, able_peers, from_numpy, max_passes, our_sampler
from benchmarks.inputs import SETTINGS, SMOLLM, USUAL, Feed, model_rows, synthetic_rows
from benchmarks.options import PEERS, Options
from benchmarks.peers import Stages
from benchmarks.report import NOT_RUN, at_least, at_most, microseconds, number
from benchmarks.timing import Timing, race

CHART = Path(__file__).resolve().parents[1] / "docs" / "speed.svg"
FLAT = "N(0,1) scores, p=0.95"
Results = dict[str, dict[str, Timing]]


class Target(NamedTuple):
    passes: float  # at most this many max passes
    llama_cpp: float  # at least this many times faster
    frameworks: float | None  # at least this many times faster than mlx-lm and transformers


TARGETS = {
    "greedy": Target(1.6, 12, 5),
    "min_p=0.05": Target(1.8, 12, 50),
    USUAL: Target(2, 10, 50),
    "T=0.8": Target(2, 60, 50),
    "p=0.95": Target(4, 45, 50),
    "T=1.5, p=0.95": Target(16, 12, None),
    FLAT: Target(36, 25, None),
}
CAUSAL_PASSES = {"p=0.95": 6, "T=1.5, p=0.95": 16}  # at most, on SmolLM2's wider distributions


def main(options: Options) -> None:
    real, flat = model_rows(options), synthetic_rows(options)["flat"]
    results = {
        name: _race(options, flat, SETTINGS["p=0.95"])
        if name == FLAT
        else _race(options, real, SETTINGS[name])
        for name in options.select(TARGETS)
    }
    rows = f"{real.shape[1]:,} float32 scores from xlm-roberta-base, batch 1"
    report.heading("Common settings")
    report.paragraph(f"Rows of {rows}. Ratios of medians, each with its target.")
    leads = [f"Times faster than {name}" for name in PEERS]
    report.table(["Setting", "µs", "Times one max pass", *leads], _against_targets(results))
    _print_times(results)

    small = model_rows(options, SMOLLM)
    report.heading(f"On SmolLM2-135M's rows of {small.shape[1]:,} scores", 3)
    causal = {name: _race(options, small, SETTINGS[name]) for name in results if name != FLAT}
    report.table(["Setting", "µs", "Times one max pass"], _causal_lines(causal))
    _print_times(causal)

    if options == Options():  # a part of the run must not replace the chart of the whole
        from benchmarks import chart

        chart.draw(results, f"{rows}, one thread, {machine.processor()}", CHART)


def _race(options: Options, rows: np.ndarray, stages: Stages) -> dict[str, Timing]:
    feed = Feed(rows)
    contestants = {
        OURS: from_numpy(feed, our_sampler(stages)),
        **max_passes(feed),
        **able_peers(options.peers, feed, stages),
    }
    return race(contestants, options.size(64, 2))


def _against_targets(results: Results) -> Iterator[list[str]]:
    for name, timings in results.items():
        target, ours = TARGETS[name], timings[OURS].median
        wanted = {"llama.cpp": target.llama_cpp, "NumPy": 1}
        cells = [name, microseconds(ours), at_most(ours / max_pass.limit(timings), target.passes)]
        for peer in PEERS:
            if peer not in timings:
                cells.append(NOT_RUN)
                continue
            lead, least = timings[peer].median / ours, wanted.get(peer, target.frameworks)
            cells.append(number(lead) if least is None else at_least(lead, least))
        yield cells


def _causal_lines(results: Results) -> Iterator[list[str]]:
    for name, timings in results.items():
        ours, target = timings[OURS].median, CAUSAL_PASSES.get(name)
        passes = ours / max_pass.limit(timings)
        yield [name, microseconds(ours), at_most(passes, target) if target else number(passes)]


def _print_times(results: Results) -> None:
    names = list(next(iter(results.values()), []))
    report.paragraph("Microseconds a call: median / mean / 90th percentile.")
    report.table(
        ["Setting", *names],
        (
            [setting, *(" / ".join(map(microseconds, timings[name])) for name in names)]
            for setting, timings in results.items()
        ),
    )
