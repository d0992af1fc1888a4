import numpy as np
import pytest

import tokensampler as ts
from tests.categorical import paths
from tests.categorical.paths import assert_same, expected_search, hard_searches, words_of
from tests.emulator import metal_device

WORD_TYPES = [np.uint32, np.uint64]


@pytest.fixture(params=[*paths.NAMES, "metal"])
def run(request):
    if request.param == "metal":
        with metal_device():
            yield paths.runner("mlx")
    else:
        yield paths.runner(request.param)


@pytest.mark.parametrize("dtype", WORD_TYPES)
def test_by_eye(run, dtype):
    cdf = np.array([0, 1, 1, 3, 4, 4], np.uint64)  # masses 0, 1, 0, 2, 1, 0
    quarter = 2 ** (np.iinfo(dtype).bits - 2)
    bits = np.array([0, quarter - 1, quarter, 3 * quarter - 1, 3 * quarter, 4 * quarter - 1], dtype)
    assert_same(run(ts.categorical_search, cdf, bits), np.array([1, 1, 3, 3, 4, 4], np.uint32))


def test_the_largest_total_does_not_overflow(run):
    top = 2**64 - 1
    cdf = np.array([1, top - 2, top - 1, top, top], np.uint64)
    bits = np.array([0, 1, 2, top - 2, top - 1, top], np.uint64)
    assert run(ts.categorical_search, cdf, bits).tolist() == [0, 0, 1, 1, 2, 3]


@pytest.mark.parametrize("dtype", WORD_TYPES)
@pytest.mark.parametrize(
    ("size", "count"),
    [(1, 1), (1, 130), (2, 9), (3, 128), (64, 64), (300, 1000), (5000, 90), (5000, 300)],
)
def test_equals_the_reference_and_avoids_zero_mass(run, size, count, dtype):
    cdf, bits = hard_searches(size, count, dtype)
    found = run(ts.categorical_search, cdf, bits)
    assert_same(found, expected_search(cdf, bits))
    masses = np.take_along_axis(np.diff(cdf, prepend=np.uint64(0)), found, axis=-1)
    assert masses[cdf[:, -1] > 0].all()
    assert not found[cdf[:, -1] == 0].any()


@pytest.mark.parametrize(
    ("cdf_rows", "bits_rows"),
    [((), (3,)), ((3,), ()), ((3, 1), (4,)), ((4,), (3, 1)), ((2, 1, 3), (2, 5, 1)), ((1, 1), ())],
)
def test_leading_axes_broadcast(run, cdf_rows, bits_rows):
    cdf = np.sort(words_of((*cdf_rows, 11), seed=1))
    bits = words_of((*bits_rows, 7), np.uint32)
    assert_same(run(ts.categorical_search, cdf, bits), expected_search(cdf, bits))


@pytest.mark.parametrize(("cdf_shape", "bits_shape"), [((2, 3), (2, 0)), ((0, 3), (0, 4))])
def test_nothing_to_find(run, cdf_shape, bits_shape):
    found = run(ts.categorical_search, np.ones(cdf_shape, np.uint64), words_of(bits_shape))
    assert_same(found, np.zeros(bits_shape, np.uint32))


def test_any_strides(run):
    cdf, bits = hard_searches(50, 60, np.uint64)

    def on_views(columns, words):
        return ts.categorical_search(columns.T[:, 1::2], words.T[:, ::3])

    found = run(on_views, cdf.T.copy(), bits.T.copy())
    assert_same(found, expected_search(cdf[:, 1::2], bits[:, ::3]))


@pytest.mark.parametrize("count", [3, 500])
def test_a_cdf_that_decreases_still_gives_indices_within_it(run, count):
    cdf = words_of((64, 200)) >> words_of((64, 200), seed=1) % np.uint64(64)
    assert run(ts.categorical_search, cdf, words_of(count)).max() < 200


def test_words_may_come_from_another_framework(run):
    cdf, bits = hard_searches(20, 30, np.uint64)
    found = run(lambda cdf: ts.categorical_search(cdf, bits), cdf)
    assert_same(found, expected_search(cdf, bits))


GOOD = np.array([[1, 2, 3], [4, 5, 6]], np.uint64)


@pytest.mark.parametrize(
    ("cdf", "bits", "error", "message"),
    [
        (GOOD.astype(np.float32), GOOD, TypeError, "cdf must have dtype uint64, but has .*float32"),
        (GOOD.astype(np.int64), GOOD, TypeError, "cdf must have dtype uint64"),
        (GOOD, GOOD.astype(np.int32), TypeError, "bits must have dtype uint32 or uint64"),
        (GOOD[0, 0, ...], GOOD, ValueError, "cdf must have at least one axis"),
        (GOOD, GOOD[0, 0, ...], ValueError, "bits must have at least one axis"),
        (GOOD[:, :0], GOOD, ValueError, "cdf must have 1 to 2.31 - 1 categories"),
        (GOOD, GOOD.T.copy(), ValueError, r"must broadcast.* \(2, 3\) and \(3, 2\)"),
    ],
)
def test_bad_input(run, cdf, bits, error, message):
    with pytest.raises(error, match=message):
        run(ts.categorical_search, cdf, bits)


def test_lists_are_refused():
    with pytest.raises(TypeError, match="bits must be a NumPy, torch or MLX array"):
        ts.categorical_search(GOOD, [1, 2])
