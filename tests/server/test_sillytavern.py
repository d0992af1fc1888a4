"""What SillyTavern sends for a text completion, as its textgen-settings.js builds the body."""

import pytest

import tokensampler as ts
from tests.server.test_fields import BREAKERS, HOT, stages
from tests.support.tiny_models import EOS
from tokensampler.server.schema import sillytavern
from tokensampler.server.schema.fields import FieldError

ZEROS = """min_p frequency_penalty presence_penalty top_k skew min_tokens smoothing_factor top_a
dry_multiplier dry_penalty_last_n max_tokens_second mirostat_mode mirostat xtc_probability nsigma
top_n_sigma min_keep rep_pen_range repetition_penalty_range repeat_last_n"""
ONES = """top_p typical_p typical repetition_penalty rep_pen repeat_penalty smoothing_curve tfs
guidance_scale rep_pen_slope"""
COMMON = {
    **dict.fromkeys(ZEROS.split(), 0),
    **dict.fromkeys(ONES.split(), 1),
    **{"dry_allowed_length": 2, "dry_base": 1.75, "mirostat_tau": 5, "mirostat_eta": 0.1},
    **{"xtc_threshold": 0.1, "adaptive_target": -0.01, "adaptive_decay": 0.9},
    **{"ban_eos_token": False, "ignore_eos": False, "add_bos_token": True, "negative_prompt": ""},
    **{"custom_token_bans": "", "banned_strings": []},
}
PRIORITY = """repetition_penalty presence_penalty frequency_penalty dry temperature
dynamic_temperature quadratic_sampling top_n_sigma top_k top_p typical_p epsilon_cutoff eta_cutoff
tfs top_a min_p adaptive_p mirostat xtc encoder_repetition_penalty no_repeat_ngram"""
WEBUI = COMMON | {
    **{"api_type": "ooba", "sampler_priority": PRIORITY.split(), "temperature_last": True},
    **{"num_beams": 1, "length_penalty": 1, "early_stopping": False, "do_sample": True},
    "dry_sequence_breakers": '["\\n", ":", "\\"", "*"]',
}
STEPS = "penalties dry top_n_sigma top_k typ_p tfs_z typical_p xtc top_p min_p temperature"
LLAMA_CPP = COMMON | {"api_type": "llamacpp", "samplers": STEPS.split(), "tfs_z": 1, "grammar": ""}
KOBOLD = COMMON | {"api_type": "koboldcpp", "sampler_order": [6, 5, 0, 1, 3, 4, 2]}
TOP_P = ts.TopP(0.5, keep_ties=True)


@pytest.mark.parametrize(
    ("body", "chain"),
    [
        (WEBUI, [HOT]),
        (WEBUI | {"top_p": 0.5, "top_k": 4}, [ts.TopK(4), TOP_P, HOT]),
        (
            WEBUI | {"temperature_last": False, "min_p": 0.1, "eta_cutoff": 2},
            [HOT, ts.Eta(2e-4), ts.MinP(0.1)],
        ),
        (
            WEBUI | {"dry_multiplier": 1, "presence_penalty": 1},
            [ts.PresencePenalty(1), ts.DRY(1, breakers=BREAKERS), HOT],
        ),
        (WEBUI | {"do_sample": False, "xtc_probability": 1}, [ts.Temperature(0)]),
        (WEBUI | {"ban_eos_token": True, "ignore_eos": True}, [ts.BannedTokens([EOS]), HOT]),
        (LLAMA_CPP | {"typical_p": 0.5, "top_p": 0.5}, [ts.Typical(0.5), TOP_P, HOT]),
        (LLAMA_CPP | {"presence_penalty": 1}, [ts.PresencePenalty(1, 0), HOT]),
        (KOBOLD | {"top_p": 0.5, "top_k": 4}, [HOT, ts.TopK(4), TOP_P]),
        ({"samplers": ["tfs_z", "temp"], "presence_penalty": 1}, [ts.PresencePenalty(1, 20), HOT]),
        ({"rep_pen": 2, "rep_pen_range": 0}, [ts.RepetitionPenalty(2), HOT]),
        ({"rep_pen": 2, "repetition_penalty_range": 9}, [ts.RepetitionPenalty(2, 9), HOT]),
        ({"typical": 0.5, "nsigma": 1}, [ts.TopNSigma(1), ts.Typical(0.5), HOT]),
        ({"min_length": 3}, [ts.MinTokens(3, [EOS]), HOT]),
        ({"custom_token_bans": "1,2", "banned_tokens": [3]}, [ts.BannedTokens([1, 2, 3]), HOT]),
        ({"dry_multiplier": 1, "dry_sequence_breakers": "a,"}, [ts.DRY(1, breakers=[97]), HOT]),
        ({"dynatemp_low": 0.5, "dynatemp_high": 1.5}, [ts.DynamicTemperature(0.5, 1.5)]),
        ({"dynatemp_min": 0.5, "dynatemp_max": 1.5, "dynatemp_mode": 0}, [HOT]),
        ({"temperature_last": False, "top_k": 4}, [HOT, ts.TopK(4)]),
    ],
)
def test_its_fields_and_their_stages(lm, caplog, body, chain):
    assert stages(lm, **body) == chain
    assert not caplog.records


def test_what_no_stage_follows_is_served_with_one_warning(lm, caplog):
    sillytavern._warn.cache_clear()
    lacking = {"smoothing_factor": 0.3, "top_a": 0.2, "mirostat": 1}
    for _ in range(2):
        assert stages(lm, **WEBUI | lacking | {"mirostat_mode": 1}) == [HOT]
    assert [record.args[0] for record in caplog.records] == list(lacking)


@pytest.mark.parametrize(
    "name",
    "rep_pen rep_pen_range dynatemp_low sampler_order custom_token_bans sampler_seed".split(),  # noqa: SIM905
)
def test_a_bad_value_is_refused_by_its_name(lm, name):
    for value in "?", [[1]], {"a": 1}, 10**400:
        with pytest.raises(FieldError, match=f"^{name} "):
            stages(lm, **{name: value})


@pytest.mark.parametrize("body", [WEBUI, LLAMA_CPP, KOBOLD], ids=lambda body: body["api_type"])
def test_a_whole_request_is_served(client, body):
    fields = body | {"temperature": 0, "custom_token_bans": "97", "max_tokens": 3}
    assert client.text(model="@abc", **fields) == "bbb"
