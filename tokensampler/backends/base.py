"""What the engine asks of a back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tokensampler.arrays import Array
from tokensampler.backends.request import Request
from tokensampler.plan import Batch, Outcome, Plan, Want


class Backend(Protocol):
    """Anything that gives the reference's outcome, bit for bit."""

    def run(self, plan: Plan, request: Request, want: Want) -> Outcome: ...

    def scores_after(self, plan: Plan, request: Request) -> tuple[Array, Any]:
        """What a hook sees, as `Outcome.tempered_scores` in the request's framework; the status."""


class Replay(Protocol):
    def draw(self, scores: Array, requests: Sequence[Request], logprob: bool) -> Outcome | None:
        """A lazy outcome for little Python. With None nothing has happened, and `run` has to do it.

        There is one request for all rows of the scores, or a seeded one for each. Its tokens are
        a `Text`, or None if its plan reads none. Its own scores are not used.
        """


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
        """For calls on its framework's arrays."""

    def run_rows(self, plans: Sequence[Plan], request: Request, want: Want) -> Outcome:
        """As `run`, for scores [rows, V] with a plan for each row and no per-row settings.

        The request's seed, stream and position are lists of integers. Its tokens and mask are
        None, or lists that hold None, a one-dimensional array or a native history for each row.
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
