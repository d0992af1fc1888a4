"""Which tokens of a draft are accepted."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from tokensampler import _core
from tokensampler.arrays import Array, adopted, framework_of, part_of, to_numpy
from tokensampler.backends.request import Request
from tokensampler.backends.text import Text
from tokensampler.engine.engine import Engine, new_request
from tokensampler.plan import Outcome, Want
from tokensampler.reference.rejection import accept_or_redraw as by_rejection

_WEIGHTS = Want(mass=True, weights=True)


def positions_of(name: str, scores: Array, count: int, width: int | None = None) -> Array:
    """Scores [count, V], which may come as a batch of one."""
    scores = adopted(scores)
    framework_of(scores, name)
    shape = tuple(scores.shape)
    if shape[:-1] not in ((count,), (1, count)) or width not in (None, shape[-1]):
        raise ValueError(
            f"{name} must have shape [{count}, {width or 'V'}] for this draft, but has {shape}"
        )
    return new_request(part_of(scores, 0) if len(shape) == 3 else scores).scores


def matching(
    engine: Engine, request: Request, text: Text, draft: Sequence[int]
) -> Iterator[tuple[Array, Array]]:
    """The seed's tokens up to the first that is not the draft's, each with the state after it."""
    assert engine.native
    outcome = _core.run(
        engine.native, request.framework.read(request.scores), request.seed, request.stream,
        request.position, None, text.history(), None, request.state, None, engine.watch.see,
        drafts=draft,
    )  # fmt: skip
    assert outcome, "a generation's inputs always fit"
    for i in np.flatnonzero(outcome.token >= 0):
        yield outcome.token[i], None if outcome.state is None else outcome.state[i]


def outcome_of_row(engine: Engine, request: Request, row: int, want: Want | None = None) -> Outcome:
    """`Engine.run` for one position, whose bad scores are reported under this row's number."""
    outcome = engine.outcome(request, want)
    engine.watch.see_in(row, to_numpy(outcome.status).item())
    return outcome


def accept_or_redraw(
    engine: Engine,
    request: Request,
    row: int,
    drafted: int,
    draft_scores: Array,
    draft_state: float | None,
) -> tuple[int, Array, float | None]:
    """One position of rejection sampling: the token, the state after it, and the draft's state."""
    engine, request = engine.on_host(), dataclasses.replace(request, given=drafted)
    of_draft = dataclasses.replace(
        request, scores=draft_scores, framework=framework_of(draft_scores), state=draft_state
    )
    target = outcome_of_row(engine, request, row, _WEIGHTS)
    draft = engine.outcome(of_draft, _WEIGHTS)
    if not draft.weight.item():
        raise ValueError(
            f"this sampler cannot draw the draft's token {drafted} at position {request.position} "
            "from draft_scores, so rejection sampling would be biased: draw the draft with a "
            "fork of this generation, or leave out draft_scores"
        )
    token = by_rejection(drafted, target.weights[0], draft.weights[0], request.key())
    if target.state is None:
        return token, None, None
    if token != drafted:
        target = engine.outcome(dataclasses.replace(request, given=token))
    return token, target.state, draft.state.item()
