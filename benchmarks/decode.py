"""A real transformers run, with its own sampling and with ours."""

import time
from typing import Any

import numpy as np
import torch

import tokensampler as ts
from benchmarks import report
from benchmarks.contestants import OURS
from benchmarks.options import Options
from benchmarks.report import microseconds, number
from tests.support.real_rows import SMOLLM

SETTINGS = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
PROMPT = "The ferry left the harbour an hour late, and"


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

    from tokensampler import hf

    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    inputs = AutoTokenizer.from_pretrained(SMOLLM)(PROMPT, return_tensors="pt")
    runs, length = options.size((4, 32), (1, 3))
    measured: dict[str, list[np.ndarray]] = {"transformers": [], OURS: []}
    for seed in range(runs):
        torch.manual_seed(seed)
        processor = hf.SamplerLogitsProcessor(ts.Sampler(**SETTINGS, seed=seed))
        arguments = {
            "transformers": {"do_sample": True, **SETTINGS},
            OURS: {"do_sample": False, "logits_processor": [processor]},
        }
        for name, sampling in arguments.items():
            measured[name].append(_generate(model, **inputs, **sampling, max_new_tokens=length))

    report.heading("A real decode step")
    report.paragraph(
        f"SmolLM2-135M in float32 through transformers' `generate`, T=0.7, k=50, p=0.9: {runs} "
        f"runs of {length} tokens each, in turns, less the step that reads the prompt. Sampling is "
        "all that `generate` does from the model's return to the token, with the caches as the "
        "model left them. Medians, and the range of tokens a second over the runs."
    )
    header = ["Sampler", "µs sampling", "ms a step", "Share of a step", "Tokens a second", "Range"]
    report.table(header, (_line(name, each) for name, each in measured.items()))


def _generate(model: Any, **arguments: Any) -> np.ndarray:
    """Seconds [2, steps]: of sampling, and of the whole step."""
    watch = Stopwatch()
    with model.register_forward_hook(watch.forward_hook):
        model.generate(**arguments, streamer=watch, eos_token_id=None)
    return np.array([np.subtract(watch.chosen, watch.scored)[1:], np.diff(watch.chosen)])


def _line(name: str, runs: list[np.ndarray]) -> list[str]:
    sampling, step = np.median(np.concatenate(runs, axis=1), axis=1)
    rates = [1 / np.median(steps) for _, steps in runs]
    return [
        name,
        microseconds(sampling),
        number(step * 1e3),
        f"{sampling / step:.1%}",
        number(1 / step),
        f"{number(min(rates))}-{number(max(rates))}",
    ]
