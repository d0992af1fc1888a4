"""A plan applied to a batch, one row at a time."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from tokensampler.operations import Kind, Op
from tokensampler.plan import Batch, Outcome, Plan, Status, Step, Want
from tokensampler.reference import arithmetic, controls, cuts, edits, memory, temperature
from tokensampler.reference.draw import draw
from tokensampler.reference.philox import Key
from tokensampler.reference.row import Ranking, Row

_NAMED = {
    name.lower(): twin
    for module in (edits, controls, temperature, cuts, memory)
    for name, twin in vars(module).items()
    if getattr(twin, "__module__", None) == module.__name__
}


def twin_of(op: Op) -> Callable[..., Any]:
    """The function with the operation's name, or the class of its memory."""
    name = op.name.replace("_", "") + "Memory" if op.kind == Kind.MEMORY else op.name
    twin: Callable[..., Any] = _NAMED[name.lower()]
    return twin


def run(plan: Plan, batch: Batch, want: Want) -> Outcome:
    outcome = Outcome.blank(plan, batch.scores.shape, want)
    for number, index in enumerate(np.ndindex(batch.scores.shape[:-1])):
        own = batch.row(number)
        history, mask, state, generated, given = (
            None if table is None else table[0].tolist()
            for table in (own.history, own.mask, own.state, own.generated, own.given)
        )
        key, steps = Key(*own.keys[0].tolist()), plan.steps_with(own.settings[0].tolist())
        row = Row(
            arithmetic.to_float32(own.scores),
            key,
            [token for token in history or () if token >= 0],
            key.position if generated is None else generated,
            np.ones(len(own.scores), bool),
        )
        status = _read(row, steps, mask)
        _sample(row, steps, state, given, status, outcome, index)
    return outcome


def _read(row: Row, steps: list[Step], mask: list[int] | None) -> Status:
    """Mask padding ids, then NaN, then what the bitmask forbids or does not reach."""
    if steps and steps[0].op == Op.VOCAB_SIZE:
        row.allowed[int(steps.pop(0).settings[0]) :] = False
    not_numbers = np.isnan(row.scores) & row.allowed
    if mask is not None:
        bits = np.unpackbits(np.array(mask, "<i4").view(np.uint8), bitorder="little")
        row.allowed &= np.isin(np.arange(len(row.scores)), np.flatnonzero(bits))
    row.scores[not_numbers | ~row.allowed] = -np.inf
    return Status.NAN if not_numbers.any() else Status.OK


def _fault(row: Row) -> Status:
    """Whether the row has no distribution. Edits can cause or cure that; other steps cannot run."""
    top = row.scores.max()
    return Status.INFINITE if top == np.inf else Status.EMPTY if top == -np.inf else Status.OK


def _apply(row: Row, step: Step) -> None:
    function = twin_of(step.op)
    lists = inspect.getfullargspec(function).kwonlyargs  # "ids" and "values"
    function(row, *step.settings, **{name: getattr(step, name) for name in lists})


def _sample(
    row: Row,
    steps: list[Step],
    state: float | None,
    given: int | None,
    status: Status,
    outcome: Outcome,
    index: tuple[int, ...],
) -> None:
    last = None
    if steps and steps[-1].op.kind == Kind.MEMORY:
        last = twin_of(steps[-1].op)(state, *steps.pop().settings)
    for step in steps:
        if step.op.kind != Kind.EDIT and _fault(row):
            break
        _apply(row, step)
    fault = _fault(row)
    if fault:
        forced = int(np.argmax(row.scores))  # the first +inf, or else 0
        row.scores[np.arange(len(row.scores)) != forced] = -np.inf
    elif last:
        last.apply(row)
    if outcome.scores is not None:
        outcome.scores[index], outcome.temperature[index] = row.scores, row.temperature
    if outcome.kept is not None:
        outcome.kept[index] = np.count_nonzero(row.scores > -np.inf)
    if fault:
        row.scores[forced] = 0

    ranking = row.rank()
    weights = np.zeros(len(row.scores), np.uint64)
    weights[ranking.ids] = ranking.weights
    outcome.token[index] = token = draw(weights, row.key)
    outcome.status[index] = status | fault
    token = token if given is None else given
    if last:
        if not fault:
            last.observe(token)
        outcome.state[index] = last.state
    _report(ranking, token, outcome, index)
    if outcome.weights is not None:
        outcome.weights[index] = weights


def _report(ranking: Ranking, token: int, outcome: Outcome, index: tuple[int, ...]) -> None:
    own = ranking.ids == token
    if outcome.mass is not None:
        outcome.mass[index], outcome.weight[index] = ranking.mass, ranking.weights[own].sum()
        outcome.cut[index] = ranking.ids[-1]
    if outcome.top_ids is not None:
        count = min(outcome.top_ids.shape[-1], len(ranking.ids))
        outcome.top_ids[index][:count] = ranking.ids[:count]
        outcome.top_weights[index][:count] = ranking.weights[:count]
    if outcome.surprise is not None:
        exponent = float(ranking.exponents[own].max(initial=-np.inf))
        outcome.surprise[index] = ranking.log2_mass - exponent
    if outcome.entropy is not None:
        outcome.entropy[index] = ranking.entropy
