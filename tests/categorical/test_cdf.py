import numpy as np
import pytest

import tokensampler as ts
from tests.categorical.paths import assert_same, expected_cdf, hard_rows, logits_of
from tokensampler.reference import arithmetic
from tokensampler.reference import cdf as reference

INF, NAN = np.inf, np.nan


def weights_of(cdf):
    return np.diff(cdf, prepend=np.uint64(0))


@pytest.mark.parametrize("size", [1, 2, 3, 7, 127, 128, 129, 1024, 5000])
def test_equals_the_reference(run, size):
    rows = hard_rows(size)
    assert_same(run(ts.fixed_point_cdf, rows), expected_cdf(rows))


@pytest.mark.parametrize("size", [1, 2, 4, 5, 1023, 1024, 1025])
def test_the_grid_is_the_finest_that_fits(size):
    for row in hard_rows(size):
        weights = weights_of(ts.fixed_point_cdf(row)).tolist()
        bits, exponents = max(weights).bit_length() - 1, reference.exponents(row)
        assert weights == arithmetic.weights(exponents, bits).tolist()
        assert 2**62 < sum(weights) < 2**64
        assert bits == 63 or sum(arithmetic.weights(exponents, bits + 1).tolist()) >= 2**64


def test_probabilities_are_the_samplers():
    logits = logits_of(1000)
    cdf = ts.fixed_point_cdf(logits)
    np.testing.assert_allclose(weights_of(cdf) / cdf[-1], ts.Sampler().probs(logits), 1e-9, 2**-40)


@pytest.mark.parametrize(
    ("row", "shares"),
    [
        ([1, INF, 30, INF], [0, 1, 0, 0]),
        ([NAN, -INF, 0, INF], [0, 0, 0, 1]),
        ([1, NAN, 1, -INF], [0.5, 0, 0.5, 0]),
        ([NAN, -INF, NAN, -INF], [1, 0, 0, 0]),
        ([-INF, -INF, -INF, -INF], [1, 0, 0, 0]),
        ([-INF, -INF, -3e38, NAN], [0, 0, 1, 0]),
    ],
)
def test_scores_that_are_not_finite(run, row, shares):
    logits = np.array([row, [0, 0, 0, 0]], np.float32)
    cdf = run(ts.fixed_point_cdf, logits)
    assert (weights_of(cdf) / cdf[:, -1:]).tolist() == [shares, [0.25] * 4]
    draws = run(ts.categorical, logits, num_samples=200, seed=0)
    assert set(draws[0]) == set(np.flatnonzero(shares))


def test_masked_categories_at_the_end_change_nothing(run):
    logits = logits_of((3, 100))
    padded = np.pad(logits, ((0, 0), (0, 1000)), constant_values=-INF)
    assert_same(run(ts.fixed_point_cdf, padded)[:, :100], expected_cdf(logits))
    draws = [run(ts.categorical, x, num_samples=500, seed=1) for x in (logits, padded)]
    assert_same(*draws)


@pytest.mark.parametrize("axis", [0, 1, 2, -3])
def test_categories_come_last(run, axis):
    logits = logits_of((3, 130, 5))
    assert_same(
        run(ts.fixed_point_cdf, logits, axis=axis), expected_cdf(np.moveaxis(logits, axis, -1))
    )


def test_no_rows(run):
    assert run(ts.fixed_point_cdf, np.zeros((0, 4), np.float32)).shape == (0, 4)


def test_more_categories_than_a_sampler_takes():
    size = 2**24 + 1
    cdf = ts.fixed_point_cdf(np.broadcast_to(np.float32(0), size))
    assert int(cdf[0]) == 2**39 and int(cdf[-1]) == size * 2**39
    assert ts.categorical_search(cdf, np.array([2**64 - 1], np.uint64)).tolist() == [size - 1]
