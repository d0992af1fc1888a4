"""A drop-in for mlx_lm.sample_utils.make_sampler."""

import math
import numbers

from tokensampler import XTC, MinP, Sampler, Stage, Temperature, TopK, TopP


def make_sampler(
    temp: float = 0.0,
    top_p: float = 0.0,
    min_p: float = 0.0,
    min_tokens_to_keep: int = 1,
    top_k: int = 0,
    xtc_probability: float = 0.0,
    xtc_threshold: float = 0.1,
    xtc_special_tokens: list[int] | None = None,
) -> Sampler:
    """The distribution of mlx-lm's sampler with the same arguments, seeded by `mx.random.seed`.

    The order is top-p, min-p, XTC, top-k, temperature. As in mlx-lm, `temp=0` is greedy whatever
    else is set, `top_p` counts only between 0 and 1, `top_k` only above 0, and
    `min_tokens_to_keep` only for min-p.
    """
    temperature = Temperature(temp)
    if temperature.value == 0:
        return Sampler(stages=[temperature])
    stages: list[Stage] = []
    if not (_within(top_p, -math.inf, 0) or _within(top_p, 1, math.inf)):
        stages.append(TopP(top_p, keep_ties=True))
    if not _within(min_p, 0, 0):
        stages.append(MinP(min_p, min_tokens_to_keep=min_tokens_to_keep))
    if not _within(xtc_probability, -math.inf, 0):
        special = () if xtc_special_tokens is None else xtc_special_tokens
        stages.append(XTC(xtc_probability, xtc_threshold, keep_ties=True, special_tokens=special))
    if not _within(top_k, -math.inf, 0):
        stages.append(TopK(top_k))
    if temperature.value != 1:
        stages.append(temperature)
    return Sampler(stages=stages)


def _within(value: object, low: float, high: float) -> bool:
    """False for what is no number, so that its stage gets to refuse it by name."""
    return isinstance(value, numbers.Real) and low <= float(value) <= high
