"""The self-checks: rows that would expose a miscompiled kernel, on the GPU and on the CPU."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokensampler.arrays import framework_of, to_numpy
from tokensampler.backends import cpu
from tokensampler.backends.metal import selfcheck
from tokensampler.backends.metal.backend import METAL
from tokensampler.backends.metal.device import mlx
from tokensampler.backends.metal.launch import format_of
from tokensampler.backends.metal.program import Program
from tokensampler.backends.request import Request
from tokensampler.plan import Batch, Op, Outcome, Plan, Step, Want

WIDTH = 70_001  # above 2^16, and no multiple of a tile
_SEED = 0xFEDC_BA98_7654_3210

Case = tuple[Plan, Request, Want]
Oracle = Callable[[Plan, Batch, Want], Outcome]

_TEMPERATURE = Step(Op.TEMPERATURE, (0.7,))
_TOP_P = Step(Op.TOP_P, (0.9, 1, 0))
_DRAW_PLANS = (
    [Step(Op.TEMPERATURE, (0,))],
    [_TEMPERATURE],
    [_TEMPERATURE, Step(Op.TOP_K, (50, 0)), _TOP_P, Step(Op.MIN_P, (0.05, 2))],
    [Step(Op.TOP_P, (0.95, 1, (0, 1) * 4)), Step(Op.TOP_K, (3000, 0)), _TEMPERATURE],
    [Step(Op.VOCAB_SIZE, (WIDTH - 2,)), Step(Op.TOP_K, ((300, 1, 0, 70_000) * 2, 1))],
    [_TOP_P],
)
_EDITS = [
    Step(Op.BIAS, (), (3, 65_537, WIDTH - 1), (-np.inf, 9.25, -1.3)),
    Step(Op.REPETITION_PENALTY, (1.3, 300)),
    Step(Op.PRESENCE_PENALTY, (0.4, 20)),
    Step(Op.FREQUENCY_PENALTY, (-0.11, 500)),
    Step(Op.DRY, (0.8, 1.75, 2, 400), (7, -1, 65_540, 65_541, -1)),
]


def _rows() -> NDArray[np.float32]:
    generator = np.random.default_rng(0)
    rows = generator.gumbel(-3, 2, (8, WIDTH)).astype(np.float32)
    rows[0, -1] = rows[0].max() + 1  # the winner is last
    rows[1, :65_536] = -np.inf
    rows[2] = -1.5
    rows[3] = np.rint(rows[3])
    rows[4, ::3] = np.nan
    rows[5, [66_000, 69_000]] = np.inf
    rows[6] = -np.inf
    rows[7] *= np.where(np.arange(WIDTH) % 2, np.float32(2.0**-20), np.float32(2.0**-130))
    return rows


def _requests(format: str, **inputs: Any) -> tuple[Request, Request]:
    """A batch of 8, and its first row alone. Only bfloat16 needs MLX."""
    with np.errstate(under="ignore"):
        rows = _rows()
        scores = mlx().array(rows, mlx().bfloat16) if format == "bfloat16" else rows.astype(format)
    batch = Request(scores, framework_of(scores), _SEED, position=(1 << 40) + 5, **inputs)
    return batch, dataclasses.replace(batch, scores=scores[:1])


def _draw_cases(format: str) -> Iterator[Case]:
    batch, alone = _requests(format)
    for plan in map(Plan, _DRAW_PLANS):
        yield plan, batch, Want(mass=True)
        if not plan.shape:
            yield plan, alone, Want(mass=True)


def _edit_cases(format: str) -> Iterator[Case]:
    generator = np.random.default_rng(1)
    history = generator.choice([-1, 7, *range(65_536, 65_544), WIDTH - 1], 600)
    history = np.concatenate([history, *[[65_540, 65_541, 5, 66_000, 6, 66_001, 5]] * 3])
    mask = generator.integers(0, 2**32, WIDTH // 32, np.uint32) | np.uint32(0xFF)
    plan = Plan([Step(Op.ALLOW, (), tuple(i for i in range(WIDTH) if i % 1000 != 999)), *_EDITS])
    batch, alone = _requests(format, tokens=history)
    yield plan, alone, Want(mass=True)
    yield plan, dataclasses.replace(batch, mask=mask), Want(mass=True)


def _whole_row_cases(format: str) -> Iterator[Case]:
    want = Want(weights=True, scores=True)
    batch, alone = _requests(format)
    yield Plan([Step(Op.TEMPERATURE, ((0.7, 2.0**-63) * 4,)), _TOP_P]), batch, want
    yield Plan([_TEMPERATURE]), alone, want


CASES = {"draws": _draw_cases, "edits": _edit_cases, "whole rows": _whole_row_cases}


def _differences(case: Case, backend: Any, right: Outcome) -> Iterator[str]:
    plan, request, want = case
    found = backend.run(plan, request, want)
    for field in dataclasses.fields(Outcome):
        ours, theirs = getattr(found, field.name), getattr(right, field.name)
        if theirs is not None and ours.tobytes() != theirs.tobytes():
            yield field.name
    if want.scores:
        tempered = to_numpy(backend.scores_after(plan, request)[0])
        if tempered.tobytes() != right.tempered_scores().tobytes():
            yield "tempered scores"


def compare(part: str, format: str, backend: Any = METAL, oracle: Oracle = cpu.run) -> str | None:
    """The first of one part's cases in which a back end differs from the oracle."""
    for case in CASES[part](format):
        plan, request, want = case
        right = oracle(plan, request.to_batch(plan), want)
        if wrong := ", ".join(_differences(case, backend, right)):
            chain = ", ".join(step.op.name.lower() for step in plan.steps)
            return f"wrong {wrong} for {chain} on {format} {tuple(request.scores.shape)}"
    return None


def failure(program: Program, request: Request, want: Want) -> str | None:
    """What the self-checks found wrong with the kernel variants that this call would use."""
    formats, parts = [format_of(request.scores)], ["draws"]
    if request.mask is not None or len(program.phases) > 1 or program.phases[0].edits.any:
        formats.append("float32")  # of edited scores
        parts.append("edits")
    if want.scores or want.weights or len(program.phases) > 1:
        parts.append("whole rows")
    problems = (selfcheck.failure(compare, part, format) for part in parts for format in formats)
    return next(filter(None, problems), None)
