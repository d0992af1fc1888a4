"""Stages that scale the scores for all that follows them."""

from dataclasses import dataclass

import numpy as np

from tokensampler.plan import Op, Plan
from tokensampler.stages.base import Stage, main_setting, setting
from tokensampler.stages.settings import (
    NOT_NEGATIVE,
)
from tokensampler.typing import Setting

__all__ = ["DynamicTemperature", "Temperature"]


@dataclass(frozen=True, repr=False)
class Temperature(Stage):
    """Divide the scores by `value`. 0 keeps only the best token."""

    _op = Op.TEMPERATURE
    value: Setting = main_setting(_op, NOT_NEGATIVE)


@dataclass(frozen=True, repr=False)
class DynamicTemperature(Stage):
    """A temperature from `low` to `high`, as the entropy goes from none to the most possible."""

    _op = Op.DYNAMIC_TEMPERATURE
    low: Setting = setting(NOT_NEGATIVE)
    high: Setting = setting(NOT_NEGATIVE)
    exponent: Setting = setting(NOT_NEGATIVE, default=1.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        settings = Plan([self._step()]).settings
        if np.any(settings[..., 0] > settings[..., 1]):
            raise ValueError(
                f"DynamicTemperature's low must be at most high, but {self.low} > {self.high}"
            )
