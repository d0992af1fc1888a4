"""Each case gives the scores that an edit should make of 4, 2, 0, -2."""

import numpy as np
import pytest

import tokensampler as ts

SCORES = [4, 2, 0, -2]
OUT = -np.inf

CASES = [
    (ts.LogitBias({1: 1.5, 3: -1}), None, [4, 3.5, 0, -3]),
    (ts.LogitBias({0: OUT, 99: 5}), None, [OUT, 2, 0, -2]),
    (ts.BannedTokens([0, 2, 99]), None, [OUT, 2, OUT, -2]),
    (ts.AllowedTokens([0, 2, 99]), None, [4, OUT, 0, OUT]),
    (ts.RepetitionPenalty(2), [0, 3, 0], [2, 2, 0, -4]),
    (ts.RepetitionPenalty(2, window=2), [0, 1, 3], [4, 1, 0, -4]),
    (ts.RepetitionPenalty(2, window=0), [0, 1, 3], SCORES),
    (ts.RepetitionPenalty(2), [], SCORES),
    (ts.RepetitionPenalty(2), [-1, 1, 99], [4, 1, 0, -2]),
    (ts.PresencePenalty(1), [0, 3, 0], [3, 2, 0, -3]),
    (ts.PresencePenalty(-1, window=1), [0, 3], [4, 2, 0, -1]),
    (ts.FrequencyPenalty(1), [0, 3, 0], [2, 2, 0, -3]),
    (ts.FrequencyPenalty(1, window=3), [0, 0, 0, 1], [2, 1, 0, -2]),
    # "0 1" was followed by 2, and "0 1 2" by 3.
    (ts.DRY(1), [0, 1, 2, 0, 1], [4, 2, -1, -2]),
    (ts.DRY(1, base=3), [0, 1, 2, 3, 0, 1, 2], [4, 2, 0, -5]),
    (ts.DRY(1, allowed_length=3), [0, 1, 2, 0, 1], SCORES),
    (ts.DRY(1, window=4), [0, 1, 2, 0, 1], SCORES),
    (ts.DRY(1, base=3, breakers=[0]), [0, 1, 2, 3, 0, 1, 2], [4, 2, 0, -3]),
    (ts.DRY(1, breakers=[[0, 1]]), [0, 1, 2, 3, 0, 1, 2], SCORES),
    (ts.DRY(1, breakers=[2]), [0, 1, 2, 0, 1], SCORES),
    (ts.DRY(1, base=2), [0, 0, 0, 0, 0], [0, 2, 0, -2]),
    (ts.DRY(1), [0] * 200, [OUT, 2, 0, -2]),
]


@pytest.mark.parametrize(("stage", "tokens", "expected"), CASES, ids=[repr(c[0]) for c in CASES])
def test_stage(check, stage, tokens, expected):
    check([stage], SCORES, np.exp(expected), tokens)


def test_an_edit_after_a_temperature_changes_tempered_scores(check):
    check([ts.Temperature(2), ts.LogitBias({3: 1})], SCORES, np.exp([2, 1, 0, 0]))
    check([ts.LogitBias({3: 1}), ts.Temperature(2)], SCORES, np.exp([2, 1, 0, -0.5]))


def test_no_edit_brings_back_a_cut_token(check):
    check([ts.TopK(2), ts.LogitBias({3: 1e9})], SCORES, np.exp([4, 2, OUT, OUT]))


@pytest.mark.parametrize("shape", [(2, 4), (2, 3, 4)])
def test_each_sequence_has_its_own_history(array, shape):
    scores = array(np.broadcast_to(np.float32(SCORES), shape).copy())
    sampler = ts.Sampler(presence_penalty=10, temperature=0)
    for tokens in [[0], [0, 1]], array(np.array([[-1, 0], [0, 1]])):
        drawn = np.asarray(sampler(scores, tokens=tokens))
        assert (drawn[0] == 1).all() and (drawn[1] == 2).all()


@pytest.mark.parametrize("method", ["__call__", "draw", "probs", "explain"])
@pytest.mark.parametrize(
    "stage",
    [ts.RepetitionPenalty(2), ts.PresencePenalty(1), ts.FrequencyPenalty(1), ts.DRY(1)],
    ids=repr,
)
def test_missing_history_says_how_to_give_it(stage, method):
    with pytest.raises(ValueError, match=f"{type(stage).__name__}.* pass tokens="):
        getattr(ts.Sampler(stages=[stage]), method)(np.zeros(4))


def test_a_penalty_that_is_off_needs_no_history():
    sampler = ts.Sampler(repetition_penalty=1, presence_penalty=0, frequency_penalty=0, top_k=1)
    assert sampler(np.array(SCORES)) == 0
