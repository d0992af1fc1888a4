"""What a sampler does about rows with NaN, +inf or nothing to draw."""

import copy
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from tokensampler.arrays import Array, to_numpy, tracing
from tokensampler.caller import warn
from tokensampler.plan import Status

POLICIES = ("warn", "raise", "ignore")

_GIVES_0 = ", which gives token 0"
_FAULTS = {
    Status.NAN: "NaN, which counts as masked",
    Status.INFINITE: "+inf, of which the first wins",
    Status.EMPTY: f"no token left to draw{_GIVES_0}",
}
_ALL = int(sum(_FAULTS))


class InvalidScoresError(ValueError):
    """A row held NaN, +inf or nothing to draw, under on_invalid="raise" or a grammar.

    Attributes:
        rows: the numbers of the rows at fault, counted in C order.
    """

    rows: tuple[int, ...] = ()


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
        self.running: deque[tuple[Array, Array, Any]] = deque()
        self.building: deque[tuple[Array, Array, Any]] = deque(maxlen=self.MOST_CALLS)

    def exchange(self, status: Array, receipt: Array, own: Any) -> list[Any]:
        """Takes a new status, and gives the earlier ones that are ready."""
        building, finished = self.building, []
        if building and any(tracing.is_scheduled(building[end][1]) for end in (0, -1)):
            finished, self.running = list(self.running), building.copy()
            building.clear()
        building.append((status, receipt, own))
        # An evaluation that failed may have reached a receipt and not its status.
        ready = (call for call in finished if all(map(tracing.is_scheduled, call[1::-1])))
        return [to_numpy(status) * own for status, _, own in ready]


class Watch:
    """Applies one sampler's `on_invalid` policy."""

    def __init__(self, policy: str) -> None:
        if policy not in POLICIES:
            raise ValueError(
                f"on_invalid must be one of {', '.join(map(repr, POLICIES))}, but is {policy!r}"
            )
        self.policy = policy
        self.fatal = _ALL if policy == "raise" else 0  # the flags for which it raises
        self._warning_left = [True] if policy == "warn" else []
        self._backlog = _Backlog()

    def under_a_grammar(self) -> "Watch":
        """The same policy and single warning, except that an empty row never gives token 0."""
        watch = copy.copy(self)
        watch.fatal |= Status.EMPTY.value
        return watch

    def see(self, status: Any) -> None:
        """`status` is NumPy, or the lazy one of the draw just made, which only raising awaits."""
        self.warn_of(_unless_fatal(status, self.fatal) if self.fatal else status, True)

    def warn_of(self, status: Any, own: Any) -> None:
        """`own` says which rows are this sampler's."""
        if not self._warning_left:
            return
        if isinstance(status, np.ndarray | np.generic):
            if np.count_nonzero(status := status * own):
                self._warn(_describe(status))
        elif (receipt := tracing.receipt()) is not None:
            ready = self._backlog.exchange(status, receipt, own)
            if (earlier := next(filter(np.count_nonzero, ready), None)) is not None:
                self._backlog = _Backlog()
                self._warn(f"in an earlier call, {_describe(earlier)}")

    def _warn(self, problem: str) -> None:
        try:
            self._warning_left.pop()  # atomic, so one thread warns
        except IndexError:
            return
        advice = "This sampler will not warn again; draw(...).status flags every such row."
        warn(f"{problem}. {advice}", InvalidScoresWarning)


def see_rows(watches: Sequence[Watch], status: Any) -> None:
    """Applies each row's own policy."""
    if isinstance(status, np.ndarray) and not np.count_nonzero(status):
        return
    if any(fatal := [watch.fatal for watch in watches]):
        status = _unless_fatal(status, np.array(fatal, np.uint8))
    for watch in dict.fromkeys(watches):
        watch.warn_of(status, [other is watch for other in watches])


def failure(message: str, rows: Sequence[int]) -> InvalidScoresError:
    error = InvalidScoresError(message)
    error.rows = tuple(rows)
    return error


def _unless_fatal(status: Any, fatal: Any) -> Any:
    """The status on the host, if it has none of the fatal flags."""
    if not isinstance(status, np.ndarray | np.generic):
        if tracing.is_placeholder(status):
            raise ValueError(
                'on_invalid="raise" reads each status back, which cannot be done under '
                'mx.compile or mx.vmap: use "ignore" there, and return draw(...).status'
            )
        status = to_numpy(status)
    if len(rows := np.flatnonzero(faults := status & fatal)):
        problem = _describe(faults).replace(_GIVES_0, "")
        if np.broadcast_to(fatal, np.shape(status)).item(rows[0]) != _ALL:
            problem += ": the scores, the stages or the mask forbid all that the grammar allows"
        raise failure(problem, rows.tolist())
    return status


def _describe(status: Any) -> str:
    first = tuple(np.argwhere(status)[0].tolist())
    faults = "; and ".join(text for flag, text in _FAULTS.items() if status[first] & flag)
    row = f"row {', '.join(map(str, first))} of the scores has" if first else "the scores have"
    others = np.count_nonzero(status) - 1
    return f"{row} {faults}" + (f" ({others} more rows are invalid)" if others else "")
