"""What a chain makes of tokens that are already written: `Sampler.score` and `kept_mask`."""

from functools import partial

import numpy as np

from tokensampler.arrays import Array
from tokensampler.plan import Want
from tokensampler.results.scored import Scored
from tokensampler.scoring import autograd, gradient
from tokensampler.scoring.replay import Replay

__all__ = ["Replay", "kept_mask", "score"]


def score(replay: Replay) -> Scored[Array]:
    framework, scores, chain = replay.framework, replay.given_scores, replay.engine.chain
    if autograd.is_recording(scores):
        gradient.refuse_what_has_none(chain)
    numbers = np.empty((3, *replay.real.shape), np.float32)
    counts = np.empty((2, *replay.real.shape), np.int64)
    for t, outcome in replay.walk(Want(mass=True, spread=True)):
        surprise = replay.plain(t, Want(surprise=True)).surprise
        with np.errstate(divide="ignore"):
            numbers[0, :, t] = np.log(outcome.weight / outcome.mass)
        numbers[1:, :, t] = surprise * -np.log(2), outcome.entropy * np.log(2)
        counts[:, :, t] = outcome.kept, outcome.token
    numbers[:, ~replay.real], counts[:, ~replay.real] = 0, [[0], [-1]]

    def as_given(values: Array) -> Array:
        return framework.from_numpy(values.reshape(replay.shape), scores)

    backward = partial(gradient.by_position, replay, np.isfinite(numbers) & replay.real)
    logprob, model_logprob, entropy = autograd.attached(scores, [*map(as_given, numbers)], backward)
    drawn = as_given(counts[1]) if replay.is_seeded else None
    return Scored(logprob, model_logprob, entropy, as_given(counts[0]), drawn)


def kept_mask(replay: Replay) -> Array:
    kept = np.empty(replay.scores.shape, bool)
    for t, outcome in replay.walk(Want(scores=True)):
        np.greater(outcome.scores, -np.inf, out=kept[:, t])
    kept[~replay.real] = True  # so that a softmax over what is kept has no NaN
    scores = replay.given_scores
    return replay.framework.from_numpy(kept.reshape(tuple(scores.shape)), scores)
