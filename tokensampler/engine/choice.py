"""Which back end runs a call."""

from collections.abc import Sequence
from typing import NamedTuple

from tokensampler.arrays import Framework
from tokensampler.backends import GPUS, HOSTS
from tokensampler.backends.request import Request
from tokensampler.plan import Plan, Want

NAMES = ("auto", "cpu", *GPUS, "reference")
_OFFERED = {gpu.framework: name for name, gpu in GPUS.items()}  # what "auto" tries first


class Choice(NamedTuple):
    """The name of a back end, and why it was picked."""

    name: str
    reason: str


def check_name(name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(map(repr, NAMES))}, but is {name!r}")
    if name in GPUS:
        GPUS[name].require()


def stays_on_cpu(name: str, framework: Framework) -> bool:
    """Whether no GPU can be chosen for this framework's arrays, whatever the call."""
    if name != "auto":
        return name in HOSTS
    offered = _OFFERED.get(framework.name)
    return offered is None or not GPUS[offered].available()


def choice(name: str, plans: Sequence[Plan], request: Request, want: Want) -> Choice:
    if name in HOSTS:
        return Choice(name, "it was asked for")
    asked = name != "auto"
    if not asked:
        name = _OFFERED.get(request.framework.name, "")
        if not name:
            return Choice("cpu", "the scores are not an MLX array")
    if reason := GPUS[name].declines(plans, request, want, asked):
        return Choice("cpu", reason)
    return Choice(name, "it was asked for" if asked else "the scores are on the GPU")
