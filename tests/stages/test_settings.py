import dataclasses
import inspect
import pickle
import re

import numpy as np
import pytest

import tokensampler as ts
from tokensampler.settings.dialects import ORDERS
from tokensampler.settings.table import KEYWORDS

NAN, INF = float("nan"), float("inf")
EVERY_STAGE = [
    ts.Temperature(0.7),
    ts.DynamicTemperature(0.5, 1.5, exponent=2),
    ts.TopK([5, None], keep_ties=True),
    ts.TopP(0.9, min_tokens_to_keep=2),
    ts.MinP(0.1),
    ts.Typical(0.9),
    ts.Epsilon(0.01),
    ts.Eta(0.01),
    ts.TopH(0.4),
    ts.TopNSigma(1),
    ts.PLess(),
    ts.PLess([True, False, None]),
    ts.XTC(0.5, 0.2, special_tokens=[3]),
    ts.RepetitionPenalty(1.1, window=20),
    ts.PresencePenalty(0.5),
    ts.FrequencyPenalty(0.5),
    ts.DRY(0.8, breakers=[1, [2, 3]]),
    ts.LogitBias({3: 1.5}),
    ts.BannedTokens({1, 2}),
    ts.AllowedTokens(np.array([1, 2])),
    ts.Mirostat(3),
    ts.AdaptiveP(0.4),
    ts.BannedSequences([[1, 2], [3]]),
    ts.NoRepeatNGram(3, window=50),
    ts.MinTokens(4, [0]),
    ts.ThinkingBudget(9, start=[1], end=[2, 3]),
    ts.RepetitionPenalty(1.1, penalize_prompt=False, normalized=True),
    ts.XTC(0.5, end_tokens=[3]),
]
BAD_KEYWORDS = {
    "temperature": [-1, NAN, INF, "0.7", True, [], [1, [1]]],
    "top_k": [0.5, -2, [4, 0.5]],
    "top_p": [0, 1.5],
    "min_p": [-0.1, 1.5],
    "typical_p": [0, 1.5],
    "epsilon_cutoff": [-0.1, 2],
    "eta_cutoff": [-0.1, 2],
    "top_h": [0, 2],
    "top_n_sigma": [-1, INF],
    "p_less": [1, 0.5, "yes", [], [True, 2]],
    "xtc_probability": [-0.1, 2],
    "xtc_threshold": [0, 2],
    "min_tokens_to_keep": [0, 1.5],
    "repetition_penalty": [0, -1],
    "presence_penalty": [NAN],
    "frequency_penalty": [INF],
    "penalty_window": [-1, 2.5],
    "logit_bias": [{"one": 1}, {"1": 1, 1: 2}, {-1: 1}, {1: NAN}, {1: INF}, {1: "1"}, [1], (1, 2)],
    "banned_tokens": [5, "the", [1.5], [-1], [1 << 24]],
    "allowed_tokens": [[], [True]],
    "banned_sequences": [5, [1, 2], "the", [[]], [["a"]], [range(257)]],
    "no_repeat_ngram_size": [-1, 1.5],
    "min_tokens": [-1, 3],  # the second has no end tokens
    "end_tokens": [2, [-1]],
    "penalize_prompt": [0, "no"],
    "order": ["hf", None],
}


@pytest.mark.parametrize(
    ("name", "value"), [(n, v) for n, values in BAD_KEYWORDS.items() for v in values], ids=str
)
def test_a_bad_keyword_is_refused_by_name(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        ts.Sampler(**{name: value})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ts.DynamicTemperature(2, 1), "low must be at most high"),
        (lambda: ts.DynamicTemperature(1, 2, -1), "DynamicTemperature's exponent must"),
        (lambda: ts.DRY(-1), "DRY's multiplier must"),
        (lambda: ts.DRY(1, base=0.5), "DRY's base must"),
        (lambda: ts.DRY(1, allowed_length=0), "DRY's allowed_length must"),
        (lambda: ts.DRY(1, window=-1), "DRY's window must"),
        (lambda: ts.DRY(1, breakers=["\n"]), "DRY's breakers must"),
        (lambda: ts.DRY(1, breakers=[range(257)]), "DRY's breakers must each hold at most 256"),
        (lambda: ts.DRY(1, breakers=[[]]), "DRY's breakers must"),
        (lambda: ts.Mirostat(tau=-1), "Mirostat's tau must"),
        (lambda: ts.Mirostat(eta=NAN), "Mirostat's eta must"),
        (lambda: ts.AdaptiveP(1.5), "AdaptiveP's target must"),
        (lambda: ts.AdaptiveP(0.5, decay=1), "AdaptiveP's decay must"),
        (lambda: ts.TopK(5, keep_ties=1), "TopK's keep_ties must"),
        (lambda: ts.XTC(1, special_tokens=[-1]), "XTC's special_tokens must"),
        (lambda: ts.Sampler(stages=[ts.Mirostat(), ts.TopK(5)]), "must be the last stage"),
        (lambda: ts.Sampler(stages=[ts.TopK(5)], top_p=0.5), "top_p cannot be given"),
        (lambda: ts.Sampler(stages=[ts.TopK]), "a stage must be"),
    ],
)
def test_a_bad_stage_is_refused_when_it_is_made(make, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        make()


def test_every_stage_is_listed_here():
    assert {type(stage).__name__ for stage in EVERY_STAGE} == set(ts.stages.__all__)


@pytest.mark.parametrize("stage", EVERY_STAGE, ids=repr)
def test_a_stage_is_a_value(stage):
    copies = pickle.loads(pickle.dumps(stage)), eval(repr(stage), vars(ts).copy())
    assert {stage} == {*copies, dataclasses.replace(stage)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(stage, dataclasses.fields(stage)[0].name, 1)


@pytest.mark.parametrize("order", ORDERS)
def test_no_order_drops_a_keyword(order):
    others = {"order", "stages", "thinking", "seed", "vocab_size", "backend", "on_invalid"}
    assert set(inspect.signature(ts.Sampler).parameters) - others == set(KEYWORDS)
    options = {"penalty_window", "xtc_threshold", "min_tokens_to_keep"}
    options |= {"end_tokens", "penalize_prompt"}
    assert sorted(name for name in ORDERS[order].order if name in KEYWORDS) == sorted(
        set(KEYWORDS) - options
    )


def test_options_reach_the_stages_that_have_them():
    sampler = ts.Sampler(
        **dict(presence_penalty=1, top_k=5, min_p=0.1, xtc_probability=0.5),
        **dict(penalty_window=8, min_tokens_to_keep=2, xtc_threshold=0.2),
    )
    assert sampler.stages == (
        ts.PresencePenalty(1, window=8),
        ts.TopK(5),
        ts.MinP(0.1, min_tokens_to_keep=2),
        ts.XTC(0.5, 0.2, min_tokens_to_keep=2),
    )


def test_off_values_leave_no_stage():
    off = dict(temperature=1, top_k=-1, top_p=1, min_p=0, typical_p=1, top_n_sigma=0)
    assert ts.Sampler(**off, epsilon_cutoff=0, eta_cutoff=0, xtc_probability=0).stages == ()
    assert ts.Sampler(p_less=False).stages == ts.Sampler(p_less=[False, None]).stages == ()
