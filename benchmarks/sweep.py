"""Every kind of row, type and batch size, in search of a case that we lose."""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks import max_pass, report
from benchmarks.contestants import OURS, able_peers, from_numpy, from_torch, max_passes, our_sampler
from benchmarks.inputs import MODELS, SETTINGS, Feed, model_rows, synthetic_rows
from benchmarks.options import Options
from benchmarks.peers import Stages
from benchmarks.report import NOT_RUN, microseconds, number
from benchmarks.timing import Timing, race

RIVALS = ("llama.cpp", "NumPy")
NARROW = {"bfloat16": torch.bfloat16, "float16": torch.float16}
NARROW_COST = 1.3  # at most, of float32's
TORCH = f"{OURS} torch"


def main(options: Options) -> None:
    report.heading("Rows, types and batch sizes")
    report.paragraph(
        "Flat rows are N(0,1); ascending ones go from -10 to 10; mostly masked ones are real rows "
        "with 99% of the scores at -inf. All three, and the all-equal rows, are as long as "
        "xlm-roberta-base's. Times are of float32 from NumPy: median / mean / 90th percentile. The "
        "16-bit types come from torch, and are compared with float32 from torch (target: at most "
        f"{NARROW_COST} times). A lead is the least over the three types (target: at least 1). The "
        "peers get 16-bit scores already widened to float32, at no cost. Misses are in bold."
    )
    misses: list[str] = []
    header = ["Rows", "Batch", "Setting", "µs a call", "Times one max pass"]
    header += [f"{name} / float32" for name in NARROW]
    header += [f"Times faster than {name}" for name in RIVALS]
    report.table(header, _lines(options, misses), labels=3)
    report.paragraph(f"Misses: {len(misses)}.")
    if misses:
        print(*(f"- {miss}" for miss in misses), sep="\n", end="\n\n")


def _inputs(options: Options) -> Iterator[tuple[str, np.ndarray, int, int]]:
    """A name, the rows, the batch size and the number of calls."""
    for name, model in MODELS.items():
        yield name, model_rows(options, model), 1, options.size(64, 1)
        yield name, model_rows(options, model), options.size(32, 2), options.size(4, 1)
    for name, rows in synthetic_rows(options).items():
        yield name, rows, 1, options.size(16, 1)


def _lines(options: Options, misses: list[str]) -> Iterator[list[object]]:
    for kind, rows, batch, count in _inputs(options):
        cases = {f"{kind}, batch {batch}, {setting}": setting for setting in SETTINGS}
        feed = Feed(rows, batch)
        rounded = {name: feed.rounded(dtype) for name, dtype in NARROW.items()}
        for case, setting in options.select(cases).items():
            timings = _race(options, feed, rounded, SETTINGS[setting], count)
            ours = timings[OURS]
            cells = [kind, batch, setting, " / ".join(map(microseconds, ours))]
            cells.append(number(ours.median / max_pass.limit(timings)))
            for cell, miss in _ratios(timings):
                cells.append(f"**{cell}**" if miss else cell)
                misses += [f"{case}: {miss}"] if miss else []
            yield cells


def _race(
    options: Options, feed: Feed, rounded: dict[str, tuple[Feed, Feed]], stages: Stages, count: int
) -> dict[str, Timing]:
    rivals = [name for name in RIVALS if name in options.peers]
    contestants = {
        OURS: from_numpy(feed, our_sampler(stages)),
        TORCH: from_torch(feed, our_sampler(stages)),
        **max_passes(feed),
        **able_peers(rivals, feed, stages),
    }
    for kind, (bits, widened) in rounded.items():
        contestants[f"{OURS} {kind}"] = from_torch(bits, our_sampler(stages), NARROW[kind])
        for name, contestant in able_peers(rivals, widened, stages).items():
            contestants[f"{name} {kind}"] = contestant
    return race(contestants, count, turn=max(2, count // 4))


def _ratios(timings: dict[str, Timing]) -> Iterator[tuple[str, str | None]]:
    """Each ratio that has a target, and what is wrong with it if it misses."""
    median = {name: timing.median for name, timing in timings.items()}
    for kind in NARROW:
        cost = median[f"{OURS} {kind}"] / median[TORCH]
        miss = f"{kind} costs {number(cost)} times float32"
        yield number(cost), miss if cost > NARROW_COST else None
    for name in RIVALS:
        if name not in median:
            yield NOT_RUN, None
            continue
        leads = {kind: median[f"{name} {kind}"] / median[f"{OURS} {kind}"] for kind in NARROW}
        leads["float32"] = median[name] / median[OURS]
        losses = [f"{number(1 / lead)} times in {kind}" for kind, lead in leads.items() if lead < 1]
        miss = f"slower than {name}, {', '.join(losses)}"
        yield number(min(leads.values())), miss if losses else None
