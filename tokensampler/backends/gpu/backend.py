"""A GPU as the engine sees it: which calls it takes, and their outcomes."""

import abc
import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from tokensampler.arrays import Array, to_numpy
from tokensampler.backends import cpu
from tokensampler.backends.base import Replay
from tokensampler.backends.gpu import parity, sequence
from tokensampler.backends.gpu.call import GpuCall
from tokensampler.backends.gpu.launcher import Launcher
from tokensampler.backends.gpu.program import Program, program_for
from tokensampler.backends.gpu.selfcheck import SelfCheck
from tokensampler.backends.gpu.sequence import Schedule
from tokensampler.backends.request import Request
from tokensampler.plan import Outcome, Plan, Want

_SERVED = {"mass", "top", "weights", "scores", "logprob"}
_UNSERVED = [field.name for field in dataclasses.fields(Want) if field.name not in _SERVED]
_TOKEN_ONLY = Want()
_SCORES_ONLY = Want(scores=True)
_DRAWN = ("tokens", "statuses")
_KEPT = ("kept", "statuses")


class GpuBackend(abc.ABC):
    """Token, status and log-probability stay on the GPU with the scores. All else is NumPy."""

    title: str
    framework: str

    def __init__(self) -> None:
        self.selfcheck = SelfCheck(self.title)

    @abc.abstractmethod
    def available(self) -> bool: ...

    @abc.abstractmethod
    def require(self) -> None:
        """Raise RuntimeError if this machine does not have it."""

    @abc.abstractmethod
    def why_not_by_default(self) -> str | None:
        """Why "auto" is not to use it now, if there is a reason."""

    @abc.abstractmethod
    def launcher_for(self, scores: Array) -> Launcher: ...

    @abc.abstractmethod
    def seeded(self, request: Request, is_random: bool, counts: bool) -> Request:
        """The request with a seed. Raises if a graph that is being recorded would freeze it."""

    def device_of(self, scores: Array) -> int:
        """The number of the GPU that would draw from these scores."""
        return 0

    def checking(self, scores: Array) -> AbstractContextManager[object]:
        """The context in which the self-check runs where these scores are. It may raise."""
        return nullcontext()

    def replay(self, plans: tuple[Plan, ...], asked: bool) -> Replay | None:
        return None

    def declines(
        self, plans: Sequence[Plan], request: Request, want: Want, asked: bool
    ) -> str | None:
        if not asked:
            if reason := self.why_not_by_default():
                return reason
            if (want.mass or want.top or want.weights) and not want.logprob:
                return "probabilities are wanted, which are worked out on the CPU"
        if lacking := lack(plans, request, want):
            return f"the {self.title} kernels lack {lacking}"
        program = program_for(plans)
        results = _KEPT if want == _SCORES_ONLY else _results(program, want)
        schedule = program.schedule(request.mask is not None, results)
        format = sequence.format_of(request.scores)
        features = _features(schedule, format, self.device_of(request.scores))
        with nullcontext() if self.selfcheck.has_seen(features) else self.checking(request.scores):
            failure = self.selfcheck.failure(features, parity.compare, self, schedule, format)
        if failure:
            self.selfcheck.give_up(failure, asked)
        return failure

    def run(self, plan: Plan, request: Request, want: Want) -> Outcome:
        if not math.prod(request.scores.shape):
            return cpu.run(plan, request.to_batch(plan), want)
        program = program_for([plan])
        request = self.seeded(request, program.is_random, _counts(program, request))
        call = GpuCall(self.launcher_for(request.scores), program, request)
        outcome = _outcome(call, plan, request, want)
        if want.top:  # no kernel lists the best tokens
            ranked = cpu.run(plan, request.to_batch(plan), want)
            outcome.top_ids, outcome.top_weights = ranked.top_ids, ranked.top_weights
        return outcome

    def run_rows(self, plans: Sequence[Plan], request: Request, want: Want) -> Outcome:
        program = program_for(plans)
        request = self.seeded(request, program.is_random, _counts(program, request))
        call = GpuCall(self.launcher_for(request.scores), program, request, by_row=True)
        return _outcome(call, plans[0], request, want)

    def scores_after(self, plan: Plan, request: Request) -> tuple[Array, Any]:
        if not math.prod(request.scores.shape):
            status = np.zeros(request.scores.shape[:-1], np.uint8)
            return request.framework.float32_copy(request.scores), status
        program = program_for([plan])
        request = self.seeded(request, program.has_coins, _counts(program, request))
        call = GpuCall(self.launcher_for(request.scores), program, request)
        found = call.run(_KEPT, tempered=True)
        scores, status = call.like_scores(found["kept"]), found["statuses"].reshape(call.rows)
        if call.launcher.holds(request.scores):
            return scores, status
        copy = np.array(to_numpy(scores))
        return request.framework.from_numpy(copy, request.scores), to_numpy(status)


def lack(plans: Sequence[Plan], request: Request, want: Want) -> str | None:
    """The name of something that the call needs and that no kernel has."""
    unserved = (x for x in _UNSERVED if getattr(want, x) != getattr(_TOKEN_ONLY, x))
    given = None if request.given is None else "given tokens"
    return program_for(plans).lacking or next(unserved, given)


def _counts(program: Program, request: Request) -> bool:
    """Whether the result depends on a count of calls that is kept in Python."""
    return request.counted or (program.counts and request.generated is not None)


@functools.lru_cache(maxsize=1024)
def _features(schedule: Schedule, format: str, device: int) -> frozenset[Hashable]:
    return frozenset((device, feature) for feature in sequence.features(schedule, format))


def _earlier_statuses(program: Program) -> list[str]:
    return [f"statuses {number}" for number in range(len(program.phases) - 1)]


def _results(program: Program, want: Want) -> tuple[str, ...]:
    scores = ["kept", *_earlier_statuses(program)] if want.scores else []
    others = {"reports": want.mass, "logprobs": want.logprob, "weights": want.weights}
    return (*_DRAWN, *(name for name, is_wanted in others.items() if is_wanted), *scores)


def _outcome(call: GpuCall, plan: Plan, request: Request, want: Want) -> Outcome:
    found = call.run(_results(call.program, want))
    token, status = (found[name].reshape(call.rows) for name in _DRAWN)
    logprob = found["logprobs"].reshape(call.rows) if want.logprob else None
    if (want.logprob or want == _TOKEN_ONLY) and call.launcher.holds(request.scores):
        return Outcome(token, status, logprob=logprob)
    outcome = Outcome.blank(plan, call.shape, want)
    outcome.logprob = to_numpy(logprob) if want.logprob else None
    outcome.token[...], outcome.status[...] = to_numpy(token), to_numpy(status)
    if want.mass:
        columns = to_numpy(found["reports"]).view(np.uint64).T[:3].reshape(3, *call.rows)
        outcome.mass[...], outcome.weight[...], outcome.cut[...] = columns
    if want.weights:
        outcome.weights[...] = to_numpy(call.like_scores(found["weights"]))
    if want.scores:
        outcome.scores[...] = to_numpy(call.like_scores(found["kept"]))
        names = [*_earlier_statuses(call.program), "statuses"]
        outcome.temperature[...] = call.temperatures([found[name] for name in names])
    return outcome
