"""Scores or a CDF that change during a call give any indices within the row, and promptly."""

import numpy as np
import pytest

from tests.categorical.paths import driver_of, logits_of, words_of
from tests.conformance.rows import DTYPES, stored_as


@pytest.fixture(scope="module", params=["sanitized", "baseline"])
def driver(request):
    driver = driver_of(request.param)
    yield driver
    driver.close()


def rival_scores(size):
    """Each has a top score, a total or a set of masks that is far from that of the one before."""
    row = logits_of(size)
    masked, nan, infinite = (np.full(size, fault) for fault in (-np.inf, np.nan, np.inf))
    rows = [row, masked, row - 50, row + 50, nan, 0 * row, infinite, row, row * 1e30, row + 0.5]
    return np.array(rows, np.float32)


@pytest.mark.parametrize("dtype", DTYPES)
def test_scores_that_change(driver, dtype):
    size, rivals = 1000, stored_as(dtype, rival_scores(1000))
    cdf, found = np.empty(size, np.uint64), np.zeros(100, np.uint32)
    driver.call([rivals[0], cdf, np.array([1, 0], np.uint64), None, found, rivals], [found])
    assert 0 < found.max() < size


@pytest.mark.parametrize("count", [1, 30, 1000])
def test_scores_that_change_during_draws_without_replacement(driver, count):
    rivals, found = rival_scores(1000), np.zeros(count, np.uint32)
    driver.call([rivals[0], None, np.array([1, 0], np.uint64), None, found, rivals], [found])
    assert 0 < found.max() < 1000


@pytest.mark.parametrize(("size", "count"), [(1, 300), (3, 300), (2000, 20), (2000, 2000)])
def test_a_cdf_that_changes(driver, size, count):
    rising, zeros = np.sort(words_of(size)), np.zeros(size, np.uint64)
    rivals = np.array([rising, zeros, rising >> np.uint64(40), ~zeros, words_of(size), zeros + 1])
    found = np.zeros(count, np.uint32)
    driver.call([None, rivals[0], None, words_of(count), found, rivals], [found])
    assert found.max() < size
