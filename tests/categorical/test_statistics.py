import numpy as np
import pytest

import tokensampler as ts
from tests.categorical.paths import assert_same, runner

MILLION = 10**6


def sigmas(counts, probabilities, draws):
    spread = np.sqrt(draws * probabilities * (1 - probabilities))
    return np.max(np.abs(counts - draws * probabilities) / spread)


def heavy_head(head):
    probabilities = np.full(MILLION, 0.01 / (MILLION - 1))
    probabilities[head] = 0.99
    return np.log(probabilities).astype(np.float32), probabilities


@pytest.mark.parametrize("head", [0, MILLION - 1])
def test_the_tail_behind_a_heavy_head(head):
    logits, probabilities = heavy_head(head)
    cdf = ts.fixed_point_cdf(logits)
    weights = np.diff(cdf, prepend=np.uint64(0))
    assert np.count_nonzero(weights) == MILLION and int(cdf[-1]) >= 2**52
    assert np.abs(weights / cdf[-1] - probabilities).sum() / 2 < 1e-6

    draws = ts.categorical(logits, num_samples=MILLION, seed=0)
    tail = draws[draws != head]
    assert sigmas(len(tail), 0.01, MILLION) < 4
    assert sigmas(np.bincount(tail // (MILLION // 8), minlength=8), 1 / 8, len(tail)) < 4


@pytest.mark.parametrize("head", [0, MILLION - 1])
def test_a_million_traced_categories_give_the_same(head):
    run, (logits, _) = runner("traced"), heavy_head(head)
    assert_same(run(ts.fixed_point_cdf, logits), ts.fixed_point_cdf(logits))
    keywords = {"num_samples": 10**5, "seed": 0}
    assert_same(run(ts.categorical, logits, **keywords), ts.categorical(logits, **keywords))


def test_a_million_uniform_categories():
    draws = ts.categorical(np.zeros(MILLION, np.float32), num_samples=MILLION, seed=0)
    for buckets in draws // (MILLION // 32), draws % 32:
        assert sigmas(np.bincount(buckets, minlength=32), 1 / 32, MILLION) < 4


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_small_distribution(run, seed):
    probabilities, count = np.array([0.5, 0.001, 0.249, 0.05, 0.2]), 200_000
    draws = run(
        ts.categorical, np.log(probabilities, dtype=np.float32), num_samples=count, seed=seed
    )
    assert sigmas(np.bincount(draws, minlength=5), probabilities, count) < 4


def test_neighbouring_draws_rows_and_seeds_are_independent():
    count = 200_000
    first, second = (
        ts.categorical(np.zeros((2, 4)), num_samples=count + 1, seed=s) for s in (0, 1)
    )
    for other in first[0, 1:], first[1, :-1], second[0, :-1]:
        assert sigmas(np.bincount(4 * first[0, :-1] + other, minlength=16), 1 / 16, count) < 4


def test_a_category_of_no_mass_is_never_drawn():
    assert ts.categorical(np.array([-np.inf, 0]), num_samples=2 * MILLION, seed=0).all()
