"""The calls that generation loops make, as multiples of the bare call."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

import tokensampler as ts
from benchmarks import report
from benchmarks.inputs import (
    MODELS,
    SETTINGS,
    USUAL,
    Feed,
    banned_phrases,
    model_rows,
    text_like_history,
)
from benchmarks.options import Options
from benchmarks.report import at_most, microseconds, number
from benchmarks.timing import Contestant, race

BARE, PLAIN_BATCH = "the bare call, `sampler(scores)`", "one plain batch of 32"
PENALTY = 1.1
BATCH = 32


class Route(NamedTuple):
    call: Callable[[], object]
    target: float | None  # on the longer rows
    base: str = BARE


def main(options: Options) -> None:
    report.heading("Inside a loop")
    report.paragraph(
        f"{USUAL} on real float32 rows from NumPy. Median microseconds, and the multiple of the "
        f"bare call in the same run; for `ts.step`, of one plain batch. The penalty is a "
        f"repetition penalty of {PENALTY}. Histories follow Zipf's law over the likeliest ids, so "
        "that most of the best tokens are penalised. The targets are for the longer rows."
    )
    rows = [model_rows(options, model) for model in MODELS.values()]
    header = [f"{what} at {each.shape[1]:,}" for each in rows for what in ("µs", "Multiple")]
    columns = [_measure(options, each, each is rows[0]) for each in rows]
    lines = ([name, *(cell for column in columns for cell in column[name])] for name in columns[0])
    report.table(["Route", *header], lines)


def _measure(options: Options, rows: np.ndarray, with_targets: bool) -> dict[str, list[str]]:
    cells = {}
    for batch, make in (1, _one_row), (BATCH, _batches):
        feed = Feed(rows, batch)
        routes = dict(make(options, rows, feed.scores))
        contestants = {name: _contestant(feed, route.call) for name, route in routes.items()}
        timings = race(contestants, options.size(256 if batch == 1 else 24, 2))
        for name, (_, target, base) in routes.items():
            ratio = timings[name].median / timings[base].median
            shown = at_most(ratio, target) if target and with_targets else number(ratio)
            cells[name] = [microseconds(timings[name].median), shown]
    return cells


def _contestant(feed: Feed, call: Callable[[], object]) -> Contestant:
    return lambda index: feed.load(index) or call


def _sampler(*edits: ts.Stage) -> ts.Sampler:
    return ts.Sampler(stages=[*edits, *SETTINGS[USUAL]], seed=0)


def _one_row(options: Options, rows: np.ndarray, batch: np.ndarray) -> Iterator[tuple[str, Route]]:
    scores, plain, penalized = batch[0], _sampler(), _sampler(ts.RepetitionPenalty(PENALTY))
    text = text_like_history(rows, options.size(131_072, 5000))
    rng = np.random.default_rng(0)
    half = rng.integers(0, 2**32, -(-len(scores) // 32), np.uint32)
    windowed = _sampler(ts.RepetitionPenalty(PENALTY, 64))

    def step(sampler: ts.Sampler, length: int) -> Callable[[], object]:
        return partial(sampler.start(text[:length]).step, scores)

    yield BARE, Route(partial(plain, scores), None)
    yield "`draw()`", Route(partial(plain.draw, scores, position=1), 1.25)
    yield "`logprobs=5`", Route(partial(plain.draw, scores, position=1, logprobs=5), 1.6)
    yield "a grammar mask of half the ids", Route(partial(plain, scores, mask=half), 2)
    as_array = partial(penalized, scores, tokens=text[:4096])
    yield "a penalty, 4,096 tokens as an array", Route(as_array, 3)
    as_list = partial(windowed, scores, tokens=text[:32_768].tolist())
    yield "a penalty, a list of 32,768 tokens with a window of 64", Route(as_list, 1.5)
    yield "`Generation.step`", Route(step(plain, 4096), None)
    yield "`Generation.step`, a penalty, 4,096 tokens", Route(step(penalized, 4096), 1.5)
    yield "`Generation.step`, a penalty, 131,072 tokens", Route(step(penalized, len(text)), 1.5)

    start, end = len(scores) - 1, len(scores) - 2
    controls = {
        "1,000 banned phrases": (ts.BannedSequences(banned_phrases(text)), 1.5),
        "`NoRepeatNGram(3)`": (ts.NoRepeatNGram(3), None),
        "`MinTokens`": (ts.MinTokens(10**6, [end]), None),
        "`ThinkingBudget`": (ts.ThinkingBudget(0, start=[start], end=[end]), None),
    }
    for name, (stage, target) in controls.items():
        for label, length in ("4,096", 4096), ("131,072", len(text)):
            route = Route(step(_sampler(stage), length), target)
            yield f"`Generation.step`, {name}, {label} tokens", route


def _batches(options: Options, rows: np.ndarray, scores: np.ndarray) -> Iterator[tuple[str, Route]]:
    text = text_like_history(rows, 4096)
    kinds = [
        _sampler(),
        _sampler(ts.RepetitionPenalty(PENALTY)),
        _sampler(ts.LogitBias({int(token): -1.0 for token in text[:8]})),
        _sampler(ts.PresencePenalty(0.5, 64), ts.FrequencyPenalty(0.2, 64)),
        ts.Sampler(temperature=0, seed=0),
        ts.Sampler(temperature=0.9, min_p=0.05, seed=0),
        ts.Sampler(temperature=1.1, top_k=20, seed=0),
        ts.Sampler(stages=[ts.TopK(50), ts.Mirostat()], seed=0),
    ]
    generations = [kinds[i % len(kinds)].start(text, stream=i) for i in range(BATCH)]
    yield PLAIN_BATCH, Route(partial(kinds[0], scores), None, PLAIN_BATCH)
    mixed = Route(partial(ts.step, generations, scores), 1.3, PLAIN_BATCH)
    yield f"`ts.step`, {BATCH} requests of {len(kinds)} different samplers", mixed
