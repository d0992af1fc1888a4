"""Sampler.from_settings. tests/peers holds the distributions to those of the peers."""

import dataclasses
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest

import tokensampler as ts
from tokensampler.operations import Op
from tokensampler.settings import dialects

read = ts.Sampler.from_settings
DIALECTS = ["mlx-lm", "vllm", "llama.cpp", "transformers"]
SCORES = np.log([0.4, 0.3, 0.2, 0.1])
OFF = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
END = 256


@dataclasses.dataclass
class Bytes:
    """A tokenizer that cannot be hashed, and counts its work."""

    eos_token_id: int = END
    calls: int = 0

    def __len__(self):
        return END + 1

    def encode(self, text, add_special_tokens=True):
        self.calls += 1
        return list(text.encode())

    def decode(self, ids):
        return bytes(token for token in ids if token < END).decode(errors="replace")


@pytest.mark.parametrize(
    ("dialect", "chain"),
    [
        ("mlx-lm", [ts.Temperature(0)]),
        ("vllm", []),
        ("llama.cpp", [ts.TopK(40), ts.TopP(0.95), ts.MinP(0.05), ts.Temperature(0.8)]),
        ("transformers", [ts.Temperature(0)]),
    ],
)
def test_defaults_hold_for_what_is_absent_or_none(dialect, chain):
    nones = dict.fromkeys(["temperature", "top_k", "seed", "unheard_of"])
    assert list(read({}, dialect).stages) == list(read(nones, dialect).stages) == chain


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_takes_a_temperature_a_seed_and_our_keywords(dialect):
    sampler = read(OFF | {"temperature": 0.5, "top_h": 0.9, "seed": 7}, dialect)
    assert (set(sampler.stages), sampler.seed) == ({ts.Temperature(0.5), ts.TopH(0.9)}, 7)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"top_k": 2, "top_p": 0.5}, [2, 1, 1, 1]),
        ({"temperature": 2, "min_p": 0.6}, [2, 3, 2, 3]),
        ({"top_p": 0}, [4, None, 1, 1]),
    ],
    ids=str,
)
def test_how_many_tokens_each_peer_keeps(settings, kept):
    for dialect, count in zip(DIALECTS, kept, strict=True):
        if count is None:
            with pytest.raises(ValueError, match=r"^top_p must"):
                read(OFF | settings, dialect)
        else:
            assert np.count_nonzero(read(OFF | settings, dialect).probs(SCORES)) == count


@pytest.mark.parametrize(
    ("dialect", "settings", "chain"),
    [
        (
            "mlx-lm",
            {"top_p": 0.9, "typical_p": 0.8, "min_p": 0.1, "min_tokens_to_keep": 2},
            [ts.Typical(0.8), ts.TopP(0.9, keep_ties=True), ts.MinP(0.1, min_tokens_to_keep=2)],
        ),
        (
            "mlx-lm",
            {"presence_penalty": 1, "frequency_penalty": 1, "frequency_context_size": 0},
            [ts.PresencePenalty(1, 20), ts.FrequencyPenalty(1)],
        ),
        ("mlx-lm", {"repetition_penalty": 0, "xtc_probability": 0, "xtc_threshold": 0}, []),
        (
            "vllm",
            {"repetition_penalty": 2, "presence_penalty": 1, "temperature": 1e-9, "seed": -1},
            [
                ts.RepetitionPenalty(2),
                ts.PresencePenalty(1, penalize_prompt=False),
                ts.Temperature(0.01),
            ],
        ),
        (
            "vllm",
            {"bad_words": ["a"], "min_tokens": 2.0, "stop_token_ids": [7.0]},
            [ts.BannedSequences([[97], [32, 97]]), ts.MinTokens(2, [7, END])],
        ),
        (
            "llama.cpp",
            {"repeat_penalty": 2, "dry_multiplier": 1, "dry_sequence_breakers": ["a", "bc"]},
            [ts.RepetitionPenalty(2, 64), ts.DRY(1, breakers=[97, [98, 99]])],
        ),
        (
            "llama.cpp",
            {"logit_bias": [["a", False]], "ignore_eos": True, "top_n_sigma": -1, "tfs_z": 1},
            [ts.LogitBias({97: -math.inf}), ts.BannedTokens([END])],
        ),
        (
            "llama.cpp",
            {"samplers": "tk", "temperature": -1, "top_k": 2, "min_p": 0.1},
            [ts.Temperature(0), ts.TopK(2)],
        ),
        (
            "llama.cpp",
            {"mirostat": 2, "top_k": 2, "temperature": 2, "dynatemp_range": 1},
            [ts.Temperature(2), ts.Mirostat()],
        ),
        (
            "transformers",
            {"top_k": 2, "min_new_tokens": 2, "eos_token_id": 1.0, "suppress_tokens": [3]},
            [ts.BannedTokens([3]), ts.MinTokens(2, [1]), ts.TopK(2, keep_ties=True)],
        ),
        ("transformers", {"do_sample": False, "top_p": 0.5, "num_beams": 1}, [ts.Temperature(0)]),
    ],
)
def test_a_peer_s_own_names_and_rules(dialect, settings, chain):
    sampler = read(OFF | settings, dialect, Bytes())
    assert (list(sampler.stages), sampler.seed) == (chain, None)


@pytest.mark.parametrize(
    ("dialect", "settings", "message"),
    [
        *((dialect, {"top_kk": 1}, "^'top_kk' is not a setting") for dialect in DIALECTS),
        ("vllm", {"repeat_penalty": 2}, "^'repeat_penalty' is not a setting of vllm"),
        ("llama.cpp", {"tfs_z": 0.9}, "^tfs_z is not supported"),
        ("llama.cpp", {"mirostat": 1}, "^mirostat must be 2"),
        ("llama.cpp", {"repeat_penalty": -1}, "^repeat_penalty must"),
        ("llama.cpp", {"temp": 1, "temperature": 2}, "^temperature is another name for temp"),
        ("transformers", {"num_beams": 4}, "^num_beams is not supported"),
        ("transformers", {"sequence_bias": [[[1, 2], 1.0]]}, "^sequence_bias is supported only"),
        ("transformers", {"min_new_tokens": 2, "eos_token_id": ["256"]}, "^eos_token_id must"),
        ("hf", {}, "^dialect must be one of 'mlx-lm'"),
        ("vllm", [], "^settings must map"),
    ],
)
def test_what_is_refused_is_named(dialect, settings, message):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        read(settings, dialect)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    ("dialect", "settings"),
    [
        ("llama.cpp", {"dry_multiplier": 1}),
        ("llama.cpp", {"logit_bias": [["a", 1]]}),
        ("llama.cpp", {"ignore_eos": True}),
        ("llama.cpp", {"reasoning_budget": 9}),
        ("vllm", {"bad_words": ["a"]}),
        ("vllm", {"min_tokens": 2}),
    ],
)
def test_a_setting_that_needs_a_tokenizer_says_so(dialect, settings):
    with pytest.raises(ValueError, match=f"^{min(settings)} .*needs a tokenizer"):
        read(settings, dialect)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("number", [np.float32, np.float16, np.array])
def test_numpy_s_numbers_mean_what_python_s_do(dialect, number):
    for settings in {"temperature": 0}, OFF | {"temperature": 0.5}, OFF | {"top_p": 0.5}:
        given = {name: number(value) for name, value in settings.items()}
        assert read(given, dialect).stages == read(settings, dialect).stages


def test_a_text_that_is_repeated_is_looked_up_once():
    tokenizer = Bytes()
    settings = {"dry_multiplier": 1, "dry_sequence_breakers": ["e"] * 64}
    bias, dry = read(OFF | settings | {"logit_bias": [["a", 1]] * 99}, tokenizer=tokenizer).stages
    assert (bias, dry.breakers, tokenizer.calls) == (ts.LogitBias({97: 99}), ((101,),), 2)


@pytest.mark.parametrize("op", [op for op in Op if op.follows], ids=lambda op: op.name)
def test_a_stage_s_name_and_place_follow_from_its_operation(op):
    every = [each for each in vars(dialects).values() if isinstance(each, dialects.Dialect)]
    for dialect in [*every, *dialects.ORDERS.values()]:
        assert dialect.names[op.keyword] == op.keyword
        between = dialect.order[dialect.order.index(op.follows) : dialect.order.index(op.keyword)]
        siblings = {other.keyword for other in Op if other.follows == op.follows}
        assert set(between) - siblings == {op.follows}


def test_the_controls_and_a_config_s_thinking():
    tokenizer = Bytes()
    tokenizer.think_start, tokenizer.think_end = "[", "]"
    settings = OFF | {"reasoning_budget": 4, "reasoning_budget_message": "So."}
    thinking = ts.Thinking(tokenizer, budget=4, message="So.")
    assert read(settings, tokenizer=tokenizer).thinking == thinking
    assert ts.Sampler.from_generation_config({}, thinking=thinking).thinking == thinking


def test_reading_settings_needs_no_extra():
    code = "import sys, tokensampler as ts; ts.Sampler.from_settings({}); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pydantic", "transformers", "tokensampler.server"} & set(modules)


def test_llama_cpp_s_dry_length_of_zero_passes_only_while_dry_is_off():
    settings = {"dry_allowed_length": 0, "dry_sequence_breakers": []}
    assert ts.Sampler.from_settings(settings).stages == ts.Sampler.from_settings({}).stages
    with pytest.raises(ValueError, match=r"^dry_allowed_length must be"):
        ts.Sampler.from_settings({**settings, "dry_multiplier": 1})
