"""What is admitted and what is refused. No engine runs here."""

import json
import math
import re

import pytest
from vllm import SamplingParams
from vllm.sampling_params import RepetitionDetectionParams

import tokensampler as ts
from tests.support.tiny_models import tiny_tokenizer
from tokensampler.vllm import Processor, sampling_params, settings

TOKENIZER = tiny_tokenizer()
EVERY_STAGE = [
    ts.LogitBias({3: 0.1, 4: -math.inf}),
    ts.BannedTokens([1]),
    ts.AllowedTokens(range(9)),
    ts.BannedSequences([[1, 2], [3]]),
    ts.NoRepeatNGram(3, 20),
    ts.MinTokens(2, [8]),
    ts.ThinkingBudget(5, start=[1], end=[2, 3]),
    ts.RepetitionPenalty(1.1, 7, normalized=True),
    ts.PresencePenalty(0.3, penalize_prompt=False),
    ts.FrequencyPenalty(1 / 3),
    ts.DRY(0.8, breakers=[1, [2, 3]]),
    ts.Temperature(None),
    ts.DynamicTemperature(0.5, 1.5, 2),
    ts.TopK(40, keep_ties=True),
    ts.TopP(0.9, min_tokens_to_keep=2),
    ts.MinP(0.05),
    ts.Typical(0.9),
    ts.Epsilon(1e-4),
    ts.Eta(1e-4),
    ts.TopH(0.4),
    ts.TopNSigma(1),
    ts.PLess(),
    ts.XTC(0.5, special_tokens=[1], end_tokens=[2]),
    ts.Mirostat(),
    ts.AdaptiveP(0.5),
    ts.BannedPhrases(["é", "Ab"], TOKENIZER, ignore_case=False),
    ts.RepetitionLimit(3, [8], shortest=2),
    ts.Thinking(TOKENIZER, budget=3, message="So.", markers=("<t>", [2, 3])),
    ts.Thinking(TOKENIZER, markers=(1, 2), sampler=ts.Sampler(top_k=3)),
]


def validate(text, **kwargs):
    text = json.dumps(text) if isinstance(text, dict) else text
    Processor.validate_params(SamplingParams(extra_args={"tokensampler": text}, **kwargs))


def test_every_stage_and_option_reaches_the_engine_as_it_was():
    assert {type(stage).__name__ for stage in EVERY_STAGE} == set(settings._STAGES)
    for stage in EVERY_STAGE:
        sampler = ts.Sampler(stages=[stage], vocab_size=100, backend="cpu", on_invalid="raise")
        text = sampling_params(sampler).extra_args["tokensampler"]
        arrived = settings.read(text).sampler(TOKENIZER)
        assert repr(arrived) == repr(sampler)
        # A Sampler, such as that of a thought, is equal only to itself.
        assert arrived.stages == sampler.stages or getattr(stage, "sampler", None)


def test_the_seed_is_the_samplers_unless_one_is_given():
    sampler = ts.Sampler(seed=3)
    assert sampling_params(sampler).seed == 3
    assert sampling_params(sampler, seed=0).seed == 0
    assert sampling_params(sampler, extra_args={"other": 1}).extra_args["other"] == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (7, "tokensampler must be a JSON object"),
        (print, "tokensampler must be a JSON object"),
        ("{", "tokensampler must be a JSON object"),
        ("[]", "tokensampler must be a JSON object"),
        pytest.param("[" * 100_000, "tokensampler must be a JSON object", id="deep"),
        pytest.param(" " * 5_000_000, "at most 4,194,304 characters", id="long"),
        ({"temprature": 1}, "'temprature' is not a setting"),
        ({"temperature": "hot"}, "temperature must be"),
        ({"temperature": math.nan}, "temperature must be"),
        ({"top_a": 0.5}, "top_a is not supported"),
        ({"bad_words": ["x" * 300]}, "bad_words cannot be used"),
        ({"stop_token_ids": [1]}, "stop_token_ids is left to vLLM"),
        ({"reasoning_budget": 9}, "reasoning_budget is left to vLLM"),
        ({"backend": "reference"}, "backend must be"),
        ({"backend": "cuda"}, "backend cannot be used: backend='cuda' needs an NVIDIA GPU"),
        ({"reasoning_budget_message": "So."}, "reasoning_budget_message is not supported"),
        ({"stages": [{"stage": "BannedPhrases", "phrases": [""]}]}, "phrases must each have"),
        ({"stages": [{"stage": "Thinking", "budget": -1}]}, "budget must be"),
        ({"stages": [{"stage": "Thinking", "sampler": 1}]}, "Thinking's sampler must be"),
        ({"vocab_size": "9"}, "vocab_size must be"),
        ({"vocab_size": [8, 9]}, "settings for several"),
        ({"on_invalid": []}, "on_invalid must be"),
        ({"stages": [1]}, "stages cannot be used"),
        ({"stages": [], "top_k": 3}, "top_k cannot be given with stages"),
        ({"stages": [{"stage": "Sampler"}]}, "stage must be one of"),
        ({"stages": [{"stage": "TopK", "n": 1}]}, "unexpected keyword argument 'n'"),
        ({"stages": [{"stage": "TopP", "p": 2}]}, "top_p must be"),
        ({"stages": [{"stage": "TopK", "k": [1, 2]}]}, "settings for several"),
        ({"stages": [{"stage": "Mirostat"}, {"stage": "TopK", "k": 1}]}, "must be the last"),
        ({"stages": [{"stage": "TopK", "k": 1}] * 65}, "stages must be at most 64"),
    ],
)
def test_a_bad_setting_is_refused_by_name(text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        validate(text)


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": 0},
        {"top_p": 0.9},
        {"top_k": 5},
        {"min_p": 0.1},
        {"watermarking": True},
        {"trace_decode_token_ids": [1]},
    ],
    ids=min,
)
def test_a_setting_of_vllm_that_would_not_act_is_refused(setting):
    with pytest.raises(ValueError, match=min(setting)):
        validate({}, **setting)
    Processor.validate_params(SamplingParams(**setting))


@pytest.mark.parametrize(
    "setting",
    [
        {"repetition_penalty": 1.1},
        {"presence_penalty": 0.5},
        {"frequency_penalty": 0.5},
        {"logit_bias": {1: 1.0}},
        {"allowed_token_ids": [1]},
        {"bad_words": ["a"]},
        {"min_tokens": 2},
    ],
    ids=min,
)
def test_a_setting_of_vllm_that_would_act_twice_is_refused(setting):
    validate(setting)
    validate({}, **setting)
    with pytest.raises(ValueError, match=f"{min(setting)} and .* would both act"):
        validate(setting, **setting)


@pytest.mark.parametrize(
    ("fields", "others", "message"),
    [
        ({"seed": 1}, {"seed": 2}, "give only one"),
        ({"seed": 1}, {"n": 2}, "needs vLLM's own seed"),
        ({}, {"seed": 2**63 - 1, "n": 2}, "seed must be from"),
    ],
)
def test_seeds_that_cannot_be_followed_are_refused(fields, others, message):
    with pytest.raises(ValueError, match=message):
        validate(fields, **others)


def test_a_control_that_vllm_has_too_is_refused():
    thinking = ts.Thinking(TOKENIZER, budget=3, markers=(1, 2))
    with pytest.raises(ValueError, match=r"thinking_token_budget and .* would both act"):
        sampling_params(ts.Sampler(stages=[thinking]), thinking_token_budget=3)
    sizes = {"min_count": 3, "max_pattern_size": 4}
    theirs = RepetitionDetectionParams(**sizes)
    with pytest.raises(ValueError, match=r"repetition_detection and .* would both act"):
        validate({"repetition_detection": sizes}, repetition_detection=theirs)
    read = ts.Sampler.from_settings({"repetition_detection": theirs, "stop_token_ids": [8]}, "vllm")
    assert read.stages == (ts.RepetitionLimit(3, [8], longest=4),)


class Digits:
    def matcher(self, prompt):
        raise AssertionError("it is refused before any request starts")


def test_a_sampler_that_is_not_one_requests_data_is_refused():
    with pytest.raises(ValueError, match="cannot hold the hook"):
        sampling_params(ts.Sampler(stages=[lambda tokens, scores: scores]))
    with pytest.raises(ValueError, match="cannot hold your own Digits"):
        sampling_params(ts.Sampler(stages=[Digits()]))
    with pytest.raises(ValueError, match="split"):
        sampling_params(ts.Sampler(temperature=[1, 2]))
    with pytest.raises(TypeError, match=r"must be a tokensampler\.Sampler"):
        sampling_params({"temperature": 1})
