"""What a token's sampling costs inside mlx-lm's loop, beside its own sampler."""

import time
from collections.abc import Callable, Iterator, Mapping

import mlx.core as mx
import numpy as np
from mlx_lm.generate import generate_step
from mlx_lm.sample_utils import make_logits_processors, make_sampler

import tokensampler as ts
from benchmarks import machine, report
from benchmarks.inputs import SETTINGS, USUAL, model_rows, text_like_history
from benchmarks.options import Options
from benchmarks.real_rows import SMOLLM, XLMR
from benchmarks.report import milliseconds
from tokensampler.mlx_lm import generation_kwargs

PRESET = {"temp": 0.7, "top_k": 50, "top_p": 0.9}
PENALTY = 1.1
HISTORY = 4096
PENALISED = [ts.RepetitionPenalty(PENALTY), *SETTINGS[USUAL]]


def main(options: Options) -> None:
    report.paragraph(
        f"mlx-lm's `generate_step` on MLX's {machine.mlx_device()} back end, with {USUAL} and a "
        "model that only hands over real rows. Sampling is the processors' and the sampler's "
        "calls, from ready arrays to a ready token. The rest of a step is mostly the log-softmax "
        f"that mlx-lm computes for any sampler. The penalty reads {HISTORY:,} tokens."
    )
    header = ["Ids", "Repetition penalty", "`generation_kwargs`, ms", "mlx-lm's sampler, ms"]
    header += ["Our whole step, ms", "Its whole step, ms"]
    lines = (line for model in (SMOLLM, XLMR) for line in _lines(options, model))
    report.table(header, lines, labels=2)


class ReadyRows:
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


def _generate(model: ReadyRows, prompt: mx.array, length: int, kwargs: Mapping) -> np.ndarray:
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


def _lines(options: Options, source: str) -> Iterator[list[str]]:
    rows = model_rows(options, source)
    model, prompt = ReadyRows(rows), mx.array(text_like_history(rows, HISTORY))
    penalty = {"repetition_penalty": PENALTY, "repetition_context_size": HISTORY}
    cases = {"no": (SETTINGS[USUAL], {}), "yes": (PENALISED, penalty)}
    runs, length = options.size((4, 17), (1, 3))
    for name, (stages, penalties) in cases.items():
        stock = {"sampler": make_sampler(**PRESET)}
        stock["logits_processors"] = make_logits_processors(**penalties)
        measured = []
        for seed in range(runs):
            pair = generation_kwargs(ts.Sampler(stages=stages, seed=seed))
            measured.append([_generate(model, prompt, length, each) for each in (pair, stock)])
        sampling, steps = np.median(measured, axis=(0, 2)).T
        yield [f"{rows.shape[1]:,}", name, *map(milliseconds, (*sampling, *steps))]
