"""A draw as a multiple of one max pass, which no sampler can undercut."""

import numpy as np

from benchmarks import max_pass, report
from benchmarks.contestants import OURS, fed, ours
from benchmarks.inputs import SETTINGS, Feed, model_rows
from benchmarks.options import Options
from benchmarks.real_rows import SMOLLM, XLMR
from benchmarks.report import at_most, microseconds
from benchmarks.timing import race

LONG, SHORT, FLAT = "xlm-roberta-base", "SmolLM2-135M", "Flat"
BATCH = 32
TARGETS = {
    (LONG, "p=0.95"): 4,
    (LONG, "T=1.5, p=0.95"): 16,
    (SHORT, "p=0.95"): 6,
    (SHORT, "T=1.5, p=0.95"): 16,
    (FLAT, "p=0.95"): 36,
}


def main(options: Options) -> None:
    rows = model_rows(options, XLMR)
    flat = np.random.default_rng(0).standard_normal(rows[:8].shape, np.float32)
    columns = {  # a feed, and how many calls to time
        LONG: (Feed(rows), 512),
        SHORT: (Feed(model_rows(options, SMOLLM)), 2048),
        FLAT: (Feed(flat), 128),
        f"A batch of {BATCH}": (Feed(rows, BATCH), 16),
    }
    report.paragraph(
        "Any sampler must read the row once. This is a draw's time over that of one max pass: the "
        f"faster of NumPy's `max` and a native loop of {max_pass.vector_bits()}-bit vectors. Flat "
        "rows are N(0,1) scores, as long as xlm-roberta-base's. The batch is of that model's rows."
    )
    cells = [_column(name, feed, options.size(count, 1)) for name, (feed, count) in columns.items()]
    labels = [*SETTINGS, "one max pass, µs"]
    report.table(["Setting", *columns], zip(labels, *cells, strict=True))


def _column(name: str, feed: Feed, count: int) -> list[str]:
    """A cell for each setting, and then the time of the pass."""
    passes = {
        "native": fed(feed, max_pass.native(feed.scores)),
        "NumPy": fed(feed, feed.scores.max),
    }
    cells, limits = [], []
    for setting, stages in SETTINGS.items():
        timings = race({OURS: ours(feed, stages), **passes}, count)
        limits.append(min(timings[kind].median for kind in passes))
        cells.append(at_most(timings[OURS].median / limits[-1], TARGETS.get((name, setting))))
    return [*cells, microseconds(np.median(limits))]
