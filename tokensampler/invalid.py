"""What a sampler does about rows with NaN, +inf or nothing to draw."""

import warnings
from typing import Any

import numpy as np

from tokensampler.plan import Status

POLICIES = ("warn", "raise", "ignore")

_FAULTS = {
    Status.NAN: "NaN, which counts as masked",
    Status.INFINITE: "+inf, of which the first wins",
    Status.EMPTY: "no token left to draw, which gives token 0",
}


class InvalidScoresError(ValueError):
    """A row held NaN, +inf or nothing to draw, under on_invalid="raise"."""


class InvalidScoresWarning(RuntimeWarning):
    """A row held NaN, +inf or nothing to draw, under on_invalid="warn"."""


class Watch:
    """Applies one sampler's `on_invalid` policy."""

    def __init__(self, policy: str) -> None:
        if policy not in POLICIES:
            raise ValueError(
                f"on_invalid must be one of {', '.join(map(repr, POLICIES))}, but is {policy!r}"
            )
        self.policy = policy
        self._warning_left = [True] if policy == "warn" else []

    def see(self, status: Any) -> None:
        if self.policy == "ignore" or not np.count_nonzero(status):
            return
        if self.policy == "raise":
            raise InvalidScoresError(_describe(status))
        try:
            self._warning_left.pop()  # atomic, so one thread warns
        except IndexError:
            return
        advice = "This sampler will not warn again; draw(...).status flags every such row."
        warnings.warn(f"{_describe(status)}. {advice}", InvalidScoresWarning, stacklevel=4)


def _describe(status: Any) -> str:
    first = tuple(np.argwhere(status)[0].tolist())
    faults = "; and ".join(text for flag, text in _FAULTS.items() if status[first] & flag)
    row = f"row {', '.join(map(str, first))} of the scores has" if first else "the scores have"
    others = np.count_nonzero(status) - 1
    return f"{row} {faults}" + (f" ({others} more rows are invalid)" if others else "")
