"""One draw for each of several requests, which may differ in everything."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokensampler import _core
from tokensampler.arrays import Array, Framework, to_numpy
from tokensampler.backends import GPUS
from tokensampler.backends.request import Request
from tokensampler.engine.choice import choice, shared_replay, stays_on_cpu
from tokensampler.engine.engine import Engine
from tokensampler.engine.invalid import attend_rows
from tokensampler.engine.text import Text
from tokensampler.plan import Outcome, Want


class Row(NamedTuple):
    engine: Engine
    seed: int
    stream: int
    position: int
    text: Text | None  # None if the chain does not read it
    mask: Array
    state: float | None


def run_rows(rows: Sequence[Row], scores: Array, framework: Framework) -> Outcome:
    """Tokens and statuses [rows], which are lazy if a GPU drew them, and states on the host."""
    backends = {row.engine.backend for row in rows}
    if all(stays_on_cpu(name, framework) for name in backends):
        outcome = _on_cpu(rows, scores, framework)
    elif len(backends) == 1 and all(row.engine.plan for row in rows):
        if replayed := _replayed(rows, scores, framework):
            return replayed
        outcome = _together(rows, scores, framework)
    else:
        outcome = _one_by_one(rows, scores, framework)
    attend_rows([row.engine.watch for row in rows], outcome)
    return outcome


def _alone(row: Row, scores: Array, framework: Framework) -> Outcome:
    engine, seed, stream, position, text, mask, state = row
    request = Request(scores, framework, seed, stream, position, text, mask, state, position)
    return engine.outcome(request, Want())


def _on_cpu(rows: Sequence[Row], scores: Array, framework: Framework) -> Outcome:
    """One native call. Rows with hooks or for the reference are left out of it, and then added."""
    engines, seeds, streams, positions, texts, masks, states = zip(*rows, strict=True)
    plans, host = [engine.native for engine in engines], framework.read(scores)
    histories = [text and text.history() for text in texts]
    outcome = _core.run(
        plans, host, True, seeds, streams, positions, None, histories, masks, states, None, None
    )
    if outcome is None:  # a mask needs a closer look
        return _one_by_one(rows, scores, framework)
    for i in [i for i, plan in enumerate(plans) if plan is None]:
        own = _alone(rows[i], scores[i : i + 1], framework)
        outcome.token[i], outcome.status[i] = own.token[0], own.status[0]
        outcome.state = np.empty(len(rows)) if outcome.state is None else outcome.state
        outcome.state[i] = _state_of(own)
    return outcome


def _replayed(rows: Sequence[Row], scores: Array, framework: Framework) -> Outcome | None:
    engines, seeds, streams, positions, texts, masks, _ = zip(*rows, strict=True)
    if any(texts) or any([mask is not None for mask in masks]):
        return None
    replay = shared_replay(engines[0].backend, tuple([x.plan for x in engines]), framework.name)
    outcome = replay.draw_rows(scores, seeds, streams, positions) if replay else None
    if outcome:
        attend_rows([engine.watch for engine in engines], outcome, maybe_traced=False)
    return outcome


def _together(rows: Sequence[Row], scores: Array, framework: Framework) -> Outcome:
    engines, seeds, streams, positions, texts, masks, _ = map(list, zip(*rows, strict=True))
    plans = [engine.plan for engine in engines]
    request = Request(scores, framework, seeds, streams, positions, generated=positions)
    request.mask = masks if any(mask is not None for mask in masks) else None
    name = choice(engines[0].backend, plans, request, Want()).name
    if name not in GPUS:
        on_host = [
            row._replace(mask=None if row.mask is None else to_numpy(row.mask)) for row in rows
        ]
        return _on_cpu(on_host, scores, framework)
    if any(texts):
        request.tokens = [text and text.on_device(framework, scores) for text in texts]
    return GPUS[name].run_rows(plans, request, Want())


def _one_by_one(rows: Sequence[Row], scores: Array, framework: Framework) -> Outcome:
    outcomes = [_alone(row, scores[i : i + 1], framework) for i, row in enumerate(rows)]
    states: NDArray[np.float64] = np.array([_state_of(outcome) for outcome in outcomes])
    tokens, statuses = [x.token for x in outcomes], [x.status for x in outcomes]
    if any(isinstance(token, np.ndarray) for token in tokens):  # the GPU has been waited for
        token, status = (np.concatenate([to_numpy(x) for x in xs]) for xs in (tokens, statuses))
        return Outcome(token.astype(np.int64), status, states)
    return Outcome(framework.join(tokens), framework.join(statuses), states)


def _state_of(outcome: Outcome) -> float:
    return np.nan if outcome.state is None else float(outcome.state.item())
