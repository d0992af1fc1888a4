"""Run the regression kit on a sampler with a common bug, and on ours.

With --peers, run it on the stock samplers of mlx-lm and transformers too, which takes minutes.
"""

import argparse

import numpy as np

import tokensampler as ts
from tokensampler.testing import check_sampler


def float32_cdf(scores, generator=np.random.default_rng(0)):  # noqa: B008
    """Looks right, but a float32 running sum stops growing once it is near 1."""
    cdf = np.exp(scores, dtype=np.float32).cumsum(axis=-1)
    return (cdf > generator.random((*scores.shape[:-1], 1), np.float32) * cdf[..., -1:]).argmax(-1)


def peers():
    import mlx.core as mx
    import torch
    from mlx_lm.sample_utils import make_sampler

    def transformers_step(scores):
        """What generate() does with do_sample=True and no warpers."""
        return torch.multinomial(torch.softmax(scores.float(), dim=-1), 1).squeeze(-1)

    mx.random.seed(0)
    torch.manual_seed(0)
    return [
        ("mlx-lm", make_sampler(temp=1.0), "mlx"),
        ("transformers", transformers_step, "torch"),
        ("tokensampler", ts.Sampler(seed=0), "mlx"),
        ("tokensampler", ts.Sampler(seed=0), "torch"),
    ]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--peers", action="store_true", help="check mlx-lm and transformers too")
samplers = [("a float32 CDF", float32_cdf, "numpy"), ("tokensampler", ts.Sampler(seed=0), "numpy")]
if parser.parse_args().peers:
    samplers += peers()
for name, sampler, framework in samplers:
    report = check_sampler(sampler, vocab_size=151_936, framework=framework)
    print(f"{name}: {report}\n", flush=True)
