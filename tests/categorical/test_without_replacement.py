import itertools
import tracemalloc

import numpy as np
import pytest

import tokensampler as ts
from tests.categorical import paths
from tests.categorical.paths import assert_same, bunched_rows, expected_distinct, logits_of
from tests.categorical.test_statistics import MILLION, heavy_head, sigmas
from tokensampler.reference import cdf as reference


@pytest.fixture(params=paths.NATIVE_NAMES)
def run(request):
    return paths.runner(request.param)


def distinct(logits, count=None, seed=1, **keywords):
    return ts.categorical(logits, num_samples=count, replace=False, seed=seed, **keywords)


@pytest.mark.parametrize("size", [1, 5, 129, 3000])
def test_any_number_of_samples_is_a_prefix_of_the_references_order(run, size):
    for row in *paths.hard_rows(size), *bunched_rows(size, 1, 0):
        order = reference.without_replacement(row, 1, 0)
        for count in {0, 1, 2, 8, 40, size // 4, size // 2, len(order)}:
            if count <= len(order):
                assert_same(run(distinct, row, count=count), order[:count])
        with pytest.raises(ValueError, match=f"cannot take {len(order) + 1} samples"):
            run(distinct, row, count=len(order) + 1)


def test_rows_axes_and_shapes(run):
    logits = logits_of((2, 40, 3))
    draws = expected_distinct(logits.swapaxes(1, 2), 1, 20)
    assert_same(run(distinct, logits, axis=1), draws[..., 0])
    assert_same(run(distinct, logits, axis=1, count=20), draws)
    spread = draws.reshape(2, 3, 4, 5).transpose(2, 3, 0, 1)
    assert_same(run(distinct, logits, axis=1, shape=(4, 5, 2, 3)), spread)
    assert run(distinct, np.zeros((1, 3), np.float32), shape=(0, 1)).shape == (0, 1)


def test_a_batch_that_is_spread_over_threads():
    logits = logits_of((300, 600))
    assert_same(distinct(logits, 50), expected_distinct(logits, 1, 50))


def test_a_key_is_its_seed(mx):
    logits = mx.array(logits_of(100))
    assert_same(distinct(logits, 9, seed=None, key=mx.random.key(5)), distinct(logits, 9, seed=5))


def test_masked_categories_change_no_draw():
    logits = logits_of((3, 100))
    padded = np.pad(logits, [(0, 0), (0, 200)], constant_values=-np.inf)
    assert_same(distinct(padded, 100), distinct(logits, 100))


@pytest.mark.parametrize("tops", [1, 2, 3, 1000, 1024])
def test_the_categories_are_those_that_have_weight_in_the_cdf(tops):
    tail = [*np.linspace(-35, -46, 500), -np.inf, np.nan, -1e4, -1e9]
    logits = np.array([0] * tops + tail, np.float32)
    weighty = np.flatnonzero(np.diff(ts.fixed_point_cdf(logits), prepend=np.uint64(0)))
    assert tops < len(weighty) < tops + 500
    assert sorted(distinct(logits, len(weighty))) == weighty.tolist()
    with pytest.raises(ValueError, match=f"have weight is {len(weighty)}\\."):
        distinct(logits, len(weighty) + 1)


@pytest.mark.parametrize(
    ("logits", "count", "message"),
    [
        ([0, 1, 2], 4, "4 samples from a row of 3 categories"),
        ([0, 1, 2], 2**31 - 1, "from a row of 3 categories"),
        ([[[0, 1]], [[0, -np.inf]]], 2, r"from row \[1, 0\] .* have weight is 1\."),
        ([np.nan, -np.inf], 1, r"have weight is 0\."),
        ([0, np.inf, np.inf], 2, r"have weight is 1\."),
    ],
)
def test_more_samples_than_there_are(run, logits, count, message):
    with pytest.raises(ValueError, match=message):
        run(distinct, np.array(logits, np.float32), count=count)


@pytest.mark.parametrize("replace", [None, 0, "False"])
def test_replace_is_a_bool(replace):
    with pytest.raises(TypeError, match="replace must be True or False"):
        ts.categorical(np.zeros(3), replace=replace)


@pytest.mark.parametrize("transform", ["compile", "vmap"])
def test_a_traced_call_is_refused(mx, transform):
    logits, keys = mx.zeros((2, 5)), mx.random.split(mx.random.key(0), 2)
    with pytest.raises(ValueError, match=r"replace=False .* mx\.compile or mx\.vmap"):
        getattr(mx, transform)(distinct)(logits)
    with pytest.raises(ValueError, match=r"replace=False .* mx\.compile or mx\.vmap"):
        getattr(mx, transform)(lambda k: distinct(logits, seed=None, key=k.flatten()[:2]))(keys)


def test_memory_grows_with_the_samples_alone():
    logits = np.zeros(MILLION, np.float32)
    for count in 8, 100_000:
        tracemalloc.start()
        try:
            distinct(logits, count)
            assert 4 * count < tracemalloc.get_traced_memory()[1] < 100 * count + 20_000
        finally:
            tracemalloc.stop()


def chance_of(order, logits):
    """Plackett-Luce: each draw is from the softmax of what is left."""
    weights = np.exp(logits.astype(np.float64))
    return np.prod([weights[i] / np.delete(weights, order[:n]).sum() for n, i in enumerate(order)])


@pytest.mark.parametrize(
    "logits",
    [
        [0, 1, -0.5, 0.3, 1],
        [-20, 0, -21, 0.5, -20.5],
        [-43, -42.5, 0, -43.5, -43.2],  # in the CDF, these weigh 2, 3, 2^63, 1 and 2
    ],
)
def test_every_order_has_its_exact_probability(logits):
    logits, trials = np.array(logits, np.float32), 200_000
    draws = distinct(np.broadcast_to(logits, (trials, 5)), 4)
    counts = np.bincount(draws @ [125, 25, 5, 1], minlength=625).reshape(5, 5, 5, 5)
    orders = list(itertools.permutations(range(5), 4))
    chances = np.array([chance_of(list(order), logits) for order in orders])
    seen, likely = np.array([counts[order] for order in orders]), chances > 1e-6
    assert seen[likely].sum() == trials
    assert sigmas(seen[likely], chances[likely], trials) < 4


def test_the_tail_behind_a_head_of_nearly_all_the_mass():
    """Three categories hold all but 1e-12, and the tail's odd ids are thrice its even ones."""
    trials, logits = 20_000, np.tile(np.log([1, 3], dtype=np.float32) - 34, 300)
    logits[:3] = 0
    draws = distinct(np.broadcast_to(logits, (trials, 600)), 4)
    assert draws[:, :3].max() == 2
    weights = np.exp(logits[3:], dtype=np.float64)
    for groups in np.arange(600) % 2, np.arange(600) // 100:
        chances = np.bincount(groups[3:], weights) / weights.sum()
        assert sigmas(np.bincount(groups[draws[:, 3]]), chances, trials) < 4


def test_a_million_categories_are_shuffled_evenly():
    order = distinct(heavy_head(7)[0], MILLION).astype(np.int64)
    assert order[0] == 7 and (np.bincount(order) == 1).all()
    ascents = np.count_nonzero(np.diff(order) > 0)  # times that tie would favour them
    assert abs(ascents - MILLION / 2) < 4 * np.sqrt(MILLION / 12)
    assert sigmas(np.bincount(order[:10_000] // (MILLION // 8)), 1 / 8, 10_000) < 4
