"""Tokens are drawn from `probs`, and `probs` is the softmax of what the cuts keep."""

import math

import numpy as np
import pytest

import tokensampler as ts
from benchmarks.real_rows import SMOLLM, XLMR, real_rows
from tests.conformance import rows
from tests.peers.compare import distance, softmax
from tests.sampler.frameworks import normal

LIMIT = 4  # standard deviations; the tests are seeded, so none fails by chance
each_model = pytest.mark.parametrize("model", [SMOLLM, XLMR], ids=["smollm", "xlmr"])


def tokens(sampler, scores, count, along="stream"):
    keys = {"stream": 0, along: np.arange(count)}
    return sampler.draw(np.broadcast_to(scores, (count, len(scores))), **keys).token


def misfit(drawn, probabilities):
    """Pearson's chi-squared as a normal deviate (Wilson and Hilferty)."""
    expected = probabilities * len(drawn)
    counts = np.bincount(drawn, minlength=len(expected))
    assert not counts[expected == 0].any()
    counts, expected = counts[expected > 0], expected[expected > 0]
    assert expected.min() > 5
    freedom = len(expected) - 1
    ratio = ((counts - expected) ** 2 / expected).sum() / freedom
    return (ratio ** (1 / 3) - 1 + 2 / (9 * freedom)) / math.sqrt(2 / (9 * freedom))


@pytest.mark.model
@each_model
@pytest.mark.parametrize("temperature", [0.3, 0.7, 1, 1.5])
def test_real_rows_are_within_a_millionth_of_the_softmax(model, temperature):
    sampler = ts.Sampler(temperature=temperature)
    for row in real_rows(model):
        assert distance(sampler.probs(row), softmax(row.astype(np.float64) / temperature)) < 1e-6


def test_a_million_light_tokens_are_within_a_millionth_of_the_softmax():
    scores = normal(1_000_000) / 2
    scores[0] = np.logaddexp.reduce(scores.astype(np.float64)) + math.log(99)
    assert distance(ts.Sampler().probs(scores), softmax(scores)) < 1e-6


@pytest.mark.parametrize("along", ["seed", "stream", "position"])
@pytest.mark.parametrize(
    "settings",
    [{}, dict(temperature=0.7, top_k=50, top_p=0.9), dict(min_p=0.1), dict(top_p=0.8)],
    ids=str,
)
def test_frequencies(settings, along):
    sampler, scores = ts.Sampler(seed=1, **settings), normal(300) / 2
    drawn, probs = tokens(sampler, scores, 100_000, along), sampler.probs(scores)
    assert abs(misfit(drawn, probs)) < LIMIT
    slightly_off = probs**1.05 / (probs**1.05).sum()
    assert misfit(drawn, slightly_off) > LIMIT, "the test is too weak"


@pytest.mark.parametrize("along", ["seed", "stream", "position"])
def test_neighbouring_keys_are_independent(along):
    sampler, scores = ts.Sampler(seed=1), normal(11) / 4
    drawn, probs = tokens(sampler, scores, 200_000, along), sampler.probs(scores)
    assert abs(misfit(drawn[::2] * 11 + drawn[1::2], np.outer(probs, probs).ravel())) < LIMIT


@pytest.mark.parametrize("head", [0, 70_000, 151_935])
def test_a_long_light_tail_is_drawn_as_often_as_it_should_be(head):
    """A float32 CDF never draws a token after the head here."""
    scores = np.full(151_936, -17, np.float16)
    scores[head] = 0
    drawn = tokens(ts.Sampler(seed=head), scores, 20_000)
    tail, expected = drawn[drawn != head], 0.00625 * len(drawn)
    assert abs(len(tail) - expected) < LIMIT * math.sqrt(expected)
    assert misfit(tail * 4 // len(scores), np.full(4, 1 / 4)) < LIMIT


@pytest.mark.model
@each_model
def test_frequencies_far_into_the_tail_of_a_real_row(model):
    """Tokens are pooled by rank, and the last pool is the least likely thousandth of the mass."""
    scores = real_rows(model)[9]
    exact = softmax(scores)
    order = np.argsort(exact)
    pool = np.empty(len(exact), np.intp)
    pool[order] = np.searchsorted([0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 0.6], exact[order].cumsum())
    drawn = pool[tokens(ts.Sampler(seed=1), scores, 30_000)]
    assert abs(misfit(drawn, np.bincount(pool, exact))) < LIMIT
    assert abs((drawn == 0).sum() - 30) < LIMIT * math.sqrt(30)


def kept_by_transformers(scores, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    torch, hf = pytest.importorskip("torch"), pytest.importorskip("transformers")
    warpers = hf.LogitsProcessorList(
        [
            hf.TemperatureLogitsWarper(temperature),
            hf.TopKLogitsWarper(top_k or scores.shape[-1]),
            *[hf.TopPLogitsWarper(top_p)] * (top_p < 1),
            hf.MinPLogitsWarper(min_p),
        ]
    )
    return warpers(None, torch.tensor(scores)).isfinite().numpy()


each_cut = pytest.mark.parametrize(
    "settings",
    [
        dict(top_k=50),
        dict(top_p=0.5),
        dict(top_p=0.9),
        dict(temperature=0.8, top_p=0.95),
        dict(min_p=0.05),
        dict(temperature=1.5, min_p=0.1),
        dict(temperature=0.7, top_k=50, top_p=0.9, min_p=0.05),
    ],
    ids=str,
)


@each_cut
def test_kept_sets_equal_those_of_transformers(settings):
    scores = rows.make(["peaked", "flat", "log_probs", "half_masked"] * 25, 1000)
    kept = ts.Sampler(**settings).probs(scores) > 0
    np.testing.assert_array_equal(kept, kept_by_transformers(scores, **settings))


@pytest.mark.model
@each_model
@each_cut
def test_kept_sets_equal_those_of_transformers_on_real_rows(model, settings):
    """Deep in a real row, float32 scores tie and a token is lighter than a float32 sum can see."""
    scores = real_rows(model)[::8]
    probs = ts.Sampler(**settings).probs(scores)
    differ = (probs > 0) != kept_by_transformers(scores, **settings)
    assert differ.any(axis=-1).sum() <= 1
    assert softmax(scores)[differ].sum() < 1e-4
