"""What attach refuses, and that all it accepts can be scored."""

import math

import numpy as np
import pytest

import tokensampler as ts
from tests.support.tiny_models import EOS
from tests.trl.trainers import causal_model, make_trainer, tokenizer, trl
from tokensampler.trl import attach

pytestmark = pytest.mark.slow  # importing TRL takes seconds


@pytest.fixture
def trainer(tmp_path):
    return make_trainer(tmp_path)


def example_of_each_stage():
    text = tokenizer()
    return [
        *(ts.TopK(9), ts.TopP(0.9), ts.MinP(0.1), ts.Typical(0.9), ts.Epsilon(0.01), ts.Eta(0.01)),
        *(ts.TopH(0.5), ts.TopNSigma(1), ts.XTC(1, 0.02), ts.PLess(), ts.Mirostat(3)),
        *(ts.AllowedTokens(range(9)), ts.BannedTokens([1]), ts.BannedSequences([[2, 3]])),
        *(ts.NoRepeatNGram(2), ts.MinTokens(9, [EOS]), ts.ThinkingBudget(9, start=[6], end=[7])),
        *(ts.BannedPhrases(["a"], text), ts.RepetitionLimit(9, [EOS]), ts.Temperature(1)),
        *(ts.Thinking(text, markers=("<", ">")), ts.LogitBias({1: -math.inf})),
        *(ts.LogitBias({1: 2}), ts.RepetitionPenalty(2), ts.PresencePenalty(1), ts.DRY(1)),
        *(ts.FrequencyPenalty(1), ts.DynamicTemperature(0.5, 0.6), ts.AdaptiveP(0.1)),
    ]


def test_a_stage_is_accepted_if_it_only_removes_tokens_and_is_else_refused_by_name(trainer):
    stages, scores = example_of_each_stage(), np.random.default_rng(0).normal(size=257)
    public = {kind for kind in vars(ts).values() if isinstance(kind, type)} - {ts.Stage}
    assert set(map(type, stages)) == {kind for kind in public if issubclass(kind, ts.Stage)}
    for stage in stages:
        sampler = ts.Sampler(stages=[stage], seed=1)
        probs = sampler.probs(scores, tokens=[1, 2, 3, 4, 1, 2, 3])
        if np.ptp(np.log(probs[probs > 0]) - scores[probs > 0]) < 1e-4:
            attach(trainer, sampler)
        else:
            with pytest.raises(ValueError, match=type(stage).__name__):
                attach(trainer, sampler)


def unchanged(tokens, scores):
    return scores


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (ts.Sampler(stages=[unchanged]), "unchanged"),
        (ts.Sampler(temperature=0.8), "temperature=0.8 and the trainer temperature=1.0"),
        (ts.Sampler(temperature=0), "temperature=0"),
        (ts.Sampler(temperature=[1, 2]), "for each row"),
        (ts.Sampler(top_k=[1, 2]), "for each row"),
        (ts.Sampler(seed=[1, 2]), "for each row"),
    ],
)
def test_bad_samplers(trainer, sampler, message):
    with pytest.raises(ValueError, match=message):
        attach(trainer, sampler)


def test_the_chain_of_a_thought_is_checked_too(trainer):
    thinking = ts.Thinking(tokenizer(), markers=("<", ">"), sampler=ts.Sampler(presence_penalty=1))
    with pytest.raises(ValueError, match="PresencePenalty"):
        attach(trainer, ts.Sampler(thinking=thinking))


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_transformers_continuous_batching": True}, "use_transformers_continuous_batching"),
        ({"repetition_penalty": 1.1}, "RepetitionPenalty"),
        ({"cache_implementation": "paged"}, "cache_implementation"),
        ({"generation_kwargs": {"num_beams": 2}}, "num_beams"),
        ({"generation_kwargs": {"do_sample": False}}, "do_sample"),
        ({"generation_kwargs": {"sequence_bias": [[[1], 2.0]]}}, "LogitBias"),
    ],
)
def test_bad_settings_of_the_trainer(tmp_path, kind, settings, message):
    trainer = make_trainer(tmp_path, kind, beta=0.0, **settings)
    for sampler in None, ts.Sampler():
        with pytest.raises(ValueError, match=message):
            attach(trainer, sampler)


@pytest.mark.parametrize("name", ["use_vllm", "rollout_func"])
def test_another_writer_of_rollouts_is_refused(trainer, name):
    assert not getattr(trainer, name)
    setattr(trainer, name, True)
    with pytest.raises(ValueError, match=f"turn {name} off"):
        attach(trainer)


def test_an_edit_that_only_the_model_asks_for_is_seen(tmp_path):
    model = causal_model()
    model.generation_config.sequence_bias = [[[1], 2.0]]
    with pytest.raises(ValueError, match="LogitBias"):
        attach(make_trainer(tmp_path, model=model))


def test_a_cut_of_the_trainer_is_not_dropped_for_a_sampler_without_it(tmp_path):
    trainer = make_trainer(tmp_path, top_p=0.9)
    attach(trainer, ts.Sampler(top_p=0.9, top_k=5))
    with pytest.raises(ValueError, match=r"top_p=0\.9 would do nothing"):
        attach(trainer, ts.Sampler(top_p=0.8))


def test_bad_arguments(trainer):
    with pytest.raises(TypeError, match="GRPOTrainer or RLOOTrainer, but is a Llama"):
        attach(trainer.model)
    with pytest.raises(TypeError, match="sampler must be"):
        attach(trainer, 0.9)


def test_another_version_of_trl(trainer, monkeypatch):
    monkeypatch.setattr(trl, "__version__", "1.21.0")
    with pytest.warns(UserWarning, match=r"1\.21\.0 is untested"):
        attach(trainer)


def test_a_name_that_has_moved(trainer, monkeypatch):
    monkeypatch.delattr(trl.GRPOTrainer, "_generate_single_turn")
    with pytest.raises(RuntimeError, match="has no _generate_single_turn"):
        attach(trainer)


def test_a_rollout_that_passes_the_sampler_by_is_noticed(trainer):
    trainer._generate_single_turn = lambda prompts, *_: ([[1]] * len(prompts), None, None)
    attach(trainer)
    with pytest.raises(RuntimeError, match="generate 0 times"):
        trainer.train()
