"""Each further stage in a usual chain, against every peer that has it."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

import tokensampler as ts
from benchmarks import report
from benchmarks.contestants import OURS, able_peers, fed, from_numpy, from_torch, our_sampler, peer
from benchmarks.inputs import SETTINGS, USUAL, Feed, banned_phrases, model_rows, text_like_history
from benchmarks.options import Options
from benchmarks.peers import Stages, llama_cpp_chain
from benchmarks.report import NOT_RUN, at_least, at_most, microseconds
from benchmarks.timing import Contestant, Timing, race
from tests.conformance.rows import bitmask

RIVALS = ("llama.cpp", "mlx-lm", "transformers")
LEAD = 3
HISTORY = 2048
NARROWED = "llama.cpp, narrowed first"
MASK = f"grammar mask of 10% of the ids, {USUAL}"


class Case(NamedTuple):
    stages: Stages
    reads_history: bool = False


def main(options: Options) -> None:
    rows = model_rows(options)
    history = text_like_history(rows, options.size(HISTORY, 32))
    report.heading("Stages")
    report.paragraph(
        f"Median microseconds for a whole chain on xlm-roberta-base's rows, with {len(history):,} "
        "tokens of history. llama.cpp has counted the history before the clock starts; the others "
        "are given it in each call. Its penalties are timed both on the whole row and after a "
        "top-k just wide enough to change nothing, and the faster counts. Its grammar mask is "
        "applied by llguidance's NumPy function."
    )
    header = ["Chain", OURS, *RIVALS, "Times faster than the fastest"]
    report.table(header, _lines(options, rows, history))
    if "transformers" in options.peers and options.select({"controls": None}):
        report.heading("Bans and minimum lengths", 3)
        report.paragraph(
            f"Median microseconds with {len(history):,} tokens of history. Ours is a whole "
            f"`Generation.step` with the stage and {USUAL}; transformers' is its processor alone."
        )
        header = ["Stage", OURS, "transformers", "Times faster"]
        report.table(header, _control_lines(options, rows, history))
    if options.select({"DRY": None}):
        report.heading("DRY and the length of the history", 3)
        report.paragraph(
            f"Median microseconds for DRY, {USUAL}. Each line has 4 times the history, so "
            "linear time grows at most 4 times (5 with noise), and quadratic time 16 times."
        )
        header = ["History", "Tokens", OURS, "Growth", "llama.cpp"]
        report.table(header, _dry_lines(options, rows))


def _cases(rows: np.ndarray) -> dict[str, Case]:
    warm, usual = ts.Temperature(0.8), SETTINGS[USUAL]
    likeliest = np.argsort(-rows.mean(axis=0)).tolist()
    cases = {}
    for name, cut in {
        "typical 0.9": ts.Typical(0.9),
        "epsilon 3e-4": ts.Epsilon(3e-4),
        "eta 3e-4": ts.Eta(3e-4),
    }.items():
        cases[f"T=0.8, {name}"] = Case([warm, cut])
        cases[f"T=0.8, k=50, {name}"] = Case([warm, ts.TopK(50), cut])
    cases |= {
        "T=0.8, top-h 0.4": Case([warm, ts.TopH(0.4)]),
        "top-n-sigma 1, T=0.8": Case([ts.TopNSigma(1), warm]),
        "min_p=0.02, XTC 0.5, T=0.8": Case([ts.MinP(0.02), ts.XTC(0.5, 0.1), warm]),
        "k=50, p=0.9, dynamic T 0.5-1.5": Case([*usual[1:], ts.DynamicTemperature(0.5, 1.5)]),
        "T=0.8, mirostat 5": Case([warm, ts.Mirostat(5, 0.1)]),
        "min_p=0.05, adaptive-p 0.5": Case([ts.MinP(0.05), ts.AdaptiveP(0.5, 0.9)]),
    }
    for name, edit in {
        "repetition penalty 1.1": ts.RepetitionPenalty(1.1),
        "presence penalty 0.5": ts.PresencePenalty(0.5),
        "frequency penalty 0.1": ts.FrequencyPenalty(0.1),
        "DRY 0.8": ts.DRY(0.8),
    }.items():
        cases[f"{name}, {USUAL}"] = Case([edit, *usual], reads_history=True)
    for name, edit in {
        "bias on 100 ids": ts.LogitBias(dict.fromkeys(likeliest[:1000:10], 2.0)),
        "100 banned ids": ts.BannedTokens(likeliest[:1000:10]),
        "100 allowed ids": ts.AllowedTokens(likeliest[:1000:10]),
    }.items():
        cases[f"{name}, {USUAL}"] = Case([edit, *usual])
    return cases


def _lines(options: Options, rows: np.ndarray, history: np.ndarray) -> Iterator[list[str]]:
    feed, count = Feed(rows[::2]), options.size(32, 1)
    for name, case in options.select(_cases(rows)).items():
        yield _line(name, race(_contestants(options, feed, case, history), count))
    if options.select({MASK: None}):
        yield _line(MASK, race(_mask_contestants(options, feed), count))


def _contestants(
    options: Options, feed: Feed, case: Case, history: np.ndarray
) -> dict[str, Contestant]:
    rivals, sample = [name for name in RIVALS if name in options.peers], our_sampler(case.stages)
    if not case.reads_history:
        return {OURS: from_numpy(feed, sample), **able_peers(rivals, feed, case.stages)}
    contestants = {OURS: from_numpy(feed, partial(sample, tokens=history))}
    contestants |= able_peers(rivals, feed, case.stages, history)
    if "llama.cpp" in rivals:
        # These edits only lower the tokens seen, so the 50 best afterwards are among these.
        narrowed = [ts.TopK(50 + len(np.unique(history))), *case.stages]
        contestants[NARROWED] = peer("llama.cpp", feed, narrowed, history)
    return contestants


def _mask_contestants(options: Options, feed: Feed) -> dict[str, Contestant]:
    from llguidance.numpy import apply_token_bitmask_inplace

    stages, size = SETTINGS[USUAL], feed.scores.shape[1]
    mask = bitmask(np.random.default_rng(0).random((1, size)) < 0.1)
    contestants = {OURS: from_numpy(feed, partial(our_sampler(stages), mask=mask))}
    if "llama.cpp" in options.peers:
        sample = llama_cpp_chain(stages, size, np.empty(0)).bind(feed.scores)

        def mask_and_sample() -> object:
            apply_token_bitmask_inplace(feed.scores, mask)
            return sample()

        contestants["llama.cpp"] = fed(feed, mask_and_sample)
    return contestants


def _line(name: str, timings: dict[str, Timing]) -> list[str]:
    median = {contestant: timing.median for contestant, timing in timings.items()}
    ours = median.pop(OURS)
    if NARROWED in median:
        median["llama.cpp"] = min(median["llama.cpp"], median.pop(NARROWED))
    theirs = [microseconds(median[rival]) if rival in median else NOT_RUN for rival in RIVALS]
    lead = at_least(min(median.values()) / ours, LEAD) if median else NOT_RUN
    return [name, microseconds(ours), *theirs, lead]


def _control_lines(options: Options, rows: np.ndarray, history: np.ndarray) -> Iterator[list[str]]:
    import torch
    import transformers

    feed, phrases, end = Feed(rows[::2]), banned_phrases(history), rows.shape[1] - 1
    pairs = {
        f"{len(phrases):,} banned phrases": (
            ts.BannedSequences(phrases),
            transformers.NoBadWordsLogitsProcessor(phrases),
        ),
        "no repeated 3-gram": (ts.NoRepeatNGram(3), transformers.NoRepeatNGramLogitsProcessor(3)),
        "a minimum length": (
            ts.MinTokens(10**6, [end]),
            transformers.MinNewTokensLengthLogitsProcessor(0, 10**6, end),
        ),
    }
    for name, (stage, processor) in pairs.items():
        contestants = {
            OURS: from_numpy(feed, our_sampler([stage, *SETTINGS[USUAL]]).start(history).step),
            "transformers": from_torch(feed, partial(processor, torch.tensor(history[None]))),
        }
        ours, theirs = (timing.median for timing in race(contestants, options.size(32, 1)).values())
        yield [name, microseconds(ours), microseconds(theirs), at_least(theirs / ours, 5)]


def _dry_lines(options: Options, rows: np.ndarray) -> Iterator[list[str]]:
    feed, case = Feed(rows[::4]), Case([ts.DRY(0.8), *SETTINGS[USUAL]], reads_history=True)
    for kind in "text-like", "one repeated token":
        before = None
        for length in options.size([512, 2048, 8192, 32768, 131072], [16, 64]):
            history = text_like_history(rows, length)
            if kind != "text-like":
                history[:] = history[0]
            timings = race(_contestants(options, feed, case, history), options.size(16, 1))
            ours = timings.pop(OURS).median
            growth = at_most(ours / before, 5) if before else NOT_RUN
            theirs = microseconds(min(t.median for t in timings.values())) if timings else NOT_RUN
            yield [kind, f"{length:,}", microseconds(ours), growth, theirs]
            before = ours
