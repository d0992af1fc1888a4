"""Four tokens, so that a reader can check each answer by eye. Answers are in tenths."""

import numpy as np
import pytest

import tokensampler as ts

FALLING = np.log([0.4, 0.3, 0.2, 0.1])  # surprises 1.32, 1.74, 2.32, 3.32; entropy 1.85 bits
TIED = np.log([0.1, 0.3, 0.3, 0.3])

CASES = [
    (ts.TopK(2), FALLING, [4, 3, 0, 0]),
    (ts.TopK(50), FALLING, [4, 3, 2, 1]),
    (ts.TopK(2), TIED, [0, 3, 3, 0]),
    (ts.TopK(2, keep_ties=True), TIED, [0, 3, 3, 3]),
    (ts.TopP(0.7), FALLING, [4, 3, 0, 0]),
    (ts.TopP(0.71), FALLING, [4, 3, 2, 0]),
    (ts.TopP(0.01), FALLING, [4, 0, 0, 0]),
    (ts.TopP(0.01, min_tokens_to_keep=3), FALLING, [4, 3, 2, 0]),
    (ts.TopP(0.5), TIED, [0, 3, 3, 0]),
    (ts.TopP(0.5, keep_ties=True), TIED, [0, 3, 3, 3]),
    (ts.MinP(0.5), FALLING, [4, 3, 2, 0]),
    (ts.MinP(0.51), FALLING, [4, 3, 0, 0]),
    (ts.MinP(1, min_tokens_to_keep=2), FALLING, [4, 3, 0, 0]),
    # By distance from the entropy, the order is 1, 2, 0, 3.
    (ts.Typical(0.3), FALLING, [0, 3, 0, 0]),
    (ts.Typical(0.5), FALLING, [0, 3, 2, 0]),
    (ts.Typical(0.1, min_tokens_to_keep=3), FALLING, [4, 3, 2, 0]),
    (ts.Typical(0.5), TIED, [0, 3, 3, 0]),
    (ts.Typical(0.5, keep_ties=True), TIED, [0, 3, 3, 3]),
    (ts.Epsilon(0.2), FALLING, [4, 3, 2, 0]),
    (ts.Epsilon(0.9), FALLING, [4, 0, 0, 0]),
    (ts.Epsilon(0.9, min_tokens_to_keep=2), FALLING, [4, 3, 0, 0]),
    # exp(-entropy) is 0.278, so the bars are 0.139 and 0.25.
    (ts.Eta(0.25), FALLING, [4, 3, 2, 0]),
    (ts.Eta(0.81), FALLING, [4, 3, 0, 0]),
    (ts.Eta(0.81, min_tokens_to_keep=3), FALLING, [4, 3, 2, 0]),
    # The prefixes make up 0.29, 0.57, 0.82 and all of the entropy.
    (ts.TopH(0.1), FALLING, [4, 0, 0, 0]),
    (ts.TopH(0.6), FALLING, [4, 3, 0, 0]),
    (ts.TopH(1), FALLING, [4, 3, 2, 1]),
    # Sigma is 0.52, and the gaps to the top are 0.29, 0.69 and 1.39.
    (ts.TopNSigma(1), FALLING, [4, 3, 0, 0]),
    (ts.TopNSigma(2), FALLING, [4, 3, 2, 0]),
    (ts.TopNSigma(1), [5, 5, 5, 5], [1, 1, 1, 1]),
    # The squares add up to 0.3, which is met exactly, and to 0.28.
    (ts.PLess(), FALLING, [4, 3, 0, 0]),
    (ts.PLess(), TIED, [0, 3, 3, 3]),
    (ts.PLess(), [5, 5, 5, 5], [1, 1, 1, 1]),
    (ts.PLess(False), FALLING, [4, 3, 2, 1]),
    (ts.XTC(1, 0.2), FALLING, [0, 0, 2, 1]),
    (ts.XTC(1, 0.35), FALLING, [4, 3, 2, 1]),
    (ts.XTC(0, 0.2), FALLING, [4, 3, 2, 1]),
    (ts.XTC(1, 0.2, min_tokens_to_keep=3), FALLING, [4, 3, 2, 1]),
    (ts.XTC(1, 0.2, special_tokens=[1]), FALLING, [0, 3, 2, 1]),
    (ts.XTC(1, 0.2), TIED, [1, 0, 0, 3]),
    (ts.XTC(1, 0.2, keep_ties=True), TIED, [1, 3, 3, 3]),
    (ts.Temperature(0.5), FALLING, [16, 9, 4, 1]),
    (ts.Temperature(0), TIED, [0, 1, 0, 0]),
    # The entropy is 0.9232 of its greatest possible value, 2 bits.
    (ts.DynamicTemperature(1, 2), FALLING, np.exp(FALLING / 1.9232)),
    (ts.DynamicTemperature(0, 1, exponent=2), FALLING, np.exp(FALLING / 0.92322**2)),
    (ts.DynamicTemperature(0, 0), FALLING, [1, 0, 0, 0]),
]


@pytest.mark.parametrize(("stage", "scores", "expected"), CASES, ids=[repr(c[0]) for c in CASES])
def test_stage(check, stage, scores, expected):
    check([stage], scores, expected)


def test_a_cut_measures_what_earlier_stages_left(check):
    check([ts.TopK(2), ts.TopP(0.5)], FALLING, [4, 0, 0, 0])
    check([ts.TopP(0.5), ts.TopK(2)], FALLING, [4, 3, 0, 0])


def test_p_less_is_on_or_off_for_each_row():
    for flags in [True, False, None], np.array([True, False, False]):
        probs = ts.Sampler(p_less=flags).probs(np.tile(FALLING, (3, 1)))
        assert np.count_nonzero(probs, axis=-1).tolist() == [2, 4, 4]


def test_temperature_moves_only_later_cuts(check):
    check([ts.Temperature(2), ts.MinP(0.6)], FALLING, np.sqrt([4, 3, 2, 0]))
    check([ts.MinP(0.6), ts.Temperature(2)], FALLING, np.sqrt([4, 3, 0, 0]))


@pytest.mark.parametrize(
    ("order", "settings", "kept"),
    [
        ("transformers", dict(top_k=2, top_p=0.5), [0]),
        ("mlx-lm", dict(top_k=2, top_p=0.5), [0, 1]),
        ("llama.cpp", dict(top_k=2, top_p=0.5), [0]),
        ("vllm", dict(top_k=2, top_p=0.5), [0]),
        ("transformers", dict(temperature=2, min_p=0.6), [0, 1, 2]),
        ("mlx-lm", dict(temperature=2, min_p=0.6), [0, 1]),
        ("llama.cpp", dict(temperature=2, min_p=0.6), [0, 1]),
        ("vllm", dict(temperature=2, min_p=0.6), [0, 1, 2]),
        ("transformers", dict(top_p=0.5, min_p=0.6), [0, 1]),
        ("vllm", dict(top_p=0.5, min_p=0.6), [0]),
    ],
    ids=str,
)
def test_order(order, settings, kept):
    assert np.flatnonzero(ts.Sampler(order=order, **settings).probs(FALLING)).tolist() == kept


def test_each_row_has_its_own_setting():
    probs = ts.Sampler(typical_p=[0.3, None, 0.5]).probs(np.tile(FALLING, (3, 1)))
    np.testing.assert_allclose(probs, [[0, 1, 0, 0], np.exp(FALLING), [0, 0.6, 0.4, 0]], rtol=1e-6)


def test_xtc_flips_a_coin_that_is_keyed_like_the_draw():
    sampler, rows = ts.Sampler(stages=[ts.XTC(0.25, 0.2)], seed=7), np.tile(FALLING, (1000, 1))
    for key in "position", "stream", "seed":
        fired = sampler.probs(rows, **{key: np.arange(1000)})[:, 0] == 0
        assert 200 < fired.sum() < 300
        assert [sampler.probs(FALLING, **{key: i})[0] == 0 for i in range(20)] == list(fired[:20])
        tokens = sampler.draw(rows, **{key: np.arange(1000)}).token
        assert set(tokens[fired]) == {2, 3} and set(tokens[~fired]) == {0, 1, 2, 3}


def test_two_xtc_stages_flip_two_coins():
    sampler = ts.Sampler(stages=[ts.XTC(0.5, 0.3), ts.XTC(0.5, 0.3)], seed=7)
    left = np.count_nonzero(sampler.probs(np.tile(FALLING, (1000, 1))), axis=-1)
    np.testing.assert_allclose(np.bincount(left)[2:], [250, 500, 250], atol=50)
