"""Users rely on the draws that a seed gives, so no answer here ever changes."""

import hashlib

import numpy as np
import pytest

import tokensampler as ts
from tests.categorical import paths
from tokensampler.reference import cdf as reference
from tokensampler.reference.philox import Key

LOGITS = np.array([[0, -1, 0.5, -30, -2.25], [3, 3, 3, 3, 3]], np.float32)
CDF = [
    [
        0x4DA2CB8000000000,
        0x6A3252E000000000,
        0xEA3252E000000000,
        0xEA3252E00007FCE2,
        0xF2611CB00007FCE2,
    ],
    [
        0x2000000000000000,
        0x4000000000000000,
        0x6000000000000000,
        0x8000000000000000,
        0xA000000000000000,
    ],
]
DRAWS = {
    0: [[0, 0, 2, 2, 0, 0, 0, 0, 2, 2, 2, 2], [3, 1, 3, 0, 3, 4, 2, 0, 3, 1, 4, 0]],
    1: [[2, 1, 2, 4, 0, 2, 0, 2, 0, 0, 1, 2], [0, 3, 1, 3, 4, 2, 2, 4, 1, 3, 2, 4]],
    2**64 - 1: [[2, 0, 2, 1, 0, 0, 0, 0, 2, 2, 4, 0], [2, 3, 2, 2, 4, 1, 3, 1, 2, 2, 1, 3]],
}
LONG_CDF_DIGEST = "a9cf54b5bd900f99d1c874167abaf37c"
LONG_DRAWS_DIGEST = "dd60699173dcf7008dcdcf455c8092a5"
ORDERS = {
    0: [[2, 0, 1, 4, 3], [2, 4, 0, 1, 3]],
    1: [[2, 0, 1, 4, 3], [4, 3, 1, 2, 0]],
    2**64 - 1: [[2, 0, 1, 4, 3], [4, 1, 3, 2, 0]],
}
LONG_ORDERS_DIGEST = "cb4bb424ab75967efe087cb9d5dd88bb"


@pytest.fixture(params=["reference", *paths.NAMES])
def functions(request):
    """`cdf(logits)` and `draws(logits, seed, count)`."""
    if request.param == "reference":
        return paths.expected_cdf, paths.expected_draws
    run = paths.runner(request.param)
    return (
        lambda logits: run(ts.fixed_point_cdf, logits),
        lambda logits, seed, count: run(ts.categorical, logits, seed=seed, num_samples=count),
    )


def long_rows():
    """From SHAKE-128 and exact arithmetic, which no library can change."""
    integers = np.frombuffer(hashlib.shake_128(b"categorical").digest(2 * 60_003), "<u2")
    return (integers.reshape(3, -1) / [[2**16], [2**13], [2**10]]).astype(np.float32)


def digest(array):
    return hashlib.sha256(array.tobytes()).hexdigest()[:32]


def test_short_rows(functions):
    cdf, draws = functions
    assert cdf(LOGITS).tolist() == CDF
    assert {seed: draws(LOGITS, seed, 12).tolist() for seed in DRAWS} == DRAWS


def test_long_rows(functions):
    cdf, draws = functions
    assert digest(cdf(long_rows())) == LONG_CDF_DIGEST
    assert digest(draws(long_rows(), 2025, 10_001)) == LONG_DRAWS_DIGEST


@pytest.mark.parametrize("name", ["reference", *paths.NATIVE_NAMES])
def test_without_replacement(name):
    def draws(logits, seed, count):
        if name == "reference":
            return paths.expected_distinct(logits, seed, count)
        run = paths.runner(name)
        return run(ts.categorical, logits, seed=seed, num_samples=count, replace=False)

    assert {seed: draws(LOGITS, seed, 5).tolist() for seed in ORDERS} == ORDERS
    assert digest(draws(long_rows(), 2025, 10_001)) == LONG_ORDERS_DIGEST


def test_words_are_the_samplers_at_an_index_that_it_never_reaches():
    seed, first_index = 2**40 + 3, 2 * 0xFFFFFFFF
    expected = [Key(seed, 5, position=j // 2).word(first_index + j % 2) for j in range(7)]
    assert reference.words(seed, 5, 7).tolist() == expected
