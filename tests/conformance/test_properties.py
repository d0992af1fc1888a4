"""Hypothesis looks for a row and a chain on which a back end goes wrong."""

import functools

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import tokensampler as ts
from tests.conformance import chains, rows
from tests.conformance.harness import TOKEN_ONLY
from tokensampler.plan import Status, Want
from tokensampler.reference.arithmetic import TOP_WEIGHT, to_float32

pytestmark = pytest.mark.slow

SCORES = st.one_of(st.floats(-20, 20, width=32), st.integers(-3, 3).map(float), st.floats(width=32))
ROWS = st.builds(
    rows.stored_as,
    st.sampled_from(rows.DTYPES),
    arrays(np.float32, st.integers(1, 20) | st.integers(120, 600), elements=SCORES),
)
SHARES = st.floats(0, 1, exclude_min=True)
FEWEST = st.just(1) | st.integers(1, 40)
COMMON_STAGES = st.one_of(
    st.builds(ts.Temperature, st.floats(0, 3) | st.floats(0, 1e300)),
    st.builds(ts.TopK, st.integers(0, 700), keep_ties=st.booleans()),
    st.builds(ts.TopP, SHARES, min_tokens_to_keep=FEWEST, keep_ties=st.booleans()),
    st.builds(ts.MinP, SHARES, min_tokens_to_keep=FEWEST),
)
AMOUNTS = st.floats(-10, 10) | st.floats(-1e300, 1e300)
OTHER_STAGES = st.one_of(
    st.builds(ts.LogitBias, st.dictionaries(st.integers(0, 30), AMOUNTS | st.just(-np.inf))),
    st.builds(ts.RepetitionPenalty, st.floats(0.1, 3) | st.floats(1e-300, 1e300)),
    st.builds(ts.PresencePenalty, AMOUNTS),
    st.builds(ts.FrequencyPenalty, AMOUNTS),
    st.builds(ts.DRY, st.floats(0, 1e300), st.floats(1, 1e300), st.integers(1, 3)),
    st.builds(ts.Typical, SHARES, min_tokens_to_keep=FEWEST, keep_ties=st.booleans()),
    st.builds(ts.Epsilon, SHARES, min_tokens_to_keep=FEWEST),
    st.builds(ts.Eta, SHARES, min_tokens_to_keep=FEWEST),
    st.builds(ts.TopH, SHARES),
    st.builds(ts.TopNSigma, st.floats(0, 10)),
    st.builds(ts.PLess),
    st.builds(ts.XTC, SHARES | st.just(1), SHARES, keep_ties=st.booleans()),
    st.builds(ts.DynamicTemperature, st.floats(0, 1), st.floats(1, 1e300), st.floats(0, 1e300)),
    st.sampled_from([stage for stage in chains.ALONE if isinstance(stage, ts.AllowedTokens)]),
)
ENDINGS = st.lists(
    st.builds(ts.Mirostat, st.floats(0, 20), st.floats(0, 2))
    | st.builds(ts.AdaptiveP, st.floats(0, 1), st.floats(0, 0.99)),
    max_size=1,
)
SEEDS = st.integers(0, 2**64 - 1)
WANTS = [TOKEN_ONLY, Want(mass=True, top=3, weights=True, scores=True)]


def cases(stages):
    histories = st.lists(st.integers(-1, 4), max_size=12)
    return st.fixed_dictionaries(dict(stages=stages, scores=ROWS, seed=SEEDS, tokens=histories))


COMMON_CASES = cases(st.lists(COMMON_STAGES, max_size=4))
ANY_CASES = cases(
    st.builds(list.__add__, st.lists(OTHER_STAGES | COMMON_STAGES, min_size=1, max_size=4), ENDINGS)
)


def search(strategy, test):
    hypothesis.seed(1)(hypothesis.settings(max_examples=200)(hypothesis.given(strategy)(test)))()


@functools.cache
def examples(strategy):
    found = []
    search(strategy, lambda case: found.append(case))
    return found


def holds(strategy, test):
    """Examples take longer to make than to run, so back ends share them until one fails."""
    try:
        for case in examples(strategy):
            test(case)
    except AssertionError:
        search(strategy, test)  # which shrinks the failure
        raise


def test_common_stages_equal_the_reference(backend):
    holds(COMMON_CASES, lambda case: backend.check(**case, wants=WANTS, draws=0))


def test_any_stages_equal_the_reference(backend):
    holds(ANY_CASES, lambda case: backend.check(**case, wants=WANTS, draws=0))


def test_the_survivors_are_a_prefix_of_the_ranking(any_backend):
    holds(COMMON_CASES, lambda case: assert_prefix(any_backend.run(**case, want=WANTS[1]), case))


def assert_prefix(outcome, case):
    values = to_float32(case["scores"]).tolist()
    ranked = sorted((i for i, x in enumerate(values) if x > -np.inf), key=lambda i: -values[i])
    assert bool(outcome.status & Status.NAN) == np.isnan(values).any()
    assert bool(outcome.status & Status.INFINITE) == (np.inf in values)
    assert bool(outcome.status & Status.EMPTY) == (not ranked)
    assert outcome.weights[ranked[0] if ranked else 0] == TOP_WEIGHT
    assert outcome.weight == outcome.weights[outcome.token] > 0
    assert outcome.mass == outcome.weights.sum()
    if ranked:
        survivors = ranked[: ranked.index(outcome.cut) + 1]
        assert np.flatnonzero(outcome.scores > -np.inf).tolist() == sorted(survivors)
        assert outcome.token in survivors
