"""Why this token: one draw, taken a stage at a time."""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokensampler.backends.request import Request
from tokensampler.engine.chain import Chain, Hook
from tokensampler.plan import Outcome, Status, Want
from tokensampler.results.explanation import Candidate, Explanation, StageReport
from tokensampler.stages.base import Stage

_EVERYTHING = Want(mass=True, weights=True, scores=True)


def explain(
    chain: Chain, backend: str, request: Request, row: int | None, tokenizer: Any, top: int
) -> Explanation:
    """Run each prefix of the chain on a back end, so that what is shown is what is drawn from."""
    index = _index(row, tuple(request.scores.shape[:-1]))
    if isinstance(top, bool) or not isinstance(top, int | np.integer) or top < 1:
        raise ValueError(f"top must be a whole number, 1 or more, but is {top!r}")
    if tokenizer is not None and not callable(getattr(tokenizer, "decode", None)):
        raise TypeError(f"tokenizer must have decode([id]), but got {type(tokenizer).__name__}")
    if request.seed is None:
        request = dataclasses.replace(request, seed=request.framework.fresh_seed())
    stages = [stage if isinstance(stage, Stage) else _once(stage) for stage in chain.stages]
    drawn = Chain(stages, chain.vocab_size).run(backend, request, _EVERYTHING)

    def after(count: int, request: Request) -> Outcome:
        return Chain(stages[:count], chain.vocab_size).run(backend, request, _EVERYTHING)

    start = after(0, dataclasses.replace(request, mask=None))
    before = _probabilities(start, index)
    reports = [_report("scores", start, index, before)]
    if request.mask is not None:
        reports.append(_report("mask", after(0, request), index, before))
    for count, stage in enumerate(chain.stages, 1):
        outcome = drawn if count == len(stages) else after(count, request)
        reports.append(_report(_name(stage), outcome, index, before))

    token, final = int(drawn.token[index]), _probabilities(drawn, index)
    shown = {token, *_best(before, top), *_best(final, top)}
    candidates = [
        Candidate(i, _text(tokenizer, i), float(before[i]), float(final[i]))
        for i in sorted(shown, key=lambda i: (-before[i], -final[i], i))
    ]
    status = Status(int(drawn.status[index]))
    return Explanation(token, status, tuple(reports), tuple(candidates), drawn.state)


def _index(row: int | None, rows: tuple[int, ...]) -> tuple[Any, ...]:
    count = math.prod(rows)
    if row is None and count == 1:
        row = 0
    if isinstance(row, bool) or not isinstance(row, int | np.integer) or not 0 <= row < count:
        raise ValueError(
            f"explain shows one row, so row must say which of the {count} rows of the scores, "
            f"counting from 0, but is {row!r}"
        )
    return np.unravel_index(row, rows)


def _once(hook: Hook) -> Hook:
    """A hook may be slow, random or have state, so every prefix gets its first answer."""
    answers: list[Any] = []

    def replay(tokens: Any, scores: Any) -> Any:
        if not answers:
            answers.append(hook(tokens, scores))
        return answers[0]

    replay.__qualname__ = _name(hook)  # for the chain's error messages
    return replay


def _name(stage: Stage | Hook) -> str:
    if isinstance(stage, Stage):
        return repr(stage)
    return str(getattr(stage, "__name__", type(stage).__name__))


def _survivors(outcome: Outcome, index: tuple[Any, ...]) -> NDArray[np.bool_]:
    return np.asarray(outcome.scores[index] > -np.inf)


def _probabilities(outcome: Outcome, index: tuple[Any, ...]) -> NDArray[np.float64]:
    """All 0 for an empty row, whose token 0 is a stand-in and no candidate."""
    return np.asarray(outcome.weights[index] / outcome.mass[index] * _survivors(outcome, index))


def _report(
    name: str, outcome: Outcome, index: tuple[Any, ...], before: NDArray[np.float64]
) -> StageReport:
    survivors, now = _survivors(outcome, index), _probabilities(outcome, index)
    now = now[now > 0]
    entropy = float(np.sum(now * np.log2(1 / now)))
    return StageReport(name, int(survivors.sum()), float(before[survivors].sum()), entropy)


def _best(probabilities: NDArray[np.float64], count: int) -> list[int]:
    ids = np.flatnonzero(probabilities)
    return [int(i) for i in ids[np.argsort(-probabilities[ids], kind="stable")[:count]]]


def _text(tokenizer: Any, token: int) -> str | None:
    if tokenizer is None:
        return None
    try:
        return str(tokenizer.decode([token]))
    except LookupError:  # a model's scores can be wider than its tokenizer
        return None
