"""What a chain makes of tokens that are already written: `Sampler.score` and `kept_mask`."""

from functools import partial
from typing import Any

import numpy as np

from tokensampler.arrays import Array
from tokensampler.plan import Want
from tokensampler.results.scored import Scored
from tokensampler.scoring import autograd, gradient
from tokensampler.scoring.rollouts import Rollouts

__all__ = ["Rollouts", "kept_mask", "score"]


def score(rollouts: Rollouts) -> Scored[Any]:
    framework, scores = rollouts.framework, rollouts.given_scores
    if autograd.is_recording(scores):
        gradient.refuse_what_has_none(rollouts)
    numbers = np.empty((3, *rollouts.real.shape), np.float32)
    counts = np.empty((2, *rollouts.real.shape), np.int64)
    is_fixed = rollouts.kept is not None
    for t, outcome in rollouts.walk(Want(mass=True, spread=True, surprise=is_fixed)):
        surprise = rollouts.plain(t, Want(surprise=True)).surprise
        # A kept token's weight may now round to 0, so take its log-probability from its score.
        if is_fixed:
            numbers[0, :, t] = outcome.surprise * -np.log(2)
        else:
            with np.errstate(divide="ignore"):
                numbers[0, :, t] = np.log(outcome.weight / outcome.mass)
        numbers[1:, :, t] = surprise * -np.log(2), outcome.entropy * np.log(2)
        counts[:, :, t] = outcome.kept, outcome.token
    numbers[:, ~rollouts.real], counts[:, ~rollouts.real] = 0, [[0], [-1]]

    def as_given(values: Array) -> Array:
        return framework.from_numpy(values.reshape(rollouts.shape), scores)

    backward = partial(gradient.by_position, rollouts, np.isfinite(numbers) & rollouts.real)
    logprob, model_logprob, entropy = autograd.attached(scores, [*map(as_given, numbers)], backward)
    drawn = as_given(counts[1]) if rollouts.is_seeded else None
    return Scored(logprob, model_logprob, entropy, as_given(counts[0]), drawn)


def kept_mask(rollouts: Rollouts) -> Array:
    kept = np.empty(rollouts.scores.shape, bool)
    for t, outcome in rollouts.walk(Want(scores=True)):
        np.greater(outcome.scores, -np.inf, out=kept[:, t])
    kept[~rollouts.real] = True  # so that a softmax over what is kept has no NaN
    scores = rollouts.given_scores
    return rollouts.framework.from_numpy(kept.reshape(tuple(scores.shape)), scores)
