"""What a second thread gains on a large batch."""

from collections.abc import Callable, Iterator

import tokensampler as ts
from benchmarks import max_pass, report
from benchmarks.contestants import fed, from_numpy, our_sampler
from benchmarks.inputs import SETTINGS, USUAL, Feed, model_rows
from benchmarks.options import Options
from benchmarks.report import at_least, microseconds, number
from benchmarks.timing import Contestant, race

GAIN = 1.6
CASES = {name: SETTINGS[name] for name in ("greedy", USUAL, "p=0.95", "T=1.5, p=0.95")}


def main(options: Options) -> None:
    report.heading("Two threads")
    report.paragraph(
        "Batches of xlm-roberta-base's rows; medians. The max pass only reads, so its gain is what "
        "the memory's bandwidth allows a setting that does little more."
    )
    header = ["Batch", "Setting", "µs on one thread", "µs on two", "Gain", "The max pass's gain"]
    before = ts.get_num_threads()
    try:
        report.table(header, _lines(options), labels=2)
    finally:
        ts.set_num_threads(before)


def _on_threads(count: int, contestant: Contestant) -> Contestant:
    def prepare(index: int) -> Callable[[], object]:
        ts.set_num_threads(count)
        return contestant(index)

    return prepare


def _lines(options: Options) -> Iterator[list[object]]:
    for batch, count in options.size([(32, 24), (320, 6)], [(4, 1)]):
        feed = Feed(model_rows(options), batch)
        for setting, stages in options.select(CASES).items():
            contestants = {
                "one": _on_threads(1, from_numpy(feed, our_sampler(stages))),
                "two": _on_threads(2, from_numpy(feed, our_sampler(stages))),
                "pass on one": fed(feed, max_pass.native(feed.scores)),
                "pass on two": fed(feed, max_pass.native(feed.scores, two_threads=True)),
            }
            timings = race(contestants, count, turn=3)
            one, two, pass_on_one, pass_on_two = (timing.median for timing in timings.values())
            gains = at_least(one / two, GAIN), number(pass_on_one / pass_on_two)
            yield [batch, setting, microseconds(one), microseconds(two), *gains]
