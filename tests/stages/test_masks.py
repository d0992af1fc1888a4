"""Masked ids, however they came to be masked, and grammar bitmasks."""

import json

import numpy as np
import pytest

import tokensampler as ts
from benchmarks.real_rows import SMOLLM, real_rows
from tests.conformance.rows import bitmask

STATISTICS = [
    ts.TopK(9),
    ts.TopP(0.8),
    ts.MinP(0.1),
    ts.Typical(0.6),
    ts.Epsilon(0.02),
    ts.Eta(0.1),
    ts.TopH(0.6),
    ts.TopNSigma(1.5),
    ts.PLess(),
    ts.XTC(1, 0.05),
    ts.DynamicTemperature(0.5, 2),
    ts.Mirostat(2),
    ts.AdaptiveP(0.1),
]


@pytest.mark.parametrize("stage", STATISTICS, ids=repr)
@pytest.mark.parametrize("how", ["-inf", "nan", "mask", "banned", "allowed", "vocab_size", "cut"])
def test_masked_ids_enter_no_statistic(stage, how):
    live = np.random.default_rng(0).normal(0, 1.5, 40).astype(np.float32)
    junk = {"-inf": -np.inf, "nan": np.nan, "cut": -9}.get(how, 9)
    scores = np.concatenate([live, np.full(280, junk, np.float32)])
    earlier = {
        "banned": [ts.BannedTokens(range(40, 320))],
        "allowed": [ts.AllowedTokens(range(40))],
        "cut": [ts.TopK(40)],
    }.get(how, [])
    size = 40 if how == "vocab_size" else None
    sampler = ts.Sampler(stages=[*earlier, stage], seed=1, vocab_size=size, on_invalid="ignore")
    probs = sampler.probs(scores, mask=bitmask(np.arange(320) < 40) if how == "mask" else None)
    alone = ts.Sampler(stages=[stage], seed=1).probs(live)
    np.testing.assert_array_equal(probs, np.pad(alone, (0, 280)))


@pytest.mark.parametrize("shape", [(2, 70), (2, 3, 70)])
def test_each_sequence_has_its_own_mask(array, shape):
    mask = array(np.array([[-(1 << 31), 0, 0], [0, 1, 1 << 5]], np.int32))
    probs = ts.Sampler().probs(array(np.zeros(shape, np.float32)), mask=mask)
    assert (probs[0][..., 31] == 1).all()
    assert (probs[1][..., [32, 69]] == 0.5).all()


def test_ids_that_a_narrow_mask_does_not_reach_are_forbidden():
    assert ts.Sampler(top_k=1)(np.arange(70.0), mask=np.array([-1], np.int32)) == 31


def test_bits_beyond_the_row_allow_nothing():
    draw = ts.Sampler(on_invalid="ignore").draw(np.zeros(4), mask=np.array([~15, -1], np.int32))
    assert draw.status == ts.Status.EMPTY


def test_a_mask_comes_before_every_stage_and_outlasts_hooks():
    mask = np.array([0b1100], np.int32)
    for stages in [ts.TopK(1)], [ts.LogitBias({0: 1e9}), ts.TopK(1)]:
        assert ts.Sampler(stages=stages)(np.array([4.0, 3, 2, 1]), mask=mask) == 2
    flatten = ts.Sampler(stages=[lambda _, scores: np.zeros_like(scores)])
    assert flatten.probs(np.array([4.0, 3, 2, 1]), mask=mask).tolist() == [0, 0, 0.5, 0.5]


def test_a_mask_of_booleans_is_refused():
    with pytest.raises(TypeError, match="mask must be an int32 bitmask"):
        ts.Sampler()(np.zeros(4), mask=np.ones(4, bool))


@pytest.mark.model
def test_llguidance_makes_every_sequence_fit_a_json_schema(array):
    """The scores are a real model's, for a story, so only the mask can be making JSON of them."""
    llguidance = pytest.importorskip("llguidance")
    from llguidance.hf import from_tokenizer
    from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask
    from transformers import AutoTokenizer

    schema = {
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 12},
            "age": {"type": "integer", "minimum": 18, "maximum": 99},
            "pet": {"enum": ["cat", "dog", "axolotl"]},
        },
        "required": ["name", "age", "pet"],
        "additionalProperties": False,
    }
    tokenizer = from_tokenizer(AutoTokenizer.from_pretrained(SMOLLM))
    grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, {"whitespace_flexible": False})
    matchers = [llguidance.LLMatcher(tokenizer, grammar) for _ in range(3)]
    mask = allocate_token_bitmask(3, tokenizer.vocab_size)  # refilled in place at each position
    sampler, drawn = ts.Sampler(temperature=1.5, top_k=40, seed=1, on_invalid="raise"), []

    for row in real_rows(SMOLLM):
        for number, matcher in enumerate(matchers):
            fill_next_token_bitmask(matcher, mask, number)
        padded = np.pad(row, (0, 64), constant_values=99)  # as many models' scores are
        drawn.append(sampler(array(np.tile(padded, (3, 1))), mask=mask).tolist())
        for matcher, token in zip(matchers, drawn[-1], strict=True):
            assert matcher.is_stopped() or matcher.consume_token(token), matcher.get_error()
        if all(matcher.is_stopped() for matcher in matchers):
            break

    texts = [
        tokenizer.decode_str([token for token in tokens if token != tokenizer.eos_token])
        for tokens in zip(*drawn, strict=True)
    ]
    assert len(set(texts)) == 3
    for person in map(json.loads, texts):
        assert list(person) == ["name", "age", "pet"]
        assert len(person["name"]) <= 12 and 18 <= person["age"] <= 99
        assert person["pet"] in ("cat", "dog", "axolotl")
