"""What a token costs through mlx-lm: the adapter's calls by themselves, and inside its loop."""

import time
from collections.abc import Callable, Iterator, Mapping

import mlx.core as mx
import numpy as np
from mlx_lm.generate import generate_step
from mlx_lm.sample_utils import make_logits_processors
from mlx_lm.sample_utils import make_sampler as stock_sampler

import tokensampler as ts
from benchmarks import report
from benchmarks.contestants import from_mlx, from_numpy
from benchmarks.inputs import MODELS, SETTINGS, USUAL, Feed, model_rows, text_like_history
from benchmarks.options import Options
from benchmarks.report import at_most, microseconds, number
from benchmarks.timing import Contestant, race
from tokensampler.mlx_lm import generation_kwargs, make_sampler

PRESET = {"temp": 0.7, "top_k": 50, "top_p": 0.9}
PENALTY = 1.1
HISTORY = 4096
TARGET_SIZE = 250_002  # on shorter rows, the fixed cost of a call outweighs the draw
PENALISED = [ts.RepetitionPenalty(PENALTY), *SETTINGS[USUAL]]


def main(options: Options) -> None:
    models = {name: model_rows(options, model) for name, model in options.select(MODELS).items()}
    report.heading("Through mlx-lm")
    report.paragraph(
        f"Median microseconds on real float32 rows with {USUAL}, on MLX's CPU back end. The pair "
        "is the processor's call and the sampler's, as mlx-lm makes them, with a repetition "
        f"penalty over {HISTORY:,} tokens. The bare call is a seeded sampler on a NumPy row."
    )
    header = ["Ids", "Bare call", "Pair", "Pair / bare call"]
    header += ["make_sampler", "The same, seeded", "Unseeded / seeded"]
    report.table(header, (_calls(options, rows) for rows in models.values()))
    report.paragraph(
        "Median microseconds a token inside mlx-lm's `generate_step`, with a model that only hands "
        "over those rows: the processors' and the sampler's calls, each from ready arrays to a "
        "ready result, and then the whole step. The rest of a step is mostly the log-softmax that "
        "mlx-lm computes for any sampler. MLX's CPU back end says nothing of its speed on a GPU."
    )
    header = ["Ids", "Setting", "tokensampler", "mlx-lm's sampler", "Ratio"]
    header += ["Step with tokensampler", "Step with mlx-lm's"]
    report.table(header, (line for rows in models.values() for line in _loop(options, rows)), 2)


def _calls(options: Options, rows: np.ndarray) -> list[str]:
    feed, preset = Feed(rows), make_sampler(**PRESET)
    contestants = {
        "bare": from_numpy(feed, ts.Sampler(stages=SETTINGS[USUAL], seed=1)),
        "pair": _pair(feed, text_like_history(rows, HISTORY).tolist()),
        "unseeded": from_mlx(feed, preset),
        "seeded": from_mlx(feed, preset.replace(seed=1)),
    }
    timings = race(contestants, options.size(256, 2))
    bare, pair, unseeded, seeded = (timings[name].median for name in contestants)
    ratio = at_most(pair / bare, 2) if rows.shape[1] == TARGET_SIZE else number(pair / bare)
    return [
        f"{rows.shape[1]:,}",
        *(microseconds(bare), microseconds(pair), ratio),
        *(microseconds(unseeded), microseconds(seeded), at_most(unseeded / seeded, 2)),
    ]


def _pair(feed: Feed, tokens: list[int]) -> Contestant:
    kwargs = generation_kwargs(ts.Sampler(stages=PENALISED, seed=1))
    (process,), sample = kwargs["logits_processors"], kwargs["sampler"]
    shown: list[mx.array] = []
    drawn: list[mx.array] = []
    load = from_mlx(feed, lambda scores: drawn.append(sample(process(shown[0], scores))))

    def prepare(index: int) -> Callable[[], object]:
        if drawn:
            tokens.append(drawn.pop().item())
        shown[:] = [mx.array(tokens)]
        return load(index)

    return prepare


class Replay:
    """A model whose scores are ready: the next of the rows, whatever the tokens."""

    layers = ()

    def __init__(self, rows: np.ndarray) -> None:
        self._rows = [mx.array(row[None, None]) for row in rows]
        self._calls = 0

    def __call__(self, tokens: mx.array, cache: object) -> mx.array:
        self._calls += 1
        return self._rows[self._calls % len(self._rows)]


class Stopwatch:
    """Adds up the time of the calls that it wraps, each from ready arrays to a ready result."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def wrap(self, call: Callable[..., mx.array]) -> Callable[..., mx.array]:
        def timed(*arrays: mx.array) -> mx.array:
            mx.eval(arrays)
            start = time.perf_counter()
            result = call(*arrays)
            mx.eval(result)
            self.seconds += time.perf_counter() - start
            return result

        return timed


def _generate(model: Replay, prompt: mx.array, length: int, kwargs: Mapping) -> np.ndarray:
    """Seconds [steps, 2]: of sampling, and of the whole step."""
    watch = Stopwatch()
    steps = generate_step(
        prompt,
        model,
        max_tokens=length,
        sampler=watch.wrap(kwargs["sampler"]),
        logits_processors=list(map(watch.wrap, kwargs["logits_processors"])),
    )
    return np.diff([(watch.seconds, time.perf_counter()) for _ in steps], axis=0)


def _loop(options: Options, rows: np.ndarray) -> Iterator[list[str]]:
    model, prompt = Replay(rows), mx.array(text_like_history(rows, HISTORY))
    penalty = {"repetition_penalty": PENALTY, "repetition_context_size": HISTORY}
    cases = {USUAL: (SETTINGS[USUAL], {}), "the same, with the penalty": (PENALISED, penalty)}
    runs, length = options.size((4, 17), (1, 3))
    for name, (stages, penalties) in cases.items():
        stock = {"sampler": stock_sampler(**PRESET)}
        stock["logits_processors"] = make_logits_processors(**penalties)
        measured = []
        for seed in range(runs):
            pair = generation_kwargs(ts.Sampler(stages=stages, seed=seed))
            measured.append([_generate(model, prompt, length, each) for each in (pair, stock)])
        (ours, our_step), (theirs, their_step) = np.median(measured, axis=(0, 2))
        yield [
            f"{rows.shape[1]:,}",
            name,
            *(microseconds(ours), microseconds(theirs), number(theirs / ours)),
            *(microseconds(our_step), microseconds(their_step)),
        ]
