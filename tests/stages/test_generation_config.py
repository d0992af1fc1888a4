"""tests/peers/test_transformers.py holds the distributions to those of transformers."""

import inspect
import json
import re

import numpy as np
import pytest

import tokensampler as ts
from tests.hf.models import tiny_model
from tokensampler.settings.config import _FOLLOWED
from tokensampler.settings.dialects import TRANSFORMERS

load = ts.Sampler.from_generation_config

CONFIG = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "eos_token_id": [1, 2]}
STAGES = (ts.Temperature(0.6), ts.TopK(50, keep_ties=True), ts.TopP(0.9))


def test_a_dict_an_object_a_file_and_a_folder_agree(tmp_path):
    config = pytest.importorskip("transformers").GenerationConfig(**CONFIG)
    config.save_pretrained(tmp_path)
    for source in CONFIG, config, tmp_path, str(tmp_path), tmp_path / "generation_config.json":
        assert load(source).stages == STAGES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_an_editor_saves_it(tmp_path, encoding):
    text = json.dumps({**CONFIG, "note": "é"}, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "generation_config.json").write_bytes(text.encode(encoding))
    assert load(tmp_path).stages == STAGES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"top_k": 5,\n}', "not valid JSON.* line [12]"),
        (b"", "not valid JSON"),
        (b'{"note": "\xe9"}', "not valid JSON.*utf-8"),
        (b"[1]", "must hold a JSON object"),
        (bytes(5 << 20), "too large"),
    ],
    ids=["comma", "empty", "latin-1", "list", "weights"],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, message):
    (tmp_path / "settings.json").write_bytes(content)
    with pytest.raises(ValueError, match=f"settings.json.*{message}"):
        load(tmp_path / "settings.json")


def test_what_is_no_config_is_refused(tmp_path):
    for source in tmp_path, tmp_path / "owner" / "model":
        with pytest.raises(FileNotFoundError, match=r"generation_config\.json"):
            load(source)
    with pytest.raises(TypeError, match="config must be"):
        load(None)
    with pytest.raises(ValueError, match="config describes a model"):
        load({"model_type": "llama", "eos_token_id": 2})


def test_overrides():
    sampler = load(CONFIG, seed=3, vocab_size=4, temperature=2, top_k=None, presence_penalty=1)
    assert sampler.stages == (ts.PresencePenalty(1), ts.Temperature(2), ts.TopP(0.9))
    assert sampler.seed == 3
    assert sampler(np.array([0, 30, 0, 0, 99]), tokens=[]) == 1
    for name in "temp", "order":
        with pytest.raises(TypeError, match=f"no setting {name}"):
            load(CONFIG, **{name: 1})


@pytest.mark.filterwarnings("error")
def test_without_do_sample_it_is_greedy_but_keeps_the_edits():
    greedy = (ts.Temperature(0),)
    assert load({}).stages == load(CONFIG, do_sample=False).stages == greedy
    config = {**CONFIG, "do_sample": False, "repetition_penalty": 1.2}
    assert load(config).stages == (ts.RepetitionPenalty(1.2), *greedy)


def test_settings_that_greedy_would_pass_over_are_pointed_out():
    with pytest.warns(UserWarning, match="temperature would do nothing"):
        assert load({"temperature": 0.7}).stages == (ts.Temperature(0),)
    with pytest.raises(ValueError, match="top_p would do nothing: pass do_sample=True"):
        load({"do_sample": False}, top_p=0.5)


@pytest.mark.parametrize(
    "setting",
    [
        {"num_beams": 4},
        {"min_length": 5},
        {"forced_eos_token_id": 0},
        {"watermarking_config": {"bias": 2.0}},
        {"sequence_bias": [[[2, 3], 1.0]]},
        {"dry_multiplier": 0.8},
        {"temprature": 0.5},
        {"Top-K": 5},
        {"temp": 0.5},
        {"generation_config": {"top_k": 5}},
    ],
    ids=str,
)
def test_what_it_cannot_honour_is_named_with_the_way_out(setting):
    (name,) = setting
    with pytest.raises(ValueError, match=f"cannot honour '?{name}.* pass .*{name}.*None"):
        load(CONFIG | setting)
    assert load(CONFIG | setting, **{name: None}).stages == STAGES


@pytest.mark.parametrize(
    "setting",
    [
        {"do_sample": "false"},
        {"temperature": "0.7"},
        {"top_p": 0},
        {"bad_words_ids": [1]},
        {"bad_words_ids": [[]]},
        {"min_new_tokens": -1},
        {"begin_suppress_tokens": "1"},
        {"sequence_bias": [1]},
        {"suppress_tokens": 5},
    ],
    ids=str,
)
def test_a_bad_value_is_refused_by_name(setting):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(setting))} must"):
        load(CONFIG | setting)


@pytest.mark.parametrize(
    "settings",
    [
        {"no_repeat_ngram_size": 2},
        {"bad_words_ids": [[1], [3], [4, 5], [0, 4, 2], [2, 1]]},
        {"min_new_tokens": 3, "min_length": 99},
        {"begin_suppress_tokens": [0, 4], "min_new_tokens": 2, "repetition_penalty": 1.5},
    ],
    ids=str,
)
def test_bans_that_depend_on_the_text_are_those_of_generate(settings):
    import torch
    from transformers import GenerationConfig

    config, model = GenerationConfig(**CONFIG | {"top_k": 50} | settings), tiny_model()
    sampler, generator = load(config), np.random.default_rng(0)
    config.min_length = 0  # generate() overwrites it
    model._prepare_special_tokens(config, device="cpu")
    theirs = model._get_logits_processor(config, 4, device="cpu")
    for position in np.arange(200) % 8:
        tokens, scores = (
            generator.integers(6, size=(1, 4 + position)),
            generator.normal(size=(1, 9)),
        )
        wanted = theirs(torch.tensor(tokens), torch.tensor(scores, dtype=torch.float32)).softmax(-1)
        got = sampler.probs(scores, tokens=tokens, position=position)
        np.testing.assert_allclose(got, wanted, atol=1e-6)


def test_the_config_s_end_tokens_go_where_a_stage_needs_them():
    config = {"do_sample": True, "eos_token_id": 0, "xtc_probability": 1}
    assert load(config).probs(np.array([3.0, 2.0]))[0] == pytest.approx(0.731, abs=1e-3)
    assert load(config, end_tokens=[]).probs(np.array([3.0, 2.0]))[0] == 0
    config = CONFIG | {"min_new_tokens": 5}
    assert load(config).stages == (ts.MinTokens(5, [1, 2]), *STAGES)
    assert load(config, min_tokens=2, end_tokens=[7]).stages == (ts.MinTokens(2, [7]), *STAGES)
    assert load(config, min_tokens=None).stages == STAGES
    with pytest.raises(ValueError, match="min_new_tokens=5 with no eos_token_id"):
        load(config, eos_token_id=None)


def test_a_bias_as_json_spells_it_and_keys_that_only_look_like_ours():
    config = CONFIG | {"logit_bias": {"97": -100}, "max_tokens": 5, "max_new_tokens": 5}
    assert load(config).stages == (ts.LogitBias({97: -100}), *STAGES)


def test_the_defaults_of_transformers_are_all_accepted():
    defaults = pytest.importorskip("transformers").GenerationConfig._get_default_generation_params()
    top_k = ts.TopK(defaults["top_k"], keep_ties=True)
    assert load(defaults, do_sample=True).stages == load({"do_sample": True}).stages == (top_k,)


def test_no_setting_that_makes_a_processor_goes_unnoticed():
    mixin = pytest.importorskip("transformers").GenerationMixin
    source = inspect.getsource(mixin._get_logits_processor)
    read = set(re.findall(r"generation_config\.([a-z]\w+)", source))
    harmless = {"max_length", "num_return_sequences", "use_cache", "renormalize_logits"}
    known = {*_FOLLOWED, *TRANSFORMERS.unsupported, "remove_invalid_values"}
    assert "top_k" in read and read - harmless - known == set()


def test_a_seed_in_the_config_is_followed_unless_overridden():
    config = CONFIG | {"seed": 5}
    assert [load(config, **given).seed for given in ({}, {"seed": 6}, {"seed": None})] == [
        5,
        6,
        None,
    ]


@pytest.mark.parametrize("config", [{"tokenizer_class": "GPT2Tokenizer"}, {"added_tokens": []}])
def test_a_tokenizer_s_file_is_not_taken_for_a_greedy_config(config):
    with pytest.raises(ValueError, match="describes a tokenizer"):
        load(config)
