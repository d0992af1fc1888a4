"""Why this token: one draw, taken a stage at a time."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tokensampler.arrays import Array
from tokensampler.backends import HOSTS
from tokensampler.backends.request import Request
from tokensampler.backends.text import Text, is_texts
from tokensampler.engine.chain import Chain
from tokensampler.engine.choice import host_of
from tokensampler.engine.engine import PLAIN, Engine
from tokensampler.operations import Kind, Op
from tokensampler.plan import Batch, Outcome, Plan, Status, Step, Want
from tokensampler.results.explanation import Candidate, Explanation, StageReport
from tokensampler.stages.base import Stage
from tokensampler.typing import Hook, Tokenizer

_EVERYTHING = Want(mass=True, weights=True, scores=True)


def explain(
    engine: Engine, request: Request, row: int | None, tokenizer: Tokenizer | None, top: int
) -> Explanation:
    """Each stage runs on a back end, so that what is shown is what is drawn from."""
    number = row_number(row, request)
    if isinstance(top, bool) or not isinstance(top, int | np.integer) or top < 1:
        raise ValueError(f"top must be a whole number, 1 or more, but is {top!r}")
    if tokenizer is not None and not callable(getattr(tokenizer, "decode", None)):
        raise TypeError(f"tokenizer must have decode([id]), but got {type(tokenizer).__name__}")
    if request.seed is None:
        request = dataclasses.replace(request, seed=request.framework.fresh_seed())
    if isinstance(request.tokens, Text):
        request = dataclasses.replace(request, tokens=request.tokens.history().array())
    elif is_texts(request.tokens):
        request = dataclasses.replace(request, tokens=[x.history().array() for x in request.tokens])

    # A hook may be slow, random or have state, so it is called once and its answer is kept.
    chain, inputs = engine.chain, [request.scores]
    stages = [s if isinstance(s, Stage) else _recorded(s, inputs) for s in chain.links]
    drawn = Chain(stages, chain.vocab_size).run(host_of(engine.backend), request, Want())

    names = ["scores", *["mask"] * (request.mask is not None), *map(_name, chain.links)]
    outcomes = _each_outcome(engine, request, inputs, number)
    if request.forced is not None and request.forced.item(number) >= 0:  # no stage has run
        forced = PLAIN.run(host_of(engine.backend), request, _EVERYTHING)
        names, outcomes = ["scores", "forced"], iter([next(outcomes), forced.row(number)])
    reports: list[StageReport] = []
    for name, outcome in zip(names, outcomes, strict=True):
        final = _probabilities(outcome)
        if not reports:
            before = final
        survivors, now = outcome.scores > -np.inf, final[final > 0]
        entropy = float(np.sum(now * np.log2(1 / now)))
        mass = float(before[survivors].sum())
        reports.append(StageReport(name, int(survivors.sum()), mass, entropy))

    token, status = drawn.token.item(number), Status(drawn.status.item(number))
    shown = {token, *_best(before, top), *_best(final, top)}
    candidates = [
        Candidate(i, _text(tokenizer, i), float(before[i]), float(final[i]))
        for i in sorted(shown, key=lambda i: (-before[i], -final[i], i))
    ]
    return Explanation(token, status, tuple(reports), tuple(candidates), drawn.state)


def _each_outcome(
    engine: Engine, request: Request, inputs: list[Array], number: int
) -> Iterator[Outcome]:
    """One row as it comes, and after the mask and each stage. A stage starts from the last's."""
    run_batch = HOSTS[host_of(engine.backend)].run_batch

    def run(steps: list[Step], batch: Batch) -> Outcome:
        plan = Plan(steps)
        batch = dataclasses.replace(batch, settings=plan.settings[None])
        return run_batch(plan, batch, _EVERYTHING)

    for place, (plan, scores) in enumerate(zip(engine.chain.plans, inputs, strict=True)):
        batch = dataclasses.replace(request, scores=scores, host=None).to_batch(plan).row(number)
        steps = plan.steps_with(batch.settings[0].tolist())
        limit = [step for step in steps[:1] if step.op == Op.VOCAB_SIZE]
        if place == 0 and request.mask is not None:
            yield run(limit, dataclasses.replace(batch, mask=None))
        yield (outcome := run(limit, batch))
        pending, has_ended = list(limit), False
        for step in steps[len(limit) :]:
            has_ended |= outcome.status > Status.NAN and step.op.kind != Kind.EDIT
            if not has_ended:
                # A row with +inf is reported as its winner alone. A later edit may ban the winner,
                # so the next stage cannot start from that report.
                if not outcome.status & Status.INFINITE:
                    batch.scores, pending = outcome.scores, list(limit)
                    if outcome.temperature != 1 and outcome.status <= Status.NAN:
                        pending.append(Step(Op.TEMPERATURE, (float(outcome.temperature),)))
                pending.append(step)
                outcome = run(pending, batch)
            yield outcome


def row_number(row: int | None, request: Request) -> int:
    count = math.prod(request.scores.shape[:-1])
    if row is None and count == 1:
        row = 0
    if isinstance(row, bool) or not isinstance(row, int | np.integer) or not 0 <= row < count:
        raise ValueError(
            f"explain shows one row, so row must say which of the {count} rows of the scores, "
            f"counting from 0, but is {row!r}"
        )
    return int(row)


def _recorded(hook: Hook, answers: list[Array]) -> Hook:
    def record(tokens: Array, scores: Array) -> Array:
        answers.append(hook(tokens, scores))
        return answers[-1]

    record.__qualname__ = _name(hook)  # for the chain's error messages
    return record


def _name(stage: Stage | Hook) -> str:
    if isinstance(stage, Stage):
        return repr(stage)
    return str(getattr(stage, "__name__", type(stage).__name__))


def _probabilities(outcome: Outcome) -> NDArray[np.float64]:
    """All 0 for an empty row, whose token 0 is a stand-in and no candidate."""
    return np.asarray(outcome.weights / outcome.mass * (outcome.scores > -np.inf))


def _best(probabilities: NDArray[np.float64], count: int) -> list[int]:
    ids = np.flatnonzero(probabilities)
    return [int(i) for i in ids[np.argsort(-probabilities[ids], kind="stable")[:count]]]


def _text(tokenizer: Tokenizer | None, token: int) -> str | None:
    if tokenizer is None:
        return None
    try:
        return str(tokenizer.decode([token]))
    except LookupError:  # a model's scores can be wider than its tokenizer
        return None
