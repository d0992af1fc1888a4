"""The back ends, and the choice between them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from tokensampler import reference
from tokensampler.backends import cpu
from tokensampler.backends.arrays import Array
from tokensampler.backends.metal import device, parity, selfcheck
from tokensampler.backends.metal.backend import METAL as METAL
from tokensampler.backends.metal.program import program_of
from tokensampler.backends.request import Request
from tokensampler.plan import Batch, Outcome, Plan, Want


class Backend(Protocol):
    """Anything that gives the reference's outcome, bit for bit."""

    def run(self, plan: Plan, request: Request, want: Want) -> Outcome: ...

    def scores_after(self, plan: Plan, request: Request) -> tuple[Array, Any]:
        """What a hook sees, as `Outcome.tempered_scores` in the request's framework; the status."""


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


CPU = HostBackend(cpu.run)
REFERENCE = HostBackend(reference.run)
_BY_NAME: dict[str, Backend] = {"cpu": CPU, "metal": METAL, "reference": REFERENCE}
NAMES = ("auto", *_BY_NAME)


class Choice(NamedTuple):
    """The name of a back end, and why it was picked."""

    name: str
    reason: str


def check_name(name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(map(repr, NAMES))}, but is {name!r}")
    if name == "metal" and not device.available():
        raise RuntimeError(
            f"backend='metal' needs a Mac with Apple silicon and MLX, but {device.why_missing()}; "
            "backend='auto' gives the same tokens on any machine"
        )


def choice(name: str, plan: Plan, request: Request, want: Want) -> Choice:
    if name in ("cpu", "reference"):
        return Choice(name, "it was asked for")
    if name == "auto" and (reason := _why_not_metal(request, want)):
        return Choice("cpu", reason)
    program = program_of(plan)
    if program.lacking:
        return Choice("cpu", f"the Metal kernels lack {program.lacking}")
    if problem := parity.failure(program, request, want):
        selfcheck.give_up(name, problem)
        return Choice("cpu", f"the Metal kernels failed their self-check: {problem}")
    return Choice("metal", "it was asked for" if name == "metal" else "the scores are on the GPU")


def _why_not_metal(request: Request, want: Want) -> str | None:
    if request.framework.name != "mlx":
        return "the scores are not an MLX array"
    if not device.available():
        return device.why_missing()
    if not device.is_default():
        return "MLX's default device is the CPU"
    if want.mass or want.top or want.weights:
        return "probabilities are wanted, which are worked out on the CPU"
    return None


def choose(name: str, plan: Plan, request: Request, want: Want) -> Backend:
    return _BY_NAME[choice(name, plan, request, want).name]
