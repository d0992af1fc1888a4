"""Every kind of step: alone, in the peers' orders and in any order."""

import numpy as np
import pytest

import tokensampler as ts
from tests.conformance import chains, rows
from tokensampler.engine.chain import Chain
from tokensampler.plan import Op, Want

MIXED = ["peaked", "flat", "peaked_ties", "ties", "half_masked"]
ORDERS = ["transformers", "mlx-lm", "llama.cpp", "vllm"]


def test_the_suite_runs_every_kind_of_step():
    ops = {step.op for stage in chains.ALONE for step in Chain([stage], 1).plans[0].steps}
    assert ops == set(Op)


@pytest.mark.parametrize("stage", chains.ALONE, ids=lambda stage: repr(stage)[:48])
def test_each_stage_alone(backend, stage):
    scores = rows.make(rows.KINDS, 300)
    backend.check([stage], scores, tokens=rows.history_for(scores), draws=2)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    "settings",
    [
        dict(temperature=0.7, top_k=50, top_p=0.9, min_p=0.05),
        dict(temperature=1.6, top_k=700, top_p=0.97, min_p=1e-3, min_tokens_to_keep=5),
        dict(
            temperature=0.9,
            top_p=0.95,
            repetition_penalty=1.2,
            presence_penalty=0.3,
            frequency_penalty=0.1,
            logit_bias={5: 3.0, 2000: 8.0},
            banned_tokens=[0, 1],
        ),
        dict(
            temperature=2,
            top_n_sigma=5,
            top_k=200,
            top_p=0.99,
            typical_p=0.95,
            epsilon_cutoff=1e-4,
            eta_cutoff=2e-4,
            xtc_probability=0.5,
            xtc_threshold=0.02,
        ),
    ],
    ids=["model_card", "wide", "edits", "rare_cuts"],
)
def test_the_orders_of_peers(backend, order, settings):
    scores = rows.make(MIXED, 3000)
    stages = ts.Sampler(order=order, **settings).stages
    backend.check(stages, scores, tokens=rows.history_for(scores))


@pytest.mark.parametrize(
    "stages",
    [
        [ts.TopK(5), ts.RepetitionPenalty(50), ts.TopP(0.8)],
        [ts.TopP(0.5), ts.LogitBias(dict.fromkeys(range(0, 1500, 3), 30.0))],
        [ts.TopK(3), ts.BannedTokens(range(1500))],
        [ts.MinP(0.1), ts.AllowedTokens(range(0, 1500, 2)), ts.TopK(2)],
        [ts.Temperature(0.25), ts.PresencePenalty(2), ts.Temperature(8), ts.LogitBias({7: 3})],
        [ts.Temperature(0), ts.FrequencyPenalty(9), ts.Temperature(2)],
        [ts.TopK(900), ts.LogitBias(dict.fromkeys(range(40), 1e39)), ts.LogitBias({0: 1e39})],
        [ts.Temperature(3), ts.TopP(0.9), ts.Temperature(0.2), ts.TopP(0.9), ts.Temperature(5)],
        [ts.Temperature(1e-30), ts.Temperature(1e-30), ts.MinP(0.5), ts.Temperature(1e19)],
        [ts.TopP(0.9), ts.TopP(0.9), ts.TopP(0.9)],
        [ts.TopK(100), ts.TopK(10, keep_ties=True), ts.TopK(50)],
        [ts.TopK(7), ts.TopP(0.1, min_tokens_to_keep=30, keep_ties=True)],
        [ts.TopK(7), ts.MinP(0.9, min_tokens_to_keep=30), ts.Epsilon(0.9, min_tokens_to_keep=9)],
        [ts.XTC(1, 0.002), ts.MinP(0.3), ts.TopK(4)],
        [ts.XTC(0.5, 0.01), ts.XTC(0.5, 0.01), ts.Temperature(0)],
        [ts.Typical(0.3), ts.TopP(0.6), ts.MinP(0.7)],
        [ts.Typical(0.5), ts.PresencePenalty(1), ts.Typical(0.5), ts.TopNSigma(1)],
        [ts.TopK(60), ts.DynamicTemperature(0.2, 3), ts.LogitBias({3: 1}), ts.Eta(0.01)],
        [ts.MinP(0.01), ts.Temperature(2), ts.Mirostat(2, 0.3)],
        [ts.XTC(1, 0.05), ts.Temperature(0.5), ts.MinP(0.05), ts.AdaptiveP(0.2)],
    ],
    ids=lambda stages: "-".join(type(stage).__name__ for stage in stages),
)
def test_orders_that_cannot_be_fused(backend, stages):
    scores = rows.make(MIXED, 1500)
    backend.check(stages, scores, tokens=rows.history_for(scores), draws=4)


@pytest.mark.parametrize(
    "kinds",
    [None, ["temperature", "top_k", "top_p", "min_p"]],
    ids=["any_stage", "common_stages"],
)
@pytest.mark.parametrize("seed", range(8))
def test_random_chains_with_settings_for_each_row(backend, kinds, seed):
    rng = np.random.default_rng(seed)
    for _ in range(6):
        size = int(2 ** rng.uniform(1, 12.5))
        picked = ["peaked", "flat", *rng.choice(list(rows.KINDS), 3)]
        scores = rows.make(picked, size, rng.choice(rows.DTYPES), seed)
        stages = chains.random_chain(rng, size, len(scores), kinds)
        inputs = {"tokens": rows.history_for(rows.make(picked, size, seed=seed))}
        if rng.random() < 0.25:
            inputs["mask"] = rows.bitmask(rng.random(scores.shape) < 0.6)
        if rng.random() < 0.25:
            inputs["vocab_size"] = rng.integers(1, size + 3, len(scores))
        seeds = rng.integers(0, 2**64, len(scores), np.uint64)
        backend.check(stages, scores, seed=seeds, draws=3, **inputs)


@pytest.mark.parametrize("stage", [ts.Mirostat([1, 3, 5, 8, 3]), ts.AdaptiveP(0.4, 0.7)], ids=repr)
def test_state_through_a_sequence_with_a_bad_row_in_it(backend, stage):
    state = None
    for position in range(5):
        scores = rows.make(MIXED, 700, seed=position)
        scores[position] = -np.inf
        backend.check([stage], scores, position=position, state=state, draws=2)
        state = backend.run([stage], scores, position=position, state=state).state


@pytest.mark.parametrize("stage", [ts.Mirostat(), ts.AdaptiveP(0.4)], ids=repr)
def test_state_far_from_its_start(backend, stage):
    backend.check([stage], rows.make(MIXED, 700), state=np.array([-50, 0, 1e-300, 60, 1e300]))


@pytest.mark.parametrize(
    "stage",
    [ts.RepetitionPenalty(1.5, 6), ts.FrequencyPenalty(0.5), ts.DRY(1, breakers=[9, (4, 5)])],
    ids=repr,
)
@pytest.mark.parametrize(
    "tokens",
    [
        [],
        [3],
        [2] * 200,
        [[1, 2, 3, 1, 2], [], [7, 7, 7], [4, 5, 1, 4, 5, 1, 4, 5, 1], [9, 1, 9, 1, 9]],
        [1, -1, 2, -100, 1, 2, -1, 1],
        [1, 2**40, 2, 2**32 + 1, 20, 1, 2**40, 2, 2**32 + 1],
        (np.arange(3000) ** 2 % 23).tolist(),
    ],
    ids=["empty", "one", "stuck", "ragged", "padded", "beyond_the_row", "long"],
)
def test_histories(backend, stage, tokens):
    backend.check([stage, ts.TopK(10)], rows.make(MIXED, 20), tokens=tokens, draws=2)


def test_breakers_that_share_their_starts(backend):
    breakers = [(1, 2), (1, 2, 3, 0), (1, 2, 3, 1), (1, 3, 3), (2, 0), (2, 0, 0), (2, 0, 1, 1), 4]
    phrases = np.random.default_rng(0).integers(0, 5, (64, 7))
    stage = ts.DRY(1, allowed_length=1, breakers=breakers)
    scores = np.zeros((len(phrases), 5), np.float32)
    backend.check([stage], scores, tokens=np.tile(phrases, 3), wants=[Want(scores=True)], draws=0)


@pytest.mark.parametrize("cut", [ts.MinP(0.01), ts.TopP(0.8)], ids=repr)
def test_edits_that_carry_scores_across_a_wide_cut(backend, cut):
    """A cut with many survivors may be kept as a threshold, which must not judge the new scores."""
    bias = ts.LogitBias({i: 6 if i % 2 else -6 for i in range(0, 6000, 7)})
    backend.check([cut, bias], rows.make(["flat", "ties"], 6000), draws=2)


@pytest.mark.parametrize("chain", ["plain", "greedy", "top_p", "model_card"])
@pytest.mark.parametrize("bits", [32, 992, 1000, 1100], ids=lambda bits: f"{bits}_bits")
def test_masks_shorter_and_longer_than_the_row(backend, chain, bits):
    rng = np.random.default_rng(bits)
    allowed = rng.random((5, bits)) < np.array([[0.5], [0.02], [1], [0], [0.98]])
    scores = rows.make(MIXED, 1000)
    scores[4, ::7] = np.nan
    backend.check(chains.COMMON[chain], scores, mask=rows.bitmask(allowed), draws=4)
    backend.check(chains.COMMON[chain], scores, mask=rows.bitmask(allowed[0]), draws=4)


@pytest.mark.parametrize("chain", ["plain", "greedy", "top_p", "model_card"])
def test_padding_is_never_looked_at(backend, chain):
    sizes = [1, 127, 128, 129, 999, 1000, 2**40]
    scores = rows.make(["peaked"] * len(sizes), 1000)
    for row, size in zip(scores, sizes, strict=True):
        row[size:] = np.resize([np.nan, 50, np.inf], len(row[size:]))
    stages = [ts.LogitBias({999: 5}), *chains.COMMON[chain]]
    backend.check(stages, scores, vocab_size=sizes)
    backend.check(chains.COMMON[chain], scores, vocab_size=129)


@pytest.mark.parametrize("top", [1, 20, 300, 1001])
@pytest.mark.parametrize("chain", ["plain", "greedy", "top_p", "model_card"])
def test_any_number_of_top_tokens(backend, chain, top):
    scores = rows.make([*MIXED, "equal", "mostly_masked", "fading"], 1000)
    backend.check(chains.COMMON[chain], scores, wants=[Want(mass=True, top=top)], draws=0)
