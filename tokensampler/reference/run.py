"""A plan applied to a batch, one row at a time."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokensampler.plan import Batch, Op, Outcome, Plan, Status, Step, Want
from tokensampler.reference import cuts, edits, memory, temperature
from tokensampler.reference.arithmetic import to_float32
from tokensampler.reference.draw import draw
from tokensampler.reference.philox import Key
from tokensampler.reference.row import Row

EDITS: dict[Op, Callable[..., None]] = {
    Op.BIAS: edits.bias,
    Op.ALLOW: edits.allow,
    Op.REPETITION_PENALTY: edits.repetition_penalty,
    Op.PRESENCE_PENALTY: edits.presence_penalty,
    Op.FREQUENCY_PENALTY: edits.frequency_penalty,
    Op.DRY: edits.dry,
}
SHAPERS: dict[Op, Callable[..., None]] = {
    Op.TEMPERATURE: temperature.temperature,
    Op.DYNAMIC_TEMPERATURE: temperature.dynamic_temperature,
    Op.TOP_K: cuts.top_k,
    Op.TOP_P: cuts.top_p,
    Op.MIN_P: cuts.min_p,
    Op.TYPICAL: cuts.typical,
    Op.EPSILON: cuts.epsilon,
    Op.ETA: cuts.eta,
    Op.TOP_H: cuts.top_h,
    Op.TOP_N_SIGMA: cuts.top_n_sigma,
    Op.XTC: cuts.xtc,
}
MEMORIES: dict[Op, type[memory.Mirostat | memory.AdaptiveP]] = {
    Op.MIROSTAT: memory.Mirostat,
    Op.ADAPTIVE_P: memory.AdaptiveP,
}


def run(plan: Plan, batch: Batch, want: Want) -> Outcome:
    outcome = Outcome.blank(plan, batch.scores.shape, want)
    shape = batch.scores.shape[:-1]
    for number, index in enumerate(np.ndindex(shape)):
        settings, key, history, mask, state = (
            None if table is None else table[number * len(table) // math.prod(shape)].tolist()
            for table in (batch.settings, batch.keys, batch.history, batch.mask, batch.state)
        )
        assert settings is not None and key is not None
        steps = [
            step._replace(settings=tuple(values[: len(step.settings)]))
            for step, values in zip(plan.steps, settings, strict=True)
        ]
        row = Row(to_float32(batch.scores[index]), Key(*key), [t for t in history or () if t >= 0])
        status = _read(row, steps, mask)
        _sample(row, steps, state, status, outcome, index)
    return outcome


def _read(row: Row, steps: list[Step], mask: list[int] | None) -> Status:
    """Mask padding ids, then NaN, then what the bitmask forbids or does not reach."""
    if steps and steps[0].op == Op.VOCAB_SIZE:
        row.scores[int(steps[0].settings[0]) :] = -np.inf
    not_numbers = np.isnan(row.scores)
    row.scores[not_numbers] = -np.inf
    if mask is not None:
        bits = np.unpackbits(np.array(mask, "<i4").view(np.uint8), bitorder="little")
        edits.allow(row, ids=tuple(np.flatnonzero(bits)))
    return Status.NAN if not_numbers.any() else Status.OK


def _fault(row: Row) -> Status:
    """Whether the row has no distribution. Edits can cause or cure that; other steps cannot run."""
    top = row.scores.max()
    return Status.INFINITE if top == np.inf else Status.EMPTY if top == -np.inf else Status.OK


def _apply(function: Callable[..., None], row: Row, step: Step) -> None:
    if step.op == Op.BIAS:
        function(row, ids=step.ids, values=step.values)
    elif step.op in (Op.ALLOW, Op.DRY, Op.XTC):
        function(row, *step.settings, ids=step.ids)
    else:
        function(row, *step.settings)


def _sample(
    row: Row,
    steps: list[Step],
    state: float | None,
    status: Status,
    outcome: Outcome,
    index: tuple[int, ...],
) -> None:
    for step in steps:
        if step.op in EDITS:
            _apply(EDITS[step.op], row, step)
        elif step.op in SHAPERS:
            if _fault(row):
                break
            _apply(SHAPERS[step.op], row, step)
    fault = _fault(row)
    last = None
    if steps and steps[-1].op in MEMORIES:
        last = MEMORIES[steps[-1].op](state, *steps[-1].settings)
    if fault:
        forced = int(np.argmax(row.scores))  # the first +inf, or else 0
        row.scores[np.arange(len(row.scores)) != forced] = -np.inf
    elif last:
        last.apply(row)
    if outcome.scores is not None:
        outcome.scores[index], outcome.temperature[index] = row.scores, row.temperature
    if fault:
        row.scores[forced] = 0

    ranking = row.rank()
    weights = np.zeros(len(row.scores), np.uint64)
    weights[ranking.ids] = ranking.weights
    outcome.token[index] = token = draw(weights, row.key)
    outcome.status[index] = status | fault
    if last:
        if not fault:
            last.observe(token)
        outcome.state[index] = last.state
    _report(ranking.ids, weights, token, outcome, index)


def _report(
    ranked: NDArray[Any], weights: NDArray[Any], token: int, outcome: Outcome, index: Any
) -> None:
    if outcome.mass is not None:
        outcome.mass[index], outcome.weight[index] = weights.sum(), weights[token]
        outcome.cut[index] = ranked[-1]
    if outcome.top_ids is not None:
        top = ranked[: outcome.top_ids.shape[-1]]
        outcome.top_ids[index][: len(top)] = top
        outcome.top_weights[index][: len(top)] = weights[top]
    if outcome.weights is not None:
        outcome.weights[index] = weights
