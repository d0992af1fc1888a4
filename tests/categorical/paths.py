"""Each way to reach an implementation, as a function from NumPy arrays to a NumPy array."""

import numpy as np
import pytest

from tests.native.builds import Driver, program
from tokensampler.reference import cdf as reference

NATIVE_NAMES = ["numpy", "torch", "mlx"]
NAMES = [*NATIVE_NAMES, "traced"]


def runner(name):
    """`run(function, *arrays, **keywords)` on this path. All but "traced" are the native code."""
    if name == "numpy":
        return lambda function, *arrays, **keywords: function(*arrays, **keywords)
    if name == "torch":
        convert = pytest.importorskip("torch").tensor
    else:
        mx = pytest.importorskip("mlx.core")
        convert = mx.array

    def run(function, *arrays, **keywords):
        arrays = [convert(array) for array in arrays]
        if name == "traced":
            mapped = mx.vmap(lambda *inner: function(*inner, **keywords))
            return np.array(mapped(*(array[None] for array in arrays))[0])
        result = function(*arrays, **keywords)
        assert type(result) is type(arrays[0])
        return np.asarray(result)

    return run


def driver_of(build):
    """The kernels in one of the builds of tests/native, behind cdf_driver.cpp."""
    kernels = ["cdf_distinct.cpp", "cdf_search.cpp", "cdf_write.cpp"]
    return Driver(program(build, "cdf_driver.cpp", kernels=kernels))


def assert_same(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected), strict=True)


def expected_cdf(logits):
    return np.apply_along_axis(reference.fixed_point_cdf, -1, logits.astype(np.float32))


def expected_draws(logits, seed, count):
    rows = logits.astype(np.float32).reshape(-1, logits.shape[-1])
    draws = [reference.categorical(row, seed, number, count) for number, row in enumerate(rows)]
    return np.reshape(draws, (*logits.shape[:-1], count))


def expected_distinct(logits, seed, count):
    rows = logits.astype(np.float32).reshape(-1, logits.shape[-1])
    draws = [reference.without_replacement(row, seed, n)[:count] for n, row in enumerate(rows)]
    return np.reshape(draws, (*logits.shape[:-1], count))


def expected_search(cdf, bits):
    return np.vectorize(reference.search, signature="(n),(m)->(m)")(cdf, bits)


def logits_of(shape, spread=3, seed=0):
    return (np.random.default_rng(seed).normal(size=shape) * spread).astype(np.float32)


def words_of(shape, dtype=np.uint64, seed=0):
    return np.random.default_rng(seed).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def hard_rows(size):
    """Rows of every spread, with ties, masks, and totals on both sides of a power of two."""
    rows = [logits_of(size, spread, seed) for seed, spread in enumerate([1e-40, 1e-6, 1, 9, 1e37])]
    rows += [np.zeros(size), -np.linspace(0, 50, size), np.round(rows[2]) - 1e4]
    rows.append(np.resize([3e38, -3e38, -0.0, 0.0], size))
    for fault in np.nan, -np.inf, np.inf:
        rows += [np.where(rows[2] > 0, fault, rows[3]), np.full(size, fault)]
    # Two or four top scores, and then one is lower by a few units in the last place, or a third is
    # far below: the total is just under or just over a power of two.
    for head in [0, -1e-7], [0, -3e-7, -16], [0, -3e-7, -14], [0, 0, 0, -2e-7], [0, 0, -43]:
        rows.append(np.concatenate([head, np.full(size, -np.inf)])[:size])
    return np.array(rows, np.float32)


def bunched_rows(size, seed, row):
    """Rows that undo their own words' waits, so that many arrivals are close together."""
    level = np.log(reference.waits(reference.words(seed, row, size)))
    outlier = np.where(np.arange(size) % 50 == 1, -20, 0)
    return np.array([level, level + outlier, level + np.linspace(0, 9, size)], np.float32)


def hard_searches(size, count, dtype):
    """CDFs of every magnitude with runs of zero mass, and words of which some hit their edges."""
    generator, width = np.random.default_rng(size), np.iinfo(dtype).bits
    totals = [0, 1, 2, 3, 1000, 2**32 - 1, 2**32, 2**53 + 1, 2**63 - 1, 2**63, 2**64 - 1]
    cdf, bits = [], words_of((2 * len(totals), count), dtype)
    for total, words in zip(2 * totals, bits, strict=True):
        steps = generator.integers(0, total, size, np.uint64, endpoint=True)
        if len(cdf) >= len(totals):  # most steps crowd into the first bucket of a guide table
            steps >>= generator.integers(0, 64, size, np.uint64)
        steps = np.sort(generator.choice(steps, size))
        steps[-1 - size // 8 :] = total
        cdf.append(steps)
        edges = [0, 2**width]
        edges += [-(-(int(step) << width) // max(total, 1)) for step in generator.choice(steps, 40)]
        near = [min(max(edge - below, 0), 2**width - 1) for edge in edges for below in (0, 1)]
        words[: len(near)] = np.array(near[:count], dtype)
    return np.array(cdf), bits
