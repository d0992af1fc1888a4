"""The self-check's cases: rows that would expose a miscompiled kernel, and chains to run on them.

The cases for a schedule launch the same kernels as that schedule, and no others.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokensampler.arrays import NUMPY, to_numpy
from tokensampler.backends import cpu
from tokensampler.backends.base import Backend
from tokensampler.backends.gpu.sequence import Needs, Schedule
from tokensampler.backends.request import Request
from tokensampler.plan import Batch, Op, Outcome, Plan, Step, Want

WIDTH = 70_001  # above 2^16, and no multiple of a tile
_SEED = 0xFEDC_BA98_7654_3210

Case = tuple[Plan, Request, Want]
Oracle = Callable[[Plan, Batch, Want], Outcome]

_TEMPERATURE = Step(Op.TEMPERATURE, (0.7,))
_TOP_P = Step(Op.TOP_P, (0.9, 1, 0))
_GREEDY = [[Step(Op.TEMPERATURE, (0,))]]
_UNCUT = [[_TEMPERATURE], [Step(Op.TEMPERATURE, ((1.3, 2.0**-63) * 4,))]]
_CUTS = [
    [_TEMPERATURE, Step(Op.TOP_K, (50, 0)), _TOP_P, Step(Op.MIN_P, (0.05, 2))],
    [Step(Op.MIN_P, (1e-6, 1)), _TOP_P, Step(Op.TOP_K, ((300, 1, 0, 70_000) * 2, 1))],
]
_BINNED_CUTS = [
    [_TOP_P, Step(Op.TOP_K, ((3000, 0) * 4, 0)), _TEMPERATURE],
    [Step(Op.TOP_K, ((0, 300) * 4, 0)), Step(Op.TOP_P, (0.95, 1, (0, 0, 1, 1) * 2))],
    _CUTS[0],
]
_XTC = Step(Op.XTC, (0.8, (1e-3, 1e-5) * 4, (1, 1, 1, 5) * 2, 0, 1), (7, WIDTH - 1))
_BIAS = Step(Op.BIAS, (), (3, 65_537, WIDTH - 1), (-np.inf, 9.25, -1.3))
_CURE = Step(Op.BIAS, (), (66_016,), (-np.inf,))  # too late for a row that +inf has ended
_PENALTIES = [
    Step(Op.REPETITION_PENALTY, (1.3, 300)),
    Step(Op.PRESENCE_PENALTY, (0.4, 200, 1)),
    Step(Op.FREQUENCY_PENALTY, (-0.11, 500)),
    Step(Op.DRY, (0.8, 1.75, 2, 400), (7, -1, 65_540, 65_541, -1)),
    Step(Op.NO_REPEAT_NGRAM, (2, 6)),
    Step(Op.BANNED_SEQUENCES, (), (66_001, 5, 1, -1, 6, 5, 2, -1, 65_538, -1)),
]
_THOUGHT = (66_000, 6, -1, 66_001, 5, 6, -1)  # the history ends in the start and most of the end
_CONTROLS = [
    Step(Op.THINKING_BUDGET, ((99, 99, 2, 99, 2, 99, 16, 17),), _THOUGHT),
    # Row 2 is left with the forced id alone, so its minimum gives way. Row 4 has NaN at that id.
    Step(Op.MIN_TOKENS, ((21, 21, 21, 20, 0, 21, 0, 2**32),), (6, 65_537, 66_016)),
]

_DRAWN = ("tokens", "statuses", "reports")
SCHEDULES = {
    "greedy": Schedule((Needs(greedy=True),), False, False, _DRAWN),
    "uncut": Schedule((Needs(),), False, False, (*_DRAWN, "weights", "kept")),
    "cuts": Schedule((Needs(cuts=True),), False, False, (*_DRAWN, "logprobs")),
    "histogram": Schedule((Needs(histogram=True, cuts=True),), False, False, _DRAWN),
    "edits": Schedule((Needs(edits=True),), True, True, _DRAWN),
    "controls": Schedule((Needs(edits=True, controls=True),), True, False, _DRAWN),
    "phases": Schedule((Needs(cuts=True, xtc=True), Needs(edits=True)), False, False, _DRAWN),
}
"""Between them, these launch every kernel."""


@functools.cache
def _rows() -> NDArray[np.float32]:
    generator = np.random.default_rng(0)
    rows = generator.gumbel(-3, 2, (8, WIDTH)).astype(np.float32)
    rows[0, -1] = rows[0].max() + 1  # the winner is last
    rows[1] = generator.standard_normal(WIDTH)  # so many share a bin that its sum has carries
    rows[4, :65_536] = -np.inf
    rows[2] = -1.5
    rows[3] = np.rint(rows[3])
    rows[4, ::3] = np.nan
    rows[5, [66_016, 69_024]] = np.inf
    rows[6] = -np.inf
    rows[7] *= np.where(np.arange(WIDTH) % 2, np.float32(2.0**-20), np.float32(2.0**-130))
    return rows


class _Stored:
    """Stands in for the framework of scores that are as a `Batch` holds them."""

    name = NUMPY.name

    def read(self, scores: NDArray[Any]) -> NDArray[Any]:
        return scores

    def from_numpy(self, values: NDArray[Any], like: object) -> NDArray[Any]:
        return values


def _request(schedule: Schedule, format: str) -> Request:
    with np.errstate(under="ignore"):
        rows = _rows()
        bfloat16 = (rows.view(np.uint32) >> 16).astype(np.uint16)
        scores = bfloat16 if format == "bfloat16" else rows.astype(format)
    stored: Any = _Stored()
    request = Request(scores, stored, _SEED, position=(1 << 40) + 5, generated=20)
    generator = np.random.default_rng(1)
    if schedule.has_history or any(needs.controls for needs in schedule.phases):
        history = generator.choice([-1, 7, *range(65_536, 65_544), WIDTH - 1], 600)
        request.tokens = np.concatenate([history, *[[65_540, 65_541, 5, 66_000, 6, 66_001, 5]] * 3])
    if schedule.phases[0].edits:
        request.mask = generator.integers(0, 2**32, WIDTH // 32, np.uint32) | np.uint32(0xFF)
    return request


def _shapers(needs: Needs) -> list[list[Step]]:
    if needs.greedy:
        return _GREEDY
    return _BINNED_CUTS if needs.histogram else _CUTS if needs.cuts else _UNCUT


def _plan(schedule: Schedule, turn: int) -> Plan:
    steps = [Step(Op.VOCAB_SIZE, (WIDTH - 2,))] if turn else []
    for number, needs in enumerate(schedule.phases):
        steps.append(Step(Op.PRESENCE_PENALTY, (0, 0)))  # it is off, but starts a phase
        if needs.edits:
            allowed = tuple(np.flatnonzero(np.arange(WIDTH) % 1000 != 999).tolist())
            steps += [Step(Op.ALLOW, (), allowed), _BIAS, *_PENALTIES * schedule.has_history]
            steps += [_CURE] * bool(number) + _CONTROLS * needs.controls
        choices = _shapers(needs)
        steps += choices[turn % len(choices)] + [_XTC] * needs.xtc
    return Plan(steps)


def _cases(schedule: Schedule, format: str) -> Iterator[Case]:
    """A batch of 8 for each plan, and its first row alone if the plan allows."""
    batch, results = _request(schedule, format), schedule.results
    want = Want(mass="tokens" in results, weights="weights" in results, scores="kept" in results)
    want.logprob = "logprobs" in results
    for turn in range(max(len(_shapers(needs)) for needs in schedule.phases)):
        plan = _plan(schedule, turn)
        yield plan, batch, want
        if not plan.shape:
            yield plan, dataclasses.replace(batch, scores=batch.scores[:1]), want


def _differences(case: Case, backend: Backend, right: Outcome) -> Iterator[str]:
    plan, request, want = case
    if want.mass:
        found = backend.run(plan, request, want)
        for field in dataclasses.fields(Outcome):
            ours, theirs = getattr(found, field.name), getattr(right, field.name)
            if theirs is not None and ours.tobytes() != theirs.tobytes():
                yield field.name
        if want.logprob and found.logprob is not None:  # which a host does not report
            exact = np.log(right.weight / right.mass)
            if not np.allclose(found.logprob, exact, rtol=1e-7, atol=0):
                yield "logprob"
    if want.scores:
        scores, status = map(to_numpy, backend.scores_after(plan, request))
        if scores.tobytes() != right.tempered_scores().tobytes() or (status != right.status).any():
            yield "tempered scores"


def compare(
    backend: Backend, schedule: Schedule, format: str, oracle: Oracle = cpu.run
) -> str | None:
    """The first of a schedule's cases in which a back end differs from the oracle."""
    for case in _cases(schedule, format):
        plan, request, want = case
        right = oracle(plan, request.to_batch(plan), want)
        if wrong := ", ".join(_differences(case, backend, right)):
            chain = ", ".join(step.op.name.lower() for step in plan.steps)
            return f"wrong {wrong} for {chain} on {format} {tuple(request.scores.shape)}"
    return None
