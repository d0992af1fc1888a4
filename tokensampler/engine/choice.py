"""Which back end runs a call."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tokensampler.arrays import Framework
from tokensampler.backends import GPUS, HOSTS
from tokensampler.backends.base import Replay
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


def host_of(name: str) -> str:
    """The back end that does what no GPU is asked to."""
    return name if name in HOSTS else "cpu"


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
            if getattr(request.scores, "is_cuda", False):
                return Choice("cpu", "the CUDA kernels run only with backend='cuda'")
            return Choice("cpu", "the scores are not an MLX array")
    if reason := GPUS[name].declines(plans, request, want, asked):
        return Choice("cpu", reason)
    return Choice(name, "it was asked for" if asked else "the scores are on the GPU")


@functools.lru_cache(maxsize=16)
def shared_replay(name: str, plans: tuple[Plan, ...], framework: str) -> Replay | None:
    """`new_replay`, for a batch whose rows stay the same from step to step."""
    return new_replay(name, plans, framework)


def new_replay(name: str, plans: tuple[Plan, ...], framework: str) -> Replay | None:
    """A GPU's cheap way to draw with these plans from this framework's arrays, if it has one."""
    gpu = GPUS.get(_OFFERED.get(framework, "") if name == "auto" else name)
    if gpu is None or gpu.framework != framework or not gpu.available():
        return None
    return gpu.replay(plans, name != "auto")
