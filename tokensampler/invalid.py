"""What a sampler does about rows with NaN, +inf or nothing to draw."""

import threading
import warnings
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from tokensampler.backends.arrays import Array, to_numpy
from tokensampler.backends.metal import device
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


class _Backlog(threading.local):
    """Lazy statuses, which only the thread that made them can evaluate.

    A generation loop builds step n + 1 while step n runs, so a status is free to read two calls
    later. One that nobody has evaluated by then is never forced: the lag grows instead.
    """

    SHORTEST_LAG, LONGEST_LAG = 2, 256

    def __init__(self) -> None:
        self.waiting: deque[Array] = deque()
        self.lag = self.SHORTEST_LAG

    def exchange(self, status: Array) -> Iterator[Any]:
        """Takes a new status, and gives the earlier ones that are ready."""
        self.waiting.append(status)
        while len(self.waiting) > self.lag:
            if device.is_scheduled(self.waiting[0]):
                yield to_numpy(self.waiting.popleft())
            elif self.lag < self.LONGEST_LAG:
                self.lag *= 2
            else:  # these tokens were thrown away, or are far from being used
                self.waiting = deque(list(self.waiting)[self.lag // 2 :])


class Watch:
    """Applies one sampler's `on_invalid` policy."""

    def __init__(self, policy: str) -> None:
        if policy not in POLICIES:
            raise ValueError(
                f"on_invalid must be one of {', '.join(map(repr, POLICIES))}, but is {policy!r}"
            )
        self.policy = policy
        self._warning_left = [True] if policy == "warn" else []
        self._backlog = _Backlog()

    def see(self, status: Any) -> None:
        """`status` is NumPy, or a lazy MLX array, which only "raise" waits for."""
        lazy = not isinstance(status, np.ndarray | np.generic)
        if self.policy == "raise":
            if lazy and device.is_placeholder(status):
                raise ValueError(
                    'on_invalid="raise" reads each status back, which cannot be done under '
                    'mx.compile or mx.vmap: use "ignore" there, and return draw(...).status'
                )
            status = to_numpy(status) if lazy else status
            if np.count_nonzero(status):
                raise InvalidScoresError(_describe(status))
        elif not self._warning_left:
            return
        elif not lazy:
            if np.count_nonzero(status):
                self._warn(_describe(status))
        elif not device.is_traced(status):
            earlier = next(filter(np.count_nonzero, self._backlog.exchange(status)), None)
            if earlier is not None:
                self._backlog.waiting.clear()
                self._warn(f"in an earlier call, {_describe(earlier)}")

    def _warn(self, problem: str) -> None:
        try:
            self._warning_left.pop()  # atomic, so one thread warns
        except IndexError:
            return
        advice = "This sampler will not warn again; draw(...).status flags every such row."
        warnings.warn(f"{problem}. {advice}", InvalidScoresWarning, stacklevel=5)


def _describe(status: Any) -> str:
    first = tuple(np.argwhere(status)[0].tolist())
    faults = "; and ".join(text for flag, text in _FAULTS.items() if status[first] & flag)
    row = f"row {', '.join(map(str, first))} of the scores has" if first else "the scores have"
    others = np.count_nonzero(status) - 1
    return f"{row} {faults}" + (f" ({others} more rows are invalid)" if others else "")
