"""Scores, a mask or a history that change during a call give any ids within the row, promptly."""

import functools

import numpy as np
import pytest

import tokensampler as ts
from tests.conformance import rows
from tests.conformance.harness import Subject, on_host
from tests.native import runner
from tokensampler.backends import HostBackend
from tokensampler.engine.chain import Chain
from tokensampler.plan import Op, Want

pytestmark = pytest.mark.slow

SIZE = 3001
CHAINS = [
    [],
    [ts.Temperature(0)],
    [ts.TopK(40), ts.TopP(0.9), ts.MinP(0.05)],
    [ts.TopK(1500, keep_ties=True)],
    [ts.TopP(0.9), ts.Temperature(2)],
    [ts.Temperature(3), ts.TopP(0.9)],
    [ts.Temperature(3), ts.TopP(0.95, min_tokens_to_keep=5)],
    [ts.MinP(1e-7), ts.LogitBias({3: 2, 3000: 9})],
    [ts.AllowedTokens(range(0, SIZE, 2)), ts.TopP(0.9)],
    [ts.RepetitionPenalty(1.3)],
    [ts.RepetitionPenalty(1.3, normalized=True), ts.TopK(5)],
    [ts.PresencePenalty(1), ts.FrequencyPenalty(0.5), ts.TopP(0.9)],
    [ts.FrequencyPenalty(-0.5), ts.DRY(0.8, breakers=[(1, 2)])],
    [ts.BannedSequences([[5], [1, 2], [0, 1, 3]]), ts.NoRepeatNGram(2), ts.TopK(40)],
    [ts.MinTokens(10**9, [0, 1, 3000])],
    [ts.ThinkingBudget(2, start=[1], end=[2, 3000])],
    [ts.DynamicTemperature(0.5, 2)],
    [ts.Typical(0.9, min_tokens_to_keep=3)],
    [ts.Epsilon(1e-4)],
    [ts.Eta(1e-3, min_tokens_to_keep=3)],
    [ts.TopH(0.8)],
    [ts.TopNSigma(3)],
    [ts.PLess()],
    [ts.XTC(1, 0.01, min_tokens_to_keep=2)],
    [ts.Mirostat(9)],
    [ts.AdaptiveP(0.3)],
]
WANTS = [
    Want(),
    Want(mass=True, top=7, surprise=True),
    Want(weights=True, scores=True, spread=True),
]


@functools.cache
def rivals(dtype):
    """Their numbers have no common factor, so that each meets each of the others."""
    rng = np.random.default_rng(0)
    row, other, flat = rows.make(["peaked", "peaked", "flat"], SIZE)
    masked, nan, infinite = (np.full(SIZE, fault) for fault in (-np.inf, np.nan, np.inf))
    spotted = np.where(rng.random(SIZE) < 0.02, rng.choice([np.nan, np.inf], SIZE), row)
    scores = [row, other, masked, row, row + 70, flat, nan, row, infinite, other, row - 50]
    scores += [row, spotted, other, row * 1e30, row + 0.5]
    scores += [0 * row, 0 * row + 61.3] * 3  # so far above the top that a weight's bits read as NaN
    ids = [[0, 1, 2, 3], range(SIZE), [-1], [1, -1, SIZE, 2**40], np.argsort(-row)[:50]]
    histories = np.array([rng.choice(each, 200) for each in ids], np.int64)
    shares = np.array([0.5, 1, 0, 0.9, 0.01, 0.5, 1])[:, None]
    masks = rows.bitmask(rng.random((len(shares), SIZE)) < shares)
    return rows.stored_as(dtype, np.array(scores, np.float32)), histories, masks


def test_every_kind_of_step_meets_the_writer():
    assert {step.op for chain in CHAINS for step in Chain(chain, SIZE).plans[0].steps} == set(Op)


@pytest.mark.parametrize("masked", [False, True], ids=["no_mask", "mask"])
@pytest.mark.parametrize(
    "stages", CHAINS, ids=lambda stages: "-".join(type(stage).__name__ for stage in stages)
)
def test_inputs_that_change(stages, masked):
    for dtype, want in [*(("float32", want) for want in WANTS), ("bfloat16", Want())]:
        scores, histories, masks = rivals(dtype)
        inputs = {"tokens": histories[0], "generated": 50, "mask": masks[0] if masked else None}
        others = scores, histories, masks if masked else None
        run = functools.partial(runner("sanitized"), rivals=others)
        subject = Subject("sanitized", on_host(HostBackend(run)))
        assert 0 < subject.run(stages, scores[0], want, vocab_size=SIZE, **inputs).token < SIZE
