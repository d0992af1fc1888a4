"""A row's token depends on its scores, settings and key, and on nothing else."""

import numpy as np
import pytest

import tokensampler as ts
from tests.conformance import chains, rows

KINDS = ["peaked", "flat", "ties", "equal", "half_masked", "ascending"]
CHAINS = {
    **{name: chains.COMMON[name] for name in ("greedy", "temperature", "top_p", "model_card")},
    "dynamic": [ts.TopNSigma(3), ts.DynamicTemperature(0.5, 2), ts.Typical(0.9)],
    "coin_and_memory": [ts.XTC(0.5, 0.01), ts.AdaptiveP(0.1)],
}
each_chain = pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)


@each_chain
def test_batch_size_and_row_order(any_backend, chain):
    scores, seeds = rows.make(KINDS, 900), np.arange(100, 106)
    together = any_backend.run(chain, scores, seed=seeds).token
    for picked in [3], [5, 0], [4, 2, 0, 5, 1, 3], [1, 1, 1]:
        tokens = any_backend.run(chain, scores[picked], seed=seeds[picked]).token
        assert tokens.tolist() == together[picked].tolist()
    assert any_backend.run(chain, scores[1], seed=101).token == together[1]


@each_chain
@pytest.mark.parametrize("size", [901, 1025, 66_000])
def test_appended_ids_that_are_masked(any_backend, chain, size):
    scores = rows.make(KINDS, 900)
    expected = any_backend.run(chain, scores).token.tolist()

    def tokens(filling, **inputs):
        padded = np.pad(scores, [(0, 0), (0, size - 900)], constant_values=filling)
        return any_backend.run(chain, padded, **inputs).token.tolist()

    assert tokens(-np.inf) == expected
    assert tokens(np.nan) == expected
    assert tokens(99, vocab_size=900) == expected
    assert tokens(99, mask=rows.bitmask(np.ones(900, bool))) == expected


@each_chain
def test_the_dtype_that_holds_the_same_values(any_backend, chain):
    scores = np.round(rows.make(KINDS, 900) * 8) / 8  # which all three hold exactly
    tokens = [any_backend.run(chain, rows.stored_as(d, scores)).token.tolist() for d in rows.DTYPES]
    assert tokens[0] == tokens[1] == tokens[2]


@each_chain
def test_positions_in_one_call_or_one_by_one(any_backend, chain):
    scores = rows.make(KINDS[:3], 900)
    single = [any_backend.run(chain, row, position=5 + i).token for i, row in enumerate(scores)]
    assert any_backend.run(chain, scores, position=[5, 6, 7]).token.tolist() == single
