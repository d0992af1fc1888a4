"""Stages that learn from the tokens drawn so far.

Each has one number of state for each row. It sees the draw, so it ends the chain.
"""

from dataclasses import dataclass

from tokensampler.plan import Op
from tokensampler.stages.base import Stage, setting
from tokensampler.stages.settings import (
    SHARE,
    Rule,
)
from tokensampler.typing import Setting

__all__ = ["AdaptiveP", "Mirostat"]

_BITS = Rule("from 0 to 1,000", lambda x: 0 <= x <= 1000)
_DECAY = Rule("at least 0 and below 1", lambda x: 0 <= x < 1)


@dataclass(frozen=True, repr=False)
class Mirostat(Stage):
    """Mirostat 2: steer the cut so that tokens have `tau` bits of surprise on average."""

    _op = Op.MIROSTAT
    tau: Setting = setting(_BITS, default=5.0)
    eta: Setting = setting(_BITS, default=0.1)


@dataclass(frozen=True, repr=False)
class AdaptiveP(Stage):
    """Favour tokens so that the chosen ones have probability `target` on a moving average."""

    _op = Op.ADAPTIVE_P
    target: Setting = setting(SHARE)
    decay: Setting = setting(_DECAY, default=0.9)
