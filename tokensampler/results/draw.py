"""The result of Sampler.draw."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokensampler.arrays import Array
from tokensampler.backends.request import Request
from tokensampler.plan import Outcome


@dataclass(slots=True, eq=False)
class Draw:
    """Arrays of the scores' framework, device and leading shape, unless noted.

    Attributes:
        token: the ids drawn; uint32 for MLX, int64 otherwise.
        status: uint8 `Status` flags, 0 for a sound row.
        state: for a chain with memory, the NumPy float64 to pass as `state=` at the next position.
        logprob: with `logprobs=`, the token's float32 log-probability in the distribution sampled.
        top_tokens: with `logprobs=n`, the n best ids [..., n], then -1 if fewer can be drawn.
        top_logprobs: their log-probabilities, and -inf beside -1.
    """

    token: Array
    status: Array
    state: NDArray[np.float64] | None = None
    logprob: Array = None
    top_tokens: Array = None
    top_logprobs: Array = None


def make_draw(outcome: Outcome, request: Request, logprobs: int | None) -> Draw:
    framework, like, status = request.framework, request.scores, outcome.status
    if isinstance(status, np.ndarray):
        status = framework.from_numpy(status, like)
    draw = Draw(framework.tokens(outcome.token, like), status, outcome.state)
    if logprobs is not None:
        ids = np.full((*outcome.mass.shape, logprobs), -1, np.int64)
        weights = np.zeros(ids.shape, np.uint64)
        if logprobs:
            found = outcome.top_ids.shape[-1]
            weights[..., :found] = outcome.top_weights
            ids[..., :found] = np.where(outcome.top_weights > 0, outcome.top_ids, -1)
        with np.errstate(divide="ignore"):
            chosen = np.log(outcome.weight / outcome.mass)
            top = np.log(weights / outcome.mass[..., None])
        draw.logprob = framework.from_numpy(np.asarray(chosen, np.float32), like)
        draw.top_tokens = framework.from_numpy(ids, like)
        draw.top_logprobs = framework.from_numpy(top.astype(np.float32), like)
    return draw
