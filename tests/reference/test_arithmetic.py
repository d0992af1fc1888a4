"""The reference's own arithmetic, against the library's."""

import math

import numpy as np
import pytest

from tokensampler.plan import VOCABULARY_LIMIT
from tokensampler.reference import arithmetic


def test_weights_are_powers_of_two_to_float32_precision():
    exponents = np.random.default_rng(0).uniform(-43, 0, 1_000_000).astype(np.float32)
    exact = 2.0 ** (exponents.astype(np.float64) + 40)
    assert (np.abs(arithmetic.weights(exponents) - exact) <= 0.5 + 2.5e-7 * exact).all()


def test_no_weight_exceeds_the_top_one_so_no_sum_overflows():
    just_below_zero = -np.arange(0, 0x3F800000, 997, dtype=np.int32).view(np.float32)
    assert arithmetic.weights(just_below_zero).max() == arithmetic.TOP_WEIGHT
    assert (VOCABULARY_LIMIT - 1) * arithmetic.TOP_WEIGHT < 2**64


def test_a_token_below_2_to_the_minus_41_has_no_weight():
    exponents = np.array([-40.999, -41, -41.001, -1e30, -np.inf], np.float32)
    assert arithmetic.weights(exponents).tolist() == [1, 0, 0, 0, 0]


def test_rank_keys_compare_as_their_scores_do():
    scores = np.random.default_rng(0).integers(0, 2**32, 1000, np.uint32).view(np.float32)
    special = np.array([0.0, -0.0, np.inf, -np.inf, 1e-45, -1e-45], np.float32)
    scores = np.concatenate([scores[~np.isnan(scores)], special])
    keys = arithmetic.rank_key(scores)
    np.testing.assert_array_equal(keys[:, None] < keys, scores[:, None] < scores)


def test_log2_and_exp2():
    rng = np.random.default_rng(0)
    for x in [*10 ** rng.uniform(-300, 300, 500), *rng.uniform(0.5, 2, 500), 5e-324]:
        assert arithmetic.log2(x) == pytest.approx(math.log2(x), rel=1e-15, abs=1e-15)
    for x in [*-rng.uniform(0, 1000, 500), *-rng.random(500)]:
        assert arithmetic.exp2(x) == pytest.approx(2.0**x, rel=1e-15, abs=0)
    assert (arithmetic.log2(1), arithmetic.log2(0.125), arithmetic.exp2(0)) == (0, -3, 1)
