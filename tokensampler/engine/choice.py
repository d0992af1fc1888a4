"""Which back end runs a call."""

from collections.abc import Sequence
from typing import NamedTuple

from tokensampler.backends import GPUS, HOSTS, Backend
from tokensampler.backends.request import Request
from tokensampler.plan import Plan, Want

NAMES = ("auto", "cpu", *GPUS, "reference")


class Choice(NamedTuple):
    """The name of a back end, and why it was picked."""

    name: str
    reason: str


def check_name(name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(map(repr, NAMES))}, but is {name!r}")
    if name in GPUS:
        GPUS[name].require()


def choice(name: str, plans: Sequence[Plan], request: Request, want: Want) -> Choice:
    if name in HOSTS:
        return Choice(name, "it was asked for")
    asked = name != "auto"
    if not asked:
        name = next((n for n, gpu in GPUS.items() if gpu.framework == request.framework.name), "")
        if not name:
            return Choice("cpu", "the scores are not an MLX array")
    if reason := GPUS[name].declines(plans, request, want, asked):
        return Choice("cpu", reason)
    return Choice(name, "it was asked for" if asked else "the scores are on the GPU")


def choose(name: str, plan: Plan, request: Request, want: Want) -> Backend:
    name = choice(name, [plan], request, want).name
    return HOSTS.get(name) or GPUS[name]
