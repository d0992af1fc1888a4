"""Scoring a batch of rollouts, against transformers' warper, log_softmax and gather."""

from collections.abc import Callable

import numpy as np
import torch

import tokensampler as ts
from benchmarks import report
from benchmarks.inputs import SMOLLM, model_rows
from benchmarks.options import Options
from benchmarks.report import at_least, number
from benchmarks.timing import race

P = 0.95


def main(options: Options) -> None:
    from transformers import TopPLogitsWarper

    rows = model_rows(options, SMOLLM)
    scores = torch.from_numpy(
        np.stack([np.roll(rows, b, axis=0) for b in range(options.size(8, 1))])
    )
    sampler, warper = ts.Sampler(top_p=P), TopPLogitsWarper(P)
    tokens = sampler.draw(scores, seed=0).token

    def theirs(x: torch.Tensor) -> torch.Tensor:
        logprobs = warper(None, x.flatten(0, 1)).log_softmax(-1)
        return logprobs.gather(1, tokens.reshape(-1, 1))

    def ours(x: torch.Tensor) -> torch.Tensor:
        return sampler.score(x, tokens).logprob

    def contestant(score: Callable, backward: bool) -> Callable:
        def call() -> None:
            logprobs = score(scores.detach().requires_grad_(backward))
            if backward:
                logprobs.sum().backward()

        return lambda index: call

    report.heading("Scoring rollouts")
    report.paragraph(
        f"Median milliseconds for scores {list(scores.shape)} from SmolLM2 with p={P}, in torch. "
        "Ours also gives the model's log-probability, the entropy and the number kept."
    )
    lines = []
    for name, backward in ("No gradient", False), ("With the backward pass", True):
        pair = {"ours": contestant(ours, backward), "theirs": contestant(theirs, backward)}
        own, other = (timing.median for timing in race(pair, options.size(3, 1)).values())
        lead = number(other / own) if backward else at_least(other / own, 10)
        lines.append([name, number(own * 1e3), number(other * 1e3), lead])
    report.table(["", "`score`", "transformers", "Times faster"], lines)
