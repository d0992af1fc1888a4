"""What a sampler does about rows with NaN, +inf or nothing to draw."""

import copy
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from tokensampler.arrays import Array, framework_of, to_numpy
from tokensampler.arrays.backlog import Backlog, GpuFramework
from tokensampler.caller import warn
from tokensampler.plan import Outcome, Status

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
        self._backlogs: dict[type, Backlog[Sequence[Watch]]] = {}

    def under_a_grammar(self) -> "Watch":
        """The same policy and single warning, except that an empty row never gives token 0."""
        watch = copy.copy(self)
        watch.fatal |= Status.EMPTY.value
        return watch

    def see(self, status: Any) -> None:
        """Applies it to a status on the host."""
        _see(status, self.fatal, (self,))

    def attend(self, outcome: Outcome) -> None:
        """Applies it to an outcome, which may be lazy. Only raising waits for the GPU."""
        _attend(outcome, self.fatal, (self,))

    def follow(self, outcome: Outcome, watches: Sequence["Watch"] = ()) -> None:
        """The same for a lazy outcome that is known not to be traced.

        With `watches`, which has one for each row, this one keeps the status for them all.
        """
        status = outcome.status
        if self.fatal:
            self.see(to_numpy(status))
        elif self._warning_left:
            backlog = self._backlogs.get(type(status))
            if backlog is None:
                backlog = self._backlogs[type(status)] = _gpu_framework(status).backlog()
            outcome.token, faults = backlog.exchange(
                outcome.token, status, watches, outcome.receipt
            )
            for earlier, owners in faults:
                _warn_of(earlier, owners or (self,), "in an earlier call, ")

    def _warn(self, problem: str) -> None:
        try:
            self._warning_left.pop()  # atomic, so one thread warns
        except IndexError:
            return
        advice = "This sampler will not warn again; draw(...).status flags every such row."
        warn(f"{problem}. {advice}", InvalidScoresWarning)


def attend_rows(watches: Sequence[Watch], outcome: Outcome, maybe_traced: bool = True) -> None:
    """Applies each row's own policy."""
    if isinstance(outcome.status, np.ndarray) and not any(outcome.status.tolist()):
        return
    fatal = [watch.fatal for watch in watches]
    _attend(outcome, np.array(fatal, np.uint8) if any(fatal) else 0, watches, maybe_traced)


def _gpu_framework(status: Array) -> GpuFramework:
    return cast(GpuFramework, framework_of(status))


def _attend(
    outcome: Outcome, fatal: Any, watches: Sequence[Watch], maybe_traced: bool = True
) -> None:
    status = outcome.status
    if isinstance(status, np.ndarray | np.generic):
        _see(status, fatal, watches)
    elif isinstance(fatal, np.ndarray) or fatal:
        if not _gpu_framework(status).has_values(status):
            raise ValueError(
                'on_invalid="raise" reads each status back, which cannot be done under mx.compile '
                'or mx.vmap, or in a CUDA graph: use "ignore" there, and return draw(...).status'
            )
        _see(to_numpy(status), fatal, watches)
    else:
        keeper = next((watch for watch in watches if watch._warning_left), None)
        if keeper and not (maybe_traced and _gpu_framework(status).is_traced(status)):
            keeper.follow(outcome, watches if len(watches) > 1 else ())


def _warn_of(status: Any, watches: Sequence[Watch], when: str = "") -> None:
    """There is a watch for each row, or one for all."""
    for watch in dict.fromkeys(watches):
        own = status if len(watches) == 1 else status * [other is watch for other in watches]
        if watch._warning_left and np.count_nonzero(own):
            watch._warn(when + _describe(own))


def failure(message: str, rows: Sequence[int]) -> InvalidScoresError:
    error = InvalidScoresError(message)
    error.rows = tuple(rows)
    return error


def _see(status: Any, fatal: Any, watches: Sequence[Watch]) -> None:
    """Raises if a status on the host has any of the fatal flags, and otherwise may warn."""
    if not np.count_nonzero(status):
        return
    if len(rows := np.flatnonzero(faults := status & fatal)):
        problem = _describe(faults).replace(_GIVES_0, "")
        if np.broadcast_to(fatal, np.shape(status)).item(rows[0]) != _ALL:
            problem += ": the scores, the stages or the mask forbid all that the grammar allows"
        raise failure(problem, rows.tolist())
    _warn_of(status, watches)


def _describe(status: Any) -> str:
    first = tuple(np.argwhere(status)[0].tolist())
    faults = "; and ".join(text for flag, text in _FAULTS.items() if status[first] & flag)
    row = f"row {', '.join(map(str, first))} of the scores has" if first else "the scores have"
    others = np.count_nonzero(status) - 1
    return f"{row} {faults}" + (f" ({others} more rows are invalid)" if others else "")
