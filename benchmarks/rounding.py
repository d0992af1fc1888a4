"""How often rounding the scores moves a seed's token, under three methods. Nothing is timed."""

import numpy as np
import torch

import tokensampler as ts
from benchmarks import report
from benchmarks.inputs import model_rows
from benchmarks.options import Options
from benchmarks.real_rows import SMOLLM


def main(options: Options) -> None:
    rows, seeds = model_rows(options, SMOLLM), options.size(64, 2)
    rounded = torch.tensor(rows).bfloat16().float().numpy()
    generator, sampler, shares = np.random.default_rng(0), ts.Sampler(), []
    for stream, both in enumerate(np.stack([rows, rounded], axis=1)):
        probs, words = sampler.probs(both), generator.random(seeds)
        repeated = np.broadcast_to(both[:, None], (2, seeds, both.shape[-1]))
        pairs = (
            sampler.draw(repeated, seed=[range(seeds)], stream=stream).token,
            (repeated + generator.gumbel(size=repeated.shape[1:])).argmax(axis=-1),
            [np.searchsorted(cdf, words) for cdf in probs.cumsum(axis=1)],
        )
        shares.append([*(np.mean(a != b) for a, b in pairs), abs(probs[0] - probs[1]).sum() / 2])
    ours, gumbel, search, least = np.mean(shares, axis=0)
    report.paragraph(
        f"Rounding SmolLM2-135M's rows to bfloat16 moves a seed's token in {ours:.1%} of "
        f"{len(rows) * seeds:,} draws at T=1. Gumbel-max moves {gumbel:.1%}, and the usual search "
        f"of a CDF {search:.1%}. The total variation, which is the least possible, is {least:.1%}."
    )
