"""The native kernels on the other instruction sets, and under sanitizers."""

import numpy as np
import pytest

from tests.categorical.paths import (
    assert_same,
    bunched_rows,
    driver_of,
    hard_rows,
    hard_searches,
    words_of,
)
from tests.conformance.rows import DTYPES, stored_as
from tests.native import BUILDS
from tokensampler.reference import cdf as reference
from tokensampler.reference.arithmetic import to_float32


@pytest.fixture(scope="module", params=BUILDS)
def driver(request):
    driver = driver_of(request.param)
    yield driver
    driver.close()


def search(driver, cdf, bits):
    found = np.empty(len(bits), np.uint32)
    driver.call([None, cdf, None, bits, found], [found])
    return found


@pytest.mark.parametrize(("size", "count"), [(1, 1), (5, 300), (128, 128), (1001, 7), (1024, 999)])
def test_cdf_and_draws(driver, size, count):
    rows, seed = hard_rows(size), 2**64 - 3
    formats = [stored_as(dtype, rows) for dtype in DTYPES]
    for number, scores in enumerate(row for table in formats for row in (*table, *table[:, ::-1])):
        cdf, found = np.empty(size, np.uint64), np.empty(count, np.uint32)
        driver.call([scores, cdf, np.array([seed, number], np.uint64), None, found], [cdf, found])
        assert_same(cdf, reference.fixed_point_cdf(to_float32(scores)))
        assert_same(found, reference.search(cdf, reference.words(seed, number, count)))


@pytest.mark.parametrize("size", [1, 5, 128, 1001])
def test_without_replacement(driver, size):
    seed, number, untouched = 2**64 - 3, 7, 2**32 - 1
    rows, key = hard_rows(size), np.array([seed, number], np.uint64)
    halves = [*stored_as("float16", rows[2:7]), *stored_as("bfloat16", rows[2:7])[:, ::-1]]
    for scores in *rows, *bunched_rows(size, seed, number), *halves:
        order = reference.without_replacement(to_float32(scores), seed, number)
        for count in {0, 1, size // 16, size // 3, size}:
            found = np.full(count, untouched, np.uint32)
            driver.call([scores, None, key, None, found], [found])
            assert_same(found[found != untouched], order[:count])


@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
@pytest.mark.parametrize(("size", "count"), [(1, 1), (2, 130), (255, 255), (256, 256), (5000, 90)])
def test_search(driver, size, count, dtype):
    for cdf, bits in zip(*hard_searches(size, count, dtype), strict=True):
        assert_same(search(driver, cdf, bits), reference.search(cdf, bits))


@pytest.mark.parametrize(("size", "count"), [(2, 50), (200, 3), (200, 500)])
def test_a_cdf_that_decreases_is_searched_within_its_bounds(driver, size, count):
    for cdf in words_of((64, size)) >> words_of((64, size), seed=1) % np.uint64(64):
        assert search(driver, cdf, words_of(count)).max() < size
