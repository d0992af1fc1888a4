"""The gradient of score's results with respect to the scores, with the kept set held fixed.

The forward pass keeps nothing of the scores' size. Each position is run again here.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from tokensampler.backends.request import Request
from tokensampler.engine.chain import Chain
from tokensampler.engine.controlled import Share
from tokensampler.plan import Outcome, Plan, Status, Want
from tokensampler.scoring.rollouts import Rollouts
from tokensampler.stages import AdaptiveP, DynamicTemperature, PresencePenalty, RepetitionPenalty
from tokensampler.stages.base import Stage
from tokensampler.typing import Hook

Floats = NDArray[np.float32]
_DISTRIBUTION = Want(mass=True, weights=True, scores=True)


def refuse_what_has_none(rollouts: Rollouts) -> None:
    for stage in (stage for engine in rollouts.engines for stage in engine.chain.links):
        if isinstance(stage, DynamicTemperature | AdaptiveP) or not isinstance(stage, Stage):
            raise ValueError(
                f"score cannot differentiate {stage!r}: leave it out of the sampler, or pass "
                "scores that need no gradient"
            )


def by_position(
    rollouts: Rollouts, finite: NDArray[np.bool_], of_results: Sequence[Floats]
) -> Iterator[Floats]:
    """[sequences, V] for each position, given the gradients of logprob, model_logprob and entropy.

    Args:
        finite: [3, sequences, positions]: where each result is neither -inf nor padding.
    """
    incoming = np.where(finite, np.reshape(of_results, finite.shape), 0)
    if incoming[::2].any():
        refuse_what_has_none(rollouts)
    for t, shares in rollouts.positions():
        total = np.zeros((finite.shape[1], rollouts.scores.shape[-1]), np.float32)
        tokens, plain = rollouts.tokens_at(t), incoming[1, :, t]
        for share in shares:
            sampled, entropy = incoming[::2, :, t] * share.rows
            if sampled.any() or entropy.any():
                outcome = share.engine.outcome(share.request, _DISTRIBUTION)
                final = _of_log_softmax(outcome, tokens, sampled)
                if entropy.any():
                    final += _of_entropy(outcome, entropy)
                total += _through_penalties(share, final)
        if plain.any():
            total += _of_log_softmax(rollouts.plain(t, _DISTRIBUTION), tokens, plain)
        yield total


def _probabilities(outcome: Outcome) -> Floats:
    probabilities: Floats = outcome.weights.view(np.int64).astype(np.float32)
    probabilities /= outcome.mass[:, None].astype(np.float32)
    return probabilities


def _of_log_softmax(outcome: Outcome, tokens: NDArray[np.int64], incoming: Floats) -> Floats:
    """(1 at the token, less the probabilities) over the temperature. A bad row has no gradient."""
    factors = np.where(outcome.status > Status.NAN, 0, incoming / outcome.temperature)
    gradient = _probabilities(outcome)
    rows = np.flatnonzero(factors)
    gradient[rows, tokens[rows]] -= 1
    gradient *= -factors[:, None].astype(np.float32)
    return gradient


def _of_entropy(outcome: Outcome, incoming: Floats) -> Floats:
    """-p * (log p + entropy) over the temperature."""
    probabilities = _probabilities(outcome)
    terms = probabilities * np.log(np.where(probabilities > 0, probabilities, np.float32(1)))
    gradient: Floats = probabilities * terms.sum(axis=1, keepdims=True) - terms
    gradient *= (incoming / outcome.temperature)[:, None].astype(np.float32)
    return gradient


def _through_penalties(share: Share, gradient: Floats) -> Floats:
    """Every other edit adds a constant or masks, so only the repetition penalty has a slope."""
    chain = share.engine.chain

    def after(stages: Sequence[Stage | Hook], want: Want, request: Request) -> Outcome:
        engine = share.engine.with_parts(chain=Chain(stages, chain.vocab_size))
        return engine.outcome(request, want)

    for place, stage in reversed(list(enumerate(chain.links))):
        if not isinstance(stage, RepetitionPenalty):
            continue
        before = after(chain.links[:place], _DISTRIBUTION, share.request)
        marker = PresencePenalty(1, stage.window, penalize_prompt=stage.penalize_prompt)
        zeros = dataclasses.replace(share.request, host=np.zeros_like(gradient))
        seen = after([marker], Want(scores=True), zeros).scores < 0
        penalty = Plan([stage._step()]).settings[..., 0, 0].reshape(-1, 1).astype(np.float32)
        if stage.normalized:  # score' = zero + (score - zero) * penalty, with zero the logsumexp
            through_zero = (gradient * seen).sum(axis=1, keepdims=True) * (1 - penalty)
            gradient = np.where(seen, gradient * penalty, gradient)
            gradient += through_zero * _probabilities(before)
        else:
            slope = np.where(before.scores < 0, penalty, 1 / penalty)
            gradient = np.where(seen, gradient * slope, gradient)
    return gradient
