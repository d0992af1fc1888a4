"""The self-checks: rows that would expose a miscompiled kernel, on the GPU and on the CPU."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokensampler.backends import cpu
from tokensampler.backends.arrays import framework_of, to_numpy
from tokensampler.backends.metal import selfcheck
from tokensampler.backends.metal.backend import METAL
from tokensampler.backends.metal.device import mlx
from tokensampler.backends.metal.launch import format_of
from tokensampler.backends.metal.program import Program
from tokensampler.backends.request import Request
from tokensampler.plan import Op, Outcome, Plan, Step, Want

WIDTH = 70_001  # above 2^16, and no multiple of a tile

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
_EDIT_PLAN = [
    Step(Op.BIAS, (), (3, 65_537, WIDTH - 1), (-np.inf, 9.25, -1.3)),
    Step(Op.ALLOW, (), tuple(i for i in range(WIDTH) if i % 1000 != 999)),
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
    """A batch of 8, and its first row alone."""
    mx = mlx()
    with np.errstate(under="ignore"):
        scores = mx.array(_rows()).astype(getattr(mx, format))
    keys = {"seed": 0xFEDC_BA98_7654_3210, "position": (1 << 40) + 5}
    batch = Request(scores, framework_of(scores), **keys, **inputs)
    return batch, dataclasses.replace(batch, scores=scores[:1])


def _differences(found: Outcome, right: Outcome) -> Iterator[str]:
    for field in dataclasses.fields(Outcome):
        ours, theirs = getattr(found, field.name), getattr(right, field.name)
        if theirs is not None and ours.tobytes() != theirs.tobytes():
            yield field.name


def _compare(steps: list[Step], request: Request, want: Want) -> str | None:
    plan = Plan(steps)
    right = cpu.run(plan, request.to_batch(plan), want)
    wrong = list(_differences(METAL.run(plan, request, want), right))
    if want.scores:
        tempered = to_numpy(METAL.scores_after(plan, request)[0])
        wrong += ["tempered scores"] * (tempered.tobytes() != right.tempered_scores().tobytes())
    if not wrong:
        return None
    chain = ", ".join(step.op.name.lower() for step in steps)
    scores = f"{format_of(request.scores.dtype)} {tuple(request.scores.shape)}"
    return f"wrong {', '.join(wrong)} for {chain} on {scores}"


def check_draws(format: str) -> str | None:
    batch, alone = _requests(format)
    cases = [(steps, batch) for steps in _DRAW_PLANS]
    cases += [(steps, alone) for steps in _DRAW_PLANS if not Plan(steps).shape]
    return next(filter(None, (_compare(*case, Want(mass=True)) for case in cases)), None)


def check_edits(format: str) -> str | None:
    history = np.random.default_rng(1).choice([-1, 7, *range(65_536, 65_544), WIDTH - 1], 600)
    history = np.concatenate([history, *[[65_540, 65_541, 5, 66_000, 6, 66_001, 5]] * 3])
    mask = np.random.default_rng(2).integers(0, 2**32, WIDTH // 32, np.uint32) | np.uint32(0xFF)
    cases = _requests(format, tokens=history)[1], _requests(format, tokens=history, mask=mask)[0]
    return next(filter(None, (_compare(_EDIT_PLAN, x, Want(mass=True)) for x in cases)), None)


def check_whole_rows(format: str) -> str | None:
    want = Want(weights=True, scores=True)
    steps = [Step(Op.TEMPERATURE, ((0.7, 2.0**-63) * 4,)), _TOP_P]
    batch, alone = _requests(format)
    return _compare(steps, batch, want) or _compare([_TEMPERATURE], alone, want)


CHECKS = (check_draws, check_edits, check_whole_rows)


def failure(program: Program, request: Request, want: Want) -> str | None:
    """What the self-checks found wrong with the kernel variants that this call would use."""
    formats, checks = [format_of(request.scores.dtype)], [check_draws]
    if request.mask is not None or len(program.phases) > 1 or program.phases[0].edits.any:
        formats.append("float32")  # of edited scores
        checks.append(check_edits)
    if want.scores or want.weights or len(program.phases) > 1:
        checks.append(check_whole_rows)
    problems = (selfcheck.failure(check, format) for check in checks for format in formats)
    return next(filter(None, problems), None)
