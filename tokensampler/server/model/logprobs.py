"""The log-probability of a token that was written, and those of the best alternatives."""

import mlx.core as mx
import numpy as np

from tokensampler.controls.spelling import Spelling
from tokensampler.mlx_lm.bridge import Drawn, on_host
from tokensampler.server.jobs import Logprob

LOWEST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def of_draw(spelling: Spelling, token: int, drawn: Drawn, count: int) -> Logprob:
    """In the distribution that was sampled. Another row of the batch may have asked for more."""
    batch, row, _ = drawn
    assert not (batch.logprob is None or batch.top_tokens is None or batch.top_logprobs is None)
    best: list[tuple[int, float]] = []
    if count:
        ids, values = on_host(batch.top_tokens, row), on_host(batch.top_logprobs, row)
        best = list(zip(ids[:count].tolist(), values[:count].tolist(), strict=True))
    return _entry(spelling, token, float(on_host(batch.logprob, row)), best)


def of_scores(
    spelling: Spelling, token: int, scores: mx.array, count: int, vocab_size: int
) -> Logprob:
    """In the softmax of scores [1, V]. As in a draw, NaN is masked and the first +inf wins.

    A draw's weights end near e^-20, so a plain Sampler could not report a less likely token.
    """
    row = on_host(scores, 0).astype(np.float32)
    row[np.isnan(row)] = -np.inf
    top = row.argmax()
    with np.errstate(over="ignore", invalid="ignore"):
        row = row - row[top] if np.isfinite(row[top]) else np.full_like(row, -np.inf)
    row[top] = 0
    row -= np.log(np.exp(row).sum(dtype=np.float64))
    known = row[:vocab_size]
    ids = np.empty(0, int)
    if count := min(count, known.size):
        ids = np.flatnonzero(known >= np.partition(known, -count)[-count])
        ids = ids[np.argsort(-known[ids], kind="stable")[:count]]
    best = zip(ids.tolist(), known[ids].tolist(), strict=True)
    return _entry(spelling, token, float(row[token]), list(best))


def _entry(
    spelling: Spelling, token: int, logprob: float, best: list[tuple[int, float]]
) -> Logprob:
    """A token that cannot be drawn is no alternative."""
    alternatives = [
        Logprob(other, spelling[other], max(value, LOWEST), [])
        for other, value in best
        if value > -np.inf
    ]
    return Logprob(token, spelling[token], max(logprob, LOWEST), alternatives)
