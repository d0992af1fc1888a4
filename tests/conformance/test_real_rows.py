"""Scores from real models."""

import numpy as np
import pytest

import tokensampler as ts
from benchmarks.real_rows import SMOLLM, XLMR, real_rows
from tests.conformance import chains, rows
from tests.conformance.harness import TOKEN_ONLY
from tokensampler.plan import Want

pytestmark = pytest.mark.model


@pytest.mark.parametrize(("number", "chain"), list(enumerate(chains.COMMON)), ids=chains.COMMON)
@pytest.mark.parametrize(
    ("model", "dtype", "count"),
    [(SMOLLM, "float32", 4), (SMOLLM, "float16", 2), (XLMR, "float32", 2), (XLMR, "bfloat16", 2)],
    ids=["smollm-float32", "smollm-float16", "xlmr-float32", "xlmr-bfloat16"],
)
def test_common_chains(backend, model, dtype, count, number, chain):
    scores = rows.stored_as(dtype, real_rows(model)[number + len(dtype) :: 11][:count])
    wants = [TOKEN_ONLY, Want(mass=True), Want(mass=True, top=20, weights=True)]
    backend.check(chains.COMMON[chain], scores, wants=wants, draws=64)


@pytest.mark.parametrize("seed", range(10))
def test_random_chains(backend, seed):
    scores = real_rows(SMOLLM)[seed::32]
    stages = chains.random_chain(np.random.default_rng(seed), 2000, len(scores))
    backend.check(stages, scores, tokens=rows.history_for(scores), draws=2)


def test_log_probabilities_in_bfloat16_as_mlx_lm_gives_them(backend):
    scores = real_rows(SMOLLM)[::8]
    scores = scores - np.logaddexp.reduce(scores, axis=-1, keepdims=True)
    stages = ts.Sampler(order="mlx-lm", temperature=0.7, top_p=0.95, top_k=50).stages
    backend.check(stages, rows.stored_as("bfloat16", scores), draws=32)
