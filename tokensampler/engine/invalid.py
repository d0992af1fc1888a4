"""What a sampler does about rows with NaN, +inf or nothing to draw."""

import threading
import warnings
from collections import deque
from typing import Any

import numpy as np

from tokensampler.arrays import Array, to_numpy, tracing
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
    """Lazy statuses with their receipts. Only the thread that made them can evaluate them.

    A generation loop builds step n + 1, with any number of calls, while step n runs. So the
    statuses of step n are free to read once step n + 1 has been scheduled. One that nobody has
    evaluated by then is dropped, never forced.
    """

    MOST_CALLS = 256  # kept of one step

    def __init__(self) -> None:
        self.running: deque[tuple[Array, Array]] = deque()
        self.building: deque[tuple[Array, Array]] = deque(maxlen=self.MOST_CALLS)

    def exchange(self, status: Array, receipt: Array) -> list[Any]:
        """Takes a new status, and gives the earlier ones that are ready."""
        building, finished = self.building, []
        if building and any(tracing.is_scheduled(building[end][1]) for end in (0, -1)):
            finished, self.running = list(self.running), building.copy()
            building.clear()
        building.append((status, receipt))
        # An evaluation that failed may have reached a receipt and not its status.
        return [
            to_numpy(pair[0]) for pair in finished if all(map(tracing.is_scheduled, pair[::-1]))
        ]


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
        """`status` is NumPy, or the lazy one of the draw just made, which only "raise" awaits."""
        lazy = not isinstance(status, np.ndarray | np.generic)
        if self.policy == "raise":
            if lazy and tracing.is_placeholder(status):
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
        elif (receipt := tracing.receipt()) is not None:
            earlier = next(filter(np.count_nonzero, self._backlog.exchange(status, receipt)), None)
            if earlier is not None:
                self._backlog = _Backlog()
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
