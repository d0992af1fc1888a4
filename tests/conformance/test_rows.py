"""The common chains on rows that are hard by their values, their size or their faults."""

import numpy as np
import pytest

import tokensampler as ts
from tests.conformance import chains, rows
from tokensampler.plan import Want

each_chain = pytest.mark.parametrize("chain", chains.COMMON.values(), ids=chains.COMMON)
each_dtype = pytest.mark.parametrize("dtype", rows.DTYPES)

# Quiet and signalling, of both signs, and with every bit set.
NAN_BITS = {
    "float32": np.array([0x7FC00000, 0xFFC00000, 0x7F800001, 0xFF800001, 0xFFFFFFFF], np.uint32),
    "float16": np.array([0x7E00, 0xFE00, 0x7C01, 0xFC01, 0xFFFF], np.uint16),
    "bfloat16": np.array([0x7FC0, 0xFFC0, 0x7F81, 0xFF81, 0xFFFF], np.uint16),
}


@each_chain
@each_dtype
def test_every_kind_of_row(backend, chain, dtype):
    backend.check(chain, rows.make(rows.KINDS, 2500, dtype), draws=4)


@each_chain
def test_large_rows(backend, chain):
    kinds = ["peaked", "flat", "equal", "ties", "ascending", "mostly_masked", "one_a_block"]
    backend.check(chain, rows.make(kinds, 40_001), draws=24)


@pytest.mark.parametrize("period", [2, 3, 4, 5, 7, 8])
def test_periodic_rows_that_mislead_a_sample(backend, period):
    scores = rows.make(["flat"] * 2 * period, 2048 * period)
    for phase in range(period):
        scores[2 * phase, phase::period] += 2
        scores[2 * phase + 1, phase::period] -= 2
    backend.check([ts.TopP(0.9)], scores, wants=[Want(mass=True)], draws=0)
    backend.check([ts.TopK(1500)], scores, wants=[Want(mass=True)], draws=0)


@pytest.mark.parametrize("edge", [2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192])
@pytest.mark.parametrize("offset", [-1, 0, 1])
def test_sizes_around_block_edges(backend, edge, offset):
    size = edge + offset
    dtypes = np.roll(rows.DTYPES * 2, size)
    names = ["greedy", "temperature", "top_p", "min_p", "model_card"]
    for name, dtype in zip(names, dtypes, strict=False):
        scores = rows.make(["winner_last", "log_probs", "equal"], size, dtype)
        backend.check(chains.COMMON[name], scores, draws=4)


@pytest.mark.parametrize("size", [65_535, 65_536, 65_537, 131_073])
@pytest.mark.parametrize("chain", ["greedy", "temperature", "top_p", "model_card"])
def test_sizes_around_16_bits(backend, size, chain):
    backend.check(chains.COMMON[chain], rows.make(["winner_last", "ascending"], size))


def test_every_stage_on_a_single_score(backend):
    scores = np.array([[0], [-5], [np.nan], [np.inf], [-np.inf]], np.float32)
    for stage in {type(stage): stage for stage in chains.ALONE}.values():
        backend.check([stage], scores, tokens=[0, 0, 0], draws=0)


@pytest.mark.parametrize("temperature", [1e-300, 1e-38, 1e-19, 1e-4, 1e4, 1e19, 1e38, 1e300])
def test_cuts_at_extreme_temperatures(backend, temperature):
    scores = rows.make(rows.KINDS, 400)
    for cut in ts.TopP(0.9), ts.MinP(0.1):
        backend.check([ts.Temperature(temperature), cut], scores, draws=2)


@each_dtype
@pytest.mark.parametrize("chain", ["greedy", "temperature", "top_p", "model_card"])
@pytest.mark.parametrize("fault", ["nan", "inf", "nan_then_inf", "only_nan"])
def test_a_fault_in_every_kind_of_place(backend, fault, chain, dtype):
    size = 2 * 128 + 32 + 8 + 3
    places = [0, 1, 3, 4, 7, 8, 15, 16, 31, 64, 127, 128, 255, 256, 287, 288, 295, 296, size - 1]
    scores = rows.make(["peaked"] * (len(places) + 1), size, dtype)  # the last row stays sound
    nans = NAN_BITS[dtype]
    bits = scores.view(nans.dtype)
    for row, place in enumerate(places):
        if fault == "only_nan":
            scores[row] = rows.stored_as(dtype, -np.inf)
        if "inf" in fault:
            scores[row, [place, min(place + 37, size - 1)]] = rows.stored_as(dtype, np.inf)
        if "nan" in fault:
            bits[row, place] = nans[row % len(nans)]
    backend.check(chains.COMMON[chain], scores, draws=2)


@each_dtype
def test_whole_blocks_and_rows_of_faults(backend, dtype):
    scores = np.random.default_rng(0).normal(0, 1, (8, 700)).astype(np.float32)
    scores[0], scores[1], scores[2] = np.nan, np.inf, -np.inf
    scores[3, :512], scores[4, 128:], scores[5, ::2] = np.nan, np.nan, np.nan
    scores[6, ::2], scores[6, 1::2] = -np.inf, np.inf  # their sum is NaN, but none of them is
    scores[7, :350], scores[7, 350:] = rows.FLOAT32.max, -np.inf  # and so is theirs
    for chain in chains.COMMON.values():
        backend.check(chain, rows.stored_as(dtype, scores), draws=2)


@pytest.mark.parametrize(
    "stages",
    [
        [ts.BannedTokens([2]), ts.TopK(2)],
        [ts.TopK(2), ts.BannedTokens([2])],
        [ts.AllowedTokens([1, 3]), ts.Temperature(2)],
        [ts.LogitBias({0: 3e38, 1: 1e300, 2: -1e300}), ts.TopP(0.5)],
        [ts.Temperature(4), ts.RepetitionPenalty(1e-30), ts.MinP(0.5)],
        [ts.Temperature(0.5), ts.Mirostat()],
    ],
    ids=lambda stages: "-".join(type(stage).__name__ for stage in stages),
)
def test_edits_that_cause_or_cure_a_fault(backend, stages):
    inf, nan = np.inf, np.nan
    scores = [[1, 2, inf, 0], [-inf, -inf, 1, -inf], [3e38, nan, inf, inf], [1, nan, -3e38, nan]]
    backend.check(stages, np.array(scores, np.float32), tokens=[0, 1, 2])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_pattern_is_read_rightly(backend, dtype):
    bits = np.arange(1 << 16, dtype=np.uint16).reshape(16, -1)
    scores = bits.view(np.float16) if dtype == "float16" else bits
    backend.check([], scores, draws=0)
    backend.check([ts.Temperature(1e-4), ts.TopK(3000)], scores.T.reshape(16, -1), draws=0)


def test_weights_over_the_whole_range_of_exponents(backend):
    scores = np.random.default_rng(0).uniform(-30, 0, (2, 50_000)).astype(np.float32)
    backend.check([ts.Temperature([1, 0.977])], scores)
