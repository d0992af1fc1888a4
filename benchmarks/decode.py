"""A real transformers run: its own greedy step and sampler, and ours."""

import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch

import tokensampler as ts
from benchmarks import report
from benchmarks.options import Options
from benchmarks.real_rows import SMOLLM
from benchmarks.report import microseconds, number

if TYPE_CHECKING:
    from transformers import PreTrainedModel

SETTINGS = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
PROMPT = "The ferry left the harbour an hour late, and"
GREEDY = "transformers, greedy"


class Stopwatch:
    """Notes when the model returns scores and, as a streamer, when the loop has a token."""

    def __init__(self) -> None:
        self.scored: list[float] = []
        self.chosen: list[float] = []

    def forward_hook(self, *_: object) -> None:
        self.scored.append(time.perf_counter())

    def put(self, _: object) -> None:
        if self.scored:  # the prompt comes first
            self.chosen.append(time.perf_counter())

    def end(self) -> None:
        pass


def main(options: Options) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    inputs = AutoTokenizer.from_pretrained(SMOLLM)(PROMPT, return_tensors="pt")
    runs, length = options.size((8, 24), (1, 3))
    measured: dict[str, list[np.ndarray]] = {}
    for seed in range(runs):
        torch.manual_seed(seed)
        for name, generate in _contestants(model, seed).items():
            seconds = _time(model, generate, **inputs, max_new_tokens=length)
            measured.setdefault(name, []).append(seconds)

    report.heading("A real decode step")
    report.paragraph(
        f"SmolLM2-135M in float32 through transformers' `generate`, T=0.7, k=50, p=0.9: {runs} "
        f"runs of {length} tokens each, in turns, less the step that reads the prompt. Sampling is "
        "all that `generate` does from the model's return to the token, with the caches as the "
        "model left them. Medians, and the range of tokens a second over the runs."
    )
    header = [
        *("Sampler", "µs sampling", "Against greedy", "ms a step", "Share of a step"),
        *("Tokens a second", "Range"),
    ]
    greedy = _medians(measured[GREEDY])[0]
    report.table(header, (_line(name, each, greedy) for name, each in measured.items()))


def _contestants(model: "PreTrainedModel", seed: int) -> dict[str, Callable[..., object]]:
    from tokensampler import hf

    sampler = ts.Sampler(**SETTINGS, seed=seed)
    greedy = functools.partial(model.generate, do_sample=False)
    processor = hf.SamplerLogitsProcessor(sampler)
    return {
        GREEDY: greedy,
        "transformers' sampler": functools.partial(model.generate, do_sample=True, **SETTINGS),
        "hf.generate": functools.partial(hf.generate, model, sampler),
        "SamplerLogitsProcessor": functools.partial(greedy, logits_processor=[processor]),
    }


def _time(
    model: "PreTrainedModel", generate: Callable[..., object], **kwargs: object
) -> np.ndarray:
    """Seconds [2, steps]: of sampling, and of the whole step."""
    watch = Stopwatch()
    with model.register_forward_hook(watch.forward_hook):
        generate(**kwargs, streamer=watch, eos_token_id=None)
    return np.array([np.subtract(watch.chosen, watch.scored)[1:], np.diff(watch.chosen)])


def _medians(runs: list[np.ndarray]) -> np.ndarray:
    return np.median(np.concatenate(runs, axis=1), axis=1)


def _line(name: str, runs: list[np.ndarray], greedy: float) -> list[str]:
    sampling, step = _medians(runs)
    rates = [1 / np.median(steps) for _, steps in runs]
    return [
        name,
        microseconds(sampling),
        f"{sampling / greedy:.2f}",
        number(step * 1e3),
        f"{sampling / step:.1%}",
        number(1 / step),
        f"{number(min(rates))}-{number(max(rates))}",
    ]
