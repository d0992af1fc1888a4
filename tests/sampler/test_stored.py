"""A sampler that an earlier release pickled still opens. stored.pickle is never written again."""

import pickle
from pathlib import Path

import numpy as np

import tokensampler as ts

SCORES = (np.arange(600) * 37 % 101).reshape(2, 300) / 16
HISTORY = [5, 6, 7, 5, 6]


def samplers_three_calls_on():
    edits = [
        ts.LogitBias({3: 1.5}),
        ts.BannedTokens([4]),
        ts.AllowedTokens(range(0, 40)),
        ts.RepetitionPenalty(1.2, 4),
        ts.PresencePenalty(0.3),
        ts.FrequencyPenalty([0.1, None]),
        ts.DRY(0.8, breakers=[1, (2, 3)]),
        ts.DynamicTemperature(0.5, 1.5),
        ts.AdaptiveP(0.3),
    ]
    cuts = [
        ts.Temperature([1.5, 2]),
        ts.TopNSigma(3),
        ts.TopK(90, keep_ties=True),
        ts.TopP(0.99, min_tokens_to_keep=2),
        ts.MinP(0.01),
        ts.Typical(0.98),
        ts.Epsilon(1e-4),
        ts.Eta(1e-4),
        ts.TopH(0.9),
        ts.XTC(0.5, 0.02, special_tokens=[0]),
        ts.Mirostat(6),
    ]
    samplers = [
        ts.Sampler(stages=edits, seed=[1, 2**64 - 1], on_invalid="raise"),
        ts.Sampler(stages=cuts, seed=7, vocab_size=290, backend="cpu"),
    ]
    for sampler in samplers * 3:
        sampler(SCORES, tokens=HISTORY)
    return samplers


def test_stored_samplers_open_whole_and_go_on_where_they_were():
    stored = pickle.loads(Path(__file__).with_name("stored.pickle").read_bytes())
    for old, new in zip(stored, samplers_three_calls_on(), strict=True):
        assert (old.stages, old.position, repr(old)) == (new.stages, 3, repr(new))
        for _ in range(20):
            assert old(SCORES, tokens=HISTORY).tolist() == new(SCORES, tokens=HISTORY).tolist()
