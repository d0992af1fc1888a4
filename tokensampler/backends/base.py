"""What the engine asks of a back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tokensampler.arrays import Array, Framework
from tokensampler.backends.request import Request
from tokensampler.plan import Batch, Outcome, Plan, Want


class Backend(Protocol):
    """Anything that gives the reference's outcome, bit for bit."""

    def run(self, plan: Plan, request: Request, want: Want) -> Outcome: ...

    def scores_after(self, plan: Plan, request: Request) -> tuple[Array, Any]:
        """What a hook sees, as `Outcome.tempered_scores` in the request's framework; the status."""


class LazyHistory(Protocol):
    def on_device(self, framework: Framework, like: Array) -> Array:
        """One request's ids [length] beside `like`, with nothing evaluated."""


class Replay(Protocol):
    """Lazy tokens and statuses for little Python, or None if the call has to go the whole way."""

    def draw(
        self,
        scores: Array,
        seed: object,
        stream: object,
        position: object,
        past: LazyHistory | None,
    ) -> Outcome | None:
        """With `past` there is one row, and its last `position` ids were generated."""

    def draw_rows(
        self, scores: Array, seeds: Sequence[int], streams: Sequence[int], positions: Sequence[int]
    ) -> Outcome | None: ...


class Gpu(Backend, Protocol):
    """A back end that may be missing or lack a step. The CPU then gives the same tokens."""

    framework: str  # the name of the framework whose arrays "auto" offers to it

    def available(self) -> bool:
        """Whether this machine has it."""

    def require(self) -> None:
        """Raise RuntimeError if this machine does not have it."""

    def declines(
        self, plans: Sequence[Plan], request: Request, want: Want, asked: bool
    ) -> str | None:
        """Why the CPU has to run this call, or None. `asked` is False under "auto"."""

    def replay(self, plans: tuple[Plan, ...], asked: bool) -> Replay | None:
        """For calls on its framework's arrays with no mask."""

    def run_rows(self, plans: Sequence[Plan], request: Request, want: Want) -> Outcome:
        """As `run`, for scores [rows, V] with a plan for each row and no per-row settings.

        The request's seed, stream and position are lists of integers. Its tokens and mask are
        None, or lists that hold None or a one-dimensional array for each row.
        """


@dataclass(frozen=True)
class HostBackend:
    """A back end that works on rows in host memory."""

    run_batch: Callable[[Plan, Batch, Want], Outcome]

    def run(self, plan: Plan, request: Request, want: Want) -> Outcome:
        return self.run_batch(plan, request.to_batch(plan), want)

    def scores_after(self, plan: Plan, request: Request) -> tuple[Array, Any]:
        outcome = self.run(plan, request, Want(scores=True))
        scores = request.framework.from_numpy(outcome.tempered_scores(), request.scores)
        return scores, outcome.status
