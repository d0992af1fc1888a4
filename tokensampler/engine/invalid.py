"""What a sampler does about rows with NaN, +inf or nothing to draw."""

import copy
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from tokensampler.arrays import Array, framework_of, to_numpy
from tokensampler.arrays.backlog import Backlog, GpuFramework
from tokensampler.backends.text import LazyIds
from tokensampler.caller import warn
from tokensampler.plan import Outcome, Status

POLICIES = ("warn", "raise", "ignore")

_GIVES_0 = ", which gives token 0"
_EARLIER = "in an earlier call, "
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

    def see(self, status: Array) -> None:
        """Applies it to a status on the host."""
        if np.count_nonzero(status):
            if error := self.error_for(status):
                raise error
            warn_of(status, (self,))

    def see_in(self, row: int, status: int) -> None:
        """The same for one row of the caller's scores that was drawn alone."""
        if status:
            self.see(_at_row(row, status))

    def error_for(self, status: Array) -> InvalidScoresError | None:
        """What to raise for a status on the host, if anything."""
        if not len(rows := np.flatnonzero(faults := status & self.fatal)):
            return None
        problem = _describe(faults).replace(_GIVES_0, "")
        if self.fatal != _ALL:
            problem += ": the scores, the stages or the mask forbid all that the grammar allows"
        return failure(problem, rows.tolist())

    def error_in(self, row: int, status: int) -> InvalidScoresError | None:
        """The same for one row of a batch."""
        if not status & self.fatal:
            return None
        return self.error_for(_at_row(row, status))

    def attend(self, outcome: Outcome) -> None:
        """Applies it to an outcome, which may be lazy. Only raising waits for the GPU."""
        status = outcome.status
        if outcome.receipt is None and isinstance(status, np.ndarray | np.generic):
            self.see(status)
        elif self.fatal:
            self.see(to_numpy(to_be_read(outcome).array))
        else:
            warn_later(outcome, (self,))

    def _warn(self, problem: str) -> None:
        try:
            self._warning_left.pop()  # atomic, so one thread warns
        except IndexError:
            return
        advice = "This sampler will not warn again; draw(...).status flags every such row."
        warn(f"{problem}. {advice}", InvalidScoresWarning)


class Verdict(NamedTuple):
    """Whether a row of a step has failed, which only its lazy status can tell.

    Attributes:
        place, row: its index in `statuses`, and in the step.
        errors: those of the step, by row.
    """

    statuses: LazyIds
    place: int
    row: int
    watch: Watch
    errors: dict[int, Exception]

    def error(self) -> InvalidScoresError | None:
        """Waits for the status. Bad scores that do not fail the row get their warning here."""
        if not (status := self.statuses.item(self.place)):
            return None
        warn_of(_at_row(self.row, status), (self.watch,), _EARLIER)
        return self.watch.error_in(self.row, status)


def _at_row(row: int, status: int) -> Array:
    return np.pad(np.array([status], np.uint8), (row, 0))


def as_one(errors: Mapping[int, Exception]) -> Exception:
    """The first row's error. If it is for bad scores, it names all the rows that had such."""
    first = errors[min(errors)]
    rows = sorted(row for row, error in errors.items() if isinstance(error, InvalidScoresError))
    if isinstance(first, InvalidScoresError) and len(rows) > 1:
        first.args, first.rows = (f"{first} ({len(rows) - 1} more rows are invalid)",), tuple(rows)
    return first


def _gpu_framework(status: Array) -> GpuFramework:
    return cast(GpuFramework, framework_of(status))


def to_be_read(outcome: Outcome) -> LazyIds:
    """Its lazy status. Only a replayed graph has a receipt, and that is never traced."""
    status = outcome.status
    if outcome.receipt is None and not _gpu_framework(status).has_values(status):
        raise ValueError(
            'on_invalid="raise" reads each status back, which cannot be done under mx.compile '
            'or mx.vmap, or in a CUDA graph: use "ignore" there, and return draw(...).status'
        )
    return LazyIds(status)


def warn_later(outcome: Outcome, watches: Sequence[Watch]) -> None:
    """Keep a lazy status until it can be read without a wait, and warn of those that now can.

    There is a watch for each row, or one for all. The first that may still warn keeps the status,
    unless it can fail its row: then a `Verdict` reads the status anyway.
    """
    for keeper in watches:
        if keeper._warning_left and not keeper.fatal:
            break
    else:
        return
    status = outcome.status
    if outcome.receipt is None and _gpu_framework(status).is_traced(status):
        return  # only a replayed graph has a receipt, and that is never traced
    backlog = keeper._backlogs.get(type(status))
    if backlog is None:
        backlog = keeper._backlogs[type(status)] = _gpu_framework(status).backlog()
    outcome.token, faults = backlog.exchange(outcome.token, status, watches, outcome.receipt)
    for earlier, owners in faults:
        warn_of(earlier, owners, _EARLIER)


def warn_of(status: Array, watches: Sequence[Watch], when: str = "") -> None:
    """The same for a status on the host. A row that fails is reported as an error instead."""
    for watch in dict.fromkeys(watches):
        own = status if len(watches) == 1 else status * [other is watch for other in watches]
        own = own * (own & watch.fatal == 0)
        if watch._warning_left and np.count_nonzero(own):
            watch._warn(when + _describe(own))


def failure(message: str, rows: Sequence[int]) -> InvalidScoresError:
    error = InvalidScoresError(message)
    error.rows = tuple(rows)
    return error


def _describe(status: Array) -> str:
    first = tuple(np.argwhere(status)[0].tolist())
    faults = "; and ".join(text for flag, text in _FAULTS.items() if status[first] & flag)
    row = f"row {', '.join(map(str, first))} of the scores has" if first else "the scores have"
    others = np.count_nonzero(status) - 1
    return f"{row} {faults}" + (f" ({others} more rows are invalid)" if others else "")
