"""The reader of sampling fields, without a server."""

import math
import pickle
import subprocess
import sys

import pytest

import tokensampler as ts
from tests.support.tiny_models import EOS
from tokensampler.mlx_lm import make_sampler as mlx_lm_preset
from tokensampler.server.schema.fields import FieldError, SamplingFields
from tokensampler.server.schema.sampling import chosen_seed, make_sampler
from tokensampler.settings.config import read_config, server_defaults
from tokensampler.settings.dialects import SERVER

HOT = ts.Temperature(2)
BREAKERS = list(b'\n:"*')


def stages(lm, openai=False, **body):
    fields = pickle.loads(pickle.dumps(SamplingFields.read({"temperature": 2, **body})))
    return list(make_sampler(fields, lm[1], 0, openai_penalties=openai).stages)


def test_the_reader_imports_no_mlx_and_no_web_framework():
    code = "import sys, tokensampler.server.schema.sampling; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-E", "-c", code], text=True).split()
    assert "pydantic" in modules
    assert not {"mlx", "mlx_lm", "starlette", "uvicorn", "transformers"} & set(modules)


def test_mlx_lm_s_fields_give_its_chain(lm):
    fields = {"top_p": 0.9, "min_p": 0.1, "top_k": 5, "xtc_probability": 0.5, "xtc_threshold": 0.2}
    for temperature in 0, 0.7:
        preset = mlx_lm_preset(temperature, **fields, xtc_special_tokens=[ord("\n"), EOS])
        assert stages(lm, temperature=temperature, **fields) == list(preset.stages)


@pytest.mark.parametrize(
    ("fields", "chain"),
    [
        ({"presence_penalty": 1, "presence_context_size": 9}, [ts.PresencePenalty(1, 9), HOT]),
        ({"frequency_penalty": 1, "frequency_context_size": 0}, [ts.FrequencyPenalty(1), HOT]),
        ({"repeat_penalty": 2}, [ts.RepetitionPenalty(2, 20), HOT]),
        ({"repeat_penalty": 2, "repeat_last_n": -1}, [ts.RepetitionPenalty(2), HOT]),
        ({"presence_penalty": 2, "repeat_last_n": 0}, [ts.PresencePenalty(2, 0), HOT]),
        (
            {"repetition_penalty": 2, "repetition_normalized": True, "penalize_prompt": False},
            [ts.RepetitionPenalty(2, 20, normalized=True, penalize_prompt=False), HOT],
        ),
        ({"epsilon_cutoff": 0.1, "eta_cutoff": 0.2}, [ts.Epsilon(0.1), ts.Eta(0.2), HOT]),
        ({"top_h": 0.4, "typ_p": 0.5}, [ts.TopH(0.4), ts.Typical(0.5), HOT]),
        ({"min_p": 0.5, "min_keep": 3.0}, [ts.MinP(0.5, min_tokens_to_keep=3), HOT]),
        ({"dynatemp_range": 2.5, "dynatemp_exponent": 2}, [ts.DynamicTemperature(0, 4.5, 2)]),
        ({"mirostat_mode": 2, "mirostat_eta": 0.2}, [HOT, ts.Mirostat(eta=0.2)]),
        ({"adaptive_target": 0.3, "adaptive_decay": 0.5}, [HOT, ts.AdaptiveP(0.3, 0.5)]),
        (
            {"dry_multiplier": 1, "dry_base": 2, "dry_allowed_length": 3, "dry_penalty_last_n": 9},
            [ts.DRY(1, 2, 3, 9, breakers=BREAKERS), HOT],
        ),
        ({"dry_multiplier": 1, "dry_base": 0}, [ts.DRY(1, breakers=BREAKERS), HOT]),
        (
            {"dry_multiplier": 1, "dry_sequence_breakers": ["nd"]},
            [ts.DRY(1, breakers=[EOS, list(b"nd")]), HOT],  # the text of EOS is <end>
        ),
        (
            {"logit_bias": [[97, -100], [98, False], ["7a", 1]]},
            [ts.LogitBias({97: -99, 98: -math.inf, ord("7"): 1}), HOT],
        ),
        (
            {"logit_bias": {"7": "2", "b": False, "8": -math.inf}},
            [ts.LogitBias({7: 2, 98: -math.inf, 8: -math.inf}), HOT],
        ),
        (
            {"repetition_detection": {"min_count": 3, "max_pattern_size": 9}},
            [ts.RepetitionLimit(3, [EOS], longest=9), HOT],
        ),
        ({"repetition_detection": {"min_count": 0, "max_pattern_size": 0}}, [HOT]),
        ({"repetition_detection": {}, "reasoning_budget_message": "", "banned_strings": []}, [HOT]),
        ({"allowed_token_ids": [1, 2]}, [ts.AllowedTokens([1, 2]), HOT]),
        (
            {"samplers": ["temperature", "top-k"], "top_k": 2, "min_p": 0.1, "banned_tokens": [1]},
            [ts.BannedTokens([1]), HOT, ts.TopK(2)],
        ),
        (
            {"samplers": "kmet", "top_k": 2, "min_p": 0.1, "repeat_penalty": 2},
            [ts.TopK(2), ts.MinP(0.1), ts.RepetitionPenalty(2, 20), HOT],
        ),
    ],
)
def test_fields_and_their_stages(lm, fields, chain):
    assert stages(lm, **fields) == chain


def test_openai_s_meaning_of_the_penalties(lm):
    penalties = {"repetition_penalty": 2, "presence_penalty": 1, "frequency_penalty": 1}
    assert stages(lm, openai=True, **penalties, presence_context_size=5) == [
        ts.RepetitionPenalty(2, 20),
        ts.PresencePenalty(1, 5, penalize_prompt=False),
        ts.FrequencyPenalty(1, penalize_prompt=False),
        HOT,
    ]


def test_what_clients_send_for_off_is_off(lm):
    zeros = """top_p min_p top_h xtc_probability xtc_threshold repetition_penalty dry_multiplier
    dry_base dry_allowed_length mirostat dynatemp_range min_keep min_tokens no_repeat_ngram_size
    epsilon_cutoff eta_cutoff top_a"""
    minus_ones = "top_k top_n_sigma adaptive_target dry_penalty_last_n thinking_token_budget seed"
    off = dict.fromkeys(zeros.split(), 0) | dict.fromkeys(minus_ones.split(), -1)
    off |= {"typical_p": 1, "tfs_z": 1.0, "length_penalty": 1, "use_beam_search": False}
    assert stages(lm, **off, mirostat_tau=5, bad_words=[], logit_bias=[], stop_token_ids=[]) == [
        HOT
    ]


def test_a_request_s_off_value_outranks_a_default(lm):
    defaults = SamplingFields.read({"top_p": 0.5, "top_k": 3, "repetition_context_size": 0})
    given = SamplingFields.read({"top_p": 0, "top_k": None, "repeat_last_n": 5})
    merged = given.with_defaults(defaults).settings.values
    assert merged == {"top_p": None, "top_k": 3, "penalty_window": 5}


def test_seeds(lm):
    def seed(value):
        return chosen_seed(SamplingFields.read({"seed": value}))

    assert len({seed(-1), seed(-1), seed(None)}) == 3
    assert all(0 <= seed(None) < 2**53 for _ in range(100))
    assert make_sampler(SamplingFields.read({}), lm[1], seed(-2)).seed == 2**64 - 2


@pytest.mark.parametrize("name", SERVER.names)
def test_a_bad_value_is_refused_by_the_name_that_it_came_under(name):
    text = 7 if name == "reasoning_budget_message" else "?"
    for value in text, [0.5, 0.5], [[[1]]], {"a": "b"}, math.inf, math.nan, 10**400, -(10**400):
        with pytest.raises(FieldError, match=f"^{name} ") as caught:
            SamplingFields.read({name: value})
        assert len(str(caught.value)) < 300


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": True},
        {"mirostat": 2, "adaptive_target": 0.5},
        {"mirostat_mode": 1},
        {"xtc_threshold": 0, "xtc_probability": 1},
        {"dry_base": 0.5},
        {"dry_allowed_length": 0, "dry_multiplier": 1},
        {"dry_sequence_breakers": [""]},
        {"dry_sequence_breakers": ["x" * 41]},
        {"dry_sequence_breakers": ["x"] * 65},
        {"dry_sequence_breakers": ["\ud800"]},
        {"dynatemp_range": 1e300, "temperature": 1e300},
        {"repeat_penalty": 2, "repetition_penalty": 3},
        {"samplers": ["infill"]},
        {"repetition_detection": {"min_count": 1, "max_pattern_size": 4}},
        {"repetition_detection": {"min_count": 3}},
        {"repetition_detection": {"min_count": 3, "max_pattern_size": 4}, "ignore_eos": True},
        {"banned_strings": ["x" * 257]},
        {"reasoning_budget_message": "\ud800"},
        {"thinking_budget": 3},
        {"logit_bias": {"-1": 1}},
        {"logit_bias": {"1": None}},
        {"logit_bias": [[1, 2, 3]]},
        {"logit_bias": [[1.5, 2]]},
        {"logit_bias": {"1": 10**400}},
        {"logit_bias": [[97, 1e300], [97, 1e300]]},
        *({name: 0.5} for name in SamplingFields.UNSUPPORTED),
    ],
)
def test_other_refusals(lm, fields):
    with pytest.raises(FieldError, match=next(iter(fields))):
        stages(lm, **fields)


@pytest.mark.parametrize(
    ("config", "fields"),
    [
        ({"eos_token_id": 2, "top_p": None}, {}),
        ({"do_sample": True, "top_k": 4}, {"temperature": 1, "top_k": 4}),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
        ({"repetition_penalty": 2}, {"repetition_penalty": 2, "repetition_context_size": 0}),
        (
            {"min_new_tokens": 2, "max_new_tokens": 9, "eos_token_id": 1},
            {"min_tokens": 2, "max_tokens": 9},
        ),
        (
            {"suppress_tokens": [3], "bad_words_ids": [[1], [4, 5]], "eos_token_id": 1},
            {"banned_tokens": [3], "banned_sequences": [[4, 5]]},
        ),
        ({"sequence_bias": [[[3], 1.5]]}, {"logit_bias": [[3, 1.5]]}),
        (
            {"sequence_bias": [[[3], 1.5]], "logit_bias": {"4": 2}, "max_new_tokens": 5.0},
            {"logit_bias": [[4, 2], [3, 1.5]], "max_tokens": 5},
        ),
    ],
)
def test_a_generation_config_s_fields(config, fields):
    assert server_defaults(read_config(config)) == fields
