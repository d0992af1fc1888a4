"""The chains of a sampler with controls, for calls that bring their own ids: `draw` and `score`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokensampler.arrays import checked_framework
from tokensampler.backends.request import Request, bitmask, history, key_part, table
from tokensampler.backends.text import Text
from tokensampler.engine.chain import needs_tokens
from tokensampler.engine.engine import Engine
from tokensampler.engine.track import Track
from tokensampler.plan import VOCABULARY_LIMIT, Outcome, Want
from tokensampler.stages.base import Stage

_ALL = -1  # a word that allows each of its tokens


class Share(NamedTuple):
    """The rows that one chain draws, and a request for all rows as that chain sees them."""

    engine: Engine
    rows: NDArray[np.bool_]
    request: Request


def shares(
    engines: Sequence[Engine], tracks: Sequence[Track | None], request: Request
) -> list[Share]:
    """A request [rows, V] under each row's controls.

    Args:
        engines: that of the answer, and that of the thought if it has its own.
        tracks: each row's, or None for a row that is padding.
        request: its mask is None or [rows, words], and its `generated` is [rows].
    """
    size, masks = request.scores.shape[-1], None if request.mask is None else bitmask(request.mask)
    words, forced = np.zeros((len(tracks), -(-size // 32)), np.int32), np.full(len(tracks), -1)
    for row, track in enumerate(tracks):
        mask, token = None if masks is None else masks[row], None
        if track and track.controls:
            mask, token = track.allowed(mask, size, row)
        mask = np.full(words.shape[1], _ALL) if mask is None else mask[: words.shape[1]]
        words[row, : len(mask)], forced[row] = mask, -1 if token is None else token
    request = dataclasses.replace(
        request, mask=words, forced=forced if (forced >= 0).any() else None
    )
    if len(engines) == 1 or not tracks:
        return [Share(engines[0], np.ones(len(tracks), bool), request)]

    thinking = np.array([bool(track and track.is_thinking) for track in tracks])
    texts, hidden = zip(*[x.answer() if x else (Text(()), 0) for x in tracks], strict=True)
    generated = key_part("position", request.generated)
    generated = generated - np.minimum(generated, np.array(hidden, np.uint64))
    of_answer = dataclasses.replace(request, tokens=list(texts), generated=generated)
    return [Share(engines[0], ~thinking, of_answer), Share(engines[1], thinking, request)]


def merged(outcomes: Sequence[tuple[Share, Outcome]]) -> Outcome:
    """Each row's outcome under the chain that draws it."""
    (_, first), *others = outcomes
    return functools.reduce(lambda so_far, x: so_far.with_rows(x[0].rows, x[1]), others, first)


def of_call(engines: Sequence[Engine], request: Request) -> list[Share]:
    """The shares of one call on [V] or [rows, V]. Its controls go through all of `tokens`."""
    checked_framework(request.scores)
    chain, shape = engines[0].chain, tuple(request.scores.shape)
    if request.tokens is None:
        raise needs_tokens(chain.controls[0])
    if len(shape) > 2:
        raise ValueError(
            f"{chain.controls[0]} follows sequences, so scores must be [V] or [rows, V], but their "
            f"shape is {shape}"
        )
    if len(engines) > 1 and (memory := chain.memory or engines[1].chain.memory):
        raise ValueError(
            f"{memory} has memory, and so has each chain of {chain.controls[0]}, which one state= "
            "cannot hold: use a Generation"
        )
    rows = shape[:-1] or (1,)

    def for_each_row(name: str, values: NDArray[np.generic], inner: int) -> NDArray[np.generic]:
        entries = table(name, values, rows, inner)
        return np.broadcast_to(entries, rows + entries.shape[1:])

    count = request.position if request.generated is None else request.generated
    generated = for_each_row("position", key_part("position", count), 0)
    tracks = []
    for ids, own in zip(for_each_row("tokens", history(request.tokens), 1), generated, strict=True):
        ids = ids[(ids >= 0) & (ids < VOCABULARY_LIMIT)].tolist()
        start = max(len(ids) - int(own), 0)
        tracks.append(Track(ids[:start], chain, None))
        tracks[-1].append(ids[start:])
    mask = None if request.mask is None else for_each_row("mask", bitmask(request.mask), 1)
    request = dataclasses.replace(
        request, tokens=[track.text for track in tracks], mask=mask, generated=generated
    )
    if request.seed is None:  # one for both chains
        request.seed, request.unseeded = request.framework.fresh_seed(), True
    found = [x for x in shares(engines, tracks, request) if x.rows.any() or not tracks]
    return found if len(shape) == 2 else [_without_rows(share) for share in found]


def run(engines: Sequence[Engine], request: Request, want: Want | None = None) -> Outcome:
    """`Engine.run` under controls. They wait for the ids anyway, so the host draws too."""
    found = of_call(engines, request)
    outcome = merged([(x, x.engine.on_host().outcome(x.request, want)) for x in found])
    watch = engines[0].watch
    is_bound = not all(isinstance(control, Stage) for control in engines[0].chain.controls)
    (watch.under_a_grammar() if is_bound else watch).see(outcome.status)
    return outcome


def _without_rows(share: Share) -> Share:
    """For scores [V]."""
    names = "tokens", "mask", "generated", "forced"
    own = {name: x[0] for name in names if (x := getattr(share.request, name)) is not None}
    return share._replace(request=dataclasses.replace(share.request, **own))
