"""The back ends, and the choice between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tokensampler import reference
from tokensampler.backends import cpu
from tokensampler.backends.request import Request
from tokensampler.plan import Batch, Outcome, Plan, Want


class Backend(Protocol):
    """Anything that gives the reference's outcome, bit for bit."""

    def run(self, plan: Plan, request: Request, want: Want) -> Outcome: ...


@dataclass(frozen=True)
class HostBackend:
    """A back end that works on rows in host memory."""

    run_batch: Callable[[Plan, Batch, Want], Outcome]

    def run(self, plan: Plan, request: Request, want: Want) -> Outcome:
        return self.run_batch(plan, request.to_batch(plan), want)


CPU = HostBackend(cpu.run)
REFERENCE = HostBackend(reference.run)
NAMES = ("auto", "cpu", "reference")


class Choice(NamedTuple):
    """The name of a back end, and why it was picked."""

    name: str
    reason: str


def check(name: str, plans: Sequence[Plan]) -> None:
    if name not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(map(repr, NAMES))}, but is {name!r}")


def choice(name: str, plan: Plan, request: Request, want: Want) -> Choice:
    if name == "auto":
        return Choice("cpu", "the scores are in host memory")
    return Choice(name, "it was asked for")


def choose(name: str, plan: Plan, request: Request, want: Want) -> Backend:
    return REFERENCE if name == "reference" else CPU
