"""A real transformers run: its own greedy step and sampler, and ours."""

import functools
import time
from collections.abc import Callable

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import tokensampler as ts
from benchmarks import report
from benchmarks.inputs import USUAL
from benchmarks.options import Options
from benchmarks.real_rows import SMOLLM
from tokensampler import hf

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
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    inputs = AutoTokenizer.from_pretrained(SMOLLM)(PROMPT, return_tensors="pt")
    runs, length = options.size((4, 17), (1, 3))
    measured: dict[str, list[np.ndarray]] = {}
    for seed in range(runs):
        torch.manual_seed(seed)
        for name, generate in _contestants(model, seed).items():
            seconds = _time(model, generate, **inputs, max_new_tokens=length)
            measured.setdefault(name, []).append(seconds)

    report.paragraph(
        f"transformers' `generate` on SmolLM2-135M in float32, with {USUAL}: {runs} runs of "
        f"{length} tokens. Sampling is all that it does from the model's return to the token, with "
        "the caches as the model left them."
    )
    header = ["Sampler", "Sampling, ms", "Share of a step"]
    report.table(header, (_line(name, each) for name, each in measured.items()))


def _contestants(model: PreTrainedModel, seed: int) -> dict[str, Callable[..., object]]:
    sampler = ts.Sampler(**SETTINGS, seed=seed)
    greedy = functools.partial(model.generate, do_sample=False)
    processor = hf.SamplerLogitsProcessor(sampler)
    return {
        "`hf.generate`": functools.partial(hf.generate, model, sampler),
        "`SamplerLogitsProcessor`": functools.partial(greedy, logits_processor=[processor]),
        "transformers' sampler": functools.partial(model.generate, do_sample=True, **SETTINGS),
        "transformers, greedy": greedy,
    }


def _time(model: PreTrainedModel, generate: Callable[..., object], **kwargs: object) -> np.ndarray:
    """Seconds [2, steps]: of sampling, and of the whole step."""
    watch = Stopwatch()
    with model.register_forward_hook(watch.forward_hook):
        generate(**kwargs, streamer=watch, eos_token_id=None)
    return np.array([np.subtract(watch.chosen, watch.scored)[1:], np.diff(watch.chosen)])


def _line(name: str, runs: list[np.ndarray]) -> list[str]:
    sampling, step = np.median(np.concatenate(runs, axis=1), axis=1)
    return [name, report.milliseconds(sampling), f"{sampling / step:.1%}"]
