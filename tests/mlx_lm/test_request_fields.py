import pickle

import pytest

import tokensampler as ts
from tests.support.tiny_models import EOS
from tokensampler.mlx_lm import make_sampler
from tokensampler.mlx_lm.request_fields import read_sampling

NUMBERS = """temperature top_k top_p min_p typical_p epsilon_cutoff eta_cutoff top_h top_n_sigma
xtc_probability xtc_threshold min_tokens_to_keep repetition_penalty repetition_context_size
presence_penalty presence_context_size frequency_penalty frequency_context_size dry_multiplier
dry_base dry_allowed_length dry_penalty_last_n dynatemp_range dynatemp_exponent mirostat
mirostat_tau mirostat_eta adaptive_target adaptive_decay seed"""
LISTS = "logit_bias banned_tokens allowed_tokens dry_sequence_breakers"
ONE = ts.Temperature(1)


def stages(lm, **fields):
    sampling = pickle.loads(pickle.dumps(read_sampling({"temperature": 1, **fields})))
    return list(sampling.sampler(lm[1]).stages)


def test_mlx_lm_s_fields_give_its_chain(lm):
    fields = {"top_p": 0.9, "min_p": 0.1, "top_k": 5, "xtc_probability": 0.5, "xtc_threshold": 0.2}
    for temperature in 0, 0.7:
        preset = make_sampler(temperature, **fields, xtc_special_tokens=[ord("\n"), EOS])
        assert stages(lm, temperature=temperature, **fields) == list(preset.stages)


@pytest.mark.parametrize(
    ("fields", "chain"),
    [
        ({"presence_penalty": 1, "presence_context_size": 9}, [ts.PresencePenalty(1, 9), ONE]),
        ({"frequency_penalty": 1, "frequency_context_size": 0}, [ts.FrequencyPenalty(1), ONE]),
        ({"epsilon_cutoff": 0.1, "eta_cutoff": 0.2}, [ts.Epsilon(0.1), ts.Eta(0.2), ONE]),
        ({"top_h": 0.4}, [ts.TopH(0.4), ONE]),
        ({"min_p": 0.5, "min_tokens_to_keep": 3}, [ts.MinP(0.5, min_tokens_to_keep=3), ONE]),
        ({"dynatemp_range": 1.5, "dynatemp_exponent": 2}, [ts.DynamicTemperature(0, 2.5, 2)]),
        ({"mirostat": 2, "mirostat_eta": 0.2}, [ONE, ts.Mirostat(eta=0.2)]),
        ({"adaptive_target": 0.3, "adaptive_decay": 0.5}, [ONE, ts.AdaptiveP(0.3, 0.5)]),
        (
            {"dry_multiplier": 1, "dry_base": 2, "dry_allowed_length": 3, "dry_penalty_last_n": 9},
            [ts.DRY(1, 2, 3, 9, breakers=list(b'\n:"*')), ONE],
        ),
        (
            {"dry_multiplier": 1, "dry_sequence_breakers": ["nd"]},
            [ts.DRY(1, breakers=[EOS, list(b"nd")]), ONE],  # the text of EOS is <end>
        ),
    ],
)
def test_fields_and_their_stages(lm, fields, chain):
    assert stages(lm, **fields) == chain


def test_what_clients_send_for_off_is_off(lm):
    zeros = "top_p top_k min_p xtc_probability xtc_threshold repetition_penalty dry_multiplier"
    off = dict.fromkeys([*zeros.split(), "mirostat", "dynatemp_range"], 0)
    off |= {"top_n_sigma": -1, "adaptive_target": -1, "dry_penalty_last_n": -1, "typical_p": 1}
    assert stages(lm, **off, mirostat_tau=5, top_h=None, seed=None) == [ONE]


@pytest.mark.parametrize("name", NUMBERS.split() + LISTS.split())
def test_a_bad_value_is_refused_by_the_name_of_its_field(name):
    for value in "1", [0.5, 0.5], [[1]], {"a": "b"}, True, float("inf"), float("nan"), 10**400:
        with pytest.raises(ValueError, match=name):
            read_sampling({name: value})


@pytest.mark.parametrize(
    "fields",
    [
        {"mirostat": 2, "adaptive_target": 0.5},
        {"xtc_threshold": 0, "xtc_probability": 1},
        {"dry_sequence_breakers": [""]},
        {"dry_sequence_breakers": ["x" * 41]},
        {"dry_sequence_breakers": ["x"] * 65},
        {"dry_sequence_breakers": ["\ud800"]},
        {"dynatemp_range": 1e300, "temperature": 1e300},
    ],
)
def test_other_refusals(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        read_sampling(fields)
