"""The cost of a call on a row so short that little else is left."""

from collections.abc import Iterator

import numpy as np

from benchmarks import report
from benchmarks.contestants import able_peers, from_mlx, from_numpy, from_torch, our_sampler
from benchmarks.inputs import SETTINGS, Feed, model_rows
from benchmarks.options import Options
from benchmarks.report import at_most, microseconds
from benchmarks.timing import race

SIZE = 128
TARGETS = {
    "From NumPy": (from_numpy, 3),
    "From torch": (from_torch, 12),
    "From MLX": (from_mlx, 12),
}


def main(options: Options) -> None:
    report.heading("The cost of a call")
    report.paragraph(
        f"Median microseconds for a row of {SIZE} float32 scores, taken at even steps from a real "
        "row. The first three columns are ours, with their targets."
    )
    report.table(["Setting", *TARGETS, *options.peers], _lines(options))


def _lines(options: Options) -> Iterator[list[str]]:
    rows = model_rows(options)
    feed = Feed(np.ascontiguousarray(rows[:, :: rows.shape[1] // SIZE][:, :SIZE]))
    for setting, stages in options.select(SETTINGS).items():
        if setting == "k=1000":  # more than the row holds
            continue
        contestants = {name: give(feed, our_sampler(stages)) for name, (give, _) in TARGETS.items()}
        contestants |= able_peers(options.peers, feed, stages)
        timings = race(contestants, options.size(64, 1), burst=options.size(20, 1))
        ours = [at_most(timings[name].median * 1e6, most) for name, (_, most) in TARGETS.items()]
        yield [setting, *ours, *(microseconds(timings[name].median) for name in options.peers)]
