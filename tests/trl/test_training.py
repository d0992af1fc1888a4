"""Real, tiny trainings with the sampler attached."""

import copy
import functools
import warnings

import pytest

import tokensampler as ts
from tests.ranks.launch import on_two_ranks
from tests.trl.trainers import (
    IDS,
    PROMPTS,
    SIZES,
    causal_model,
    datasets,
    forward_passes,
    make_trainer,
    tokenizer,
    torch,
    train_soundly,
    transformers,
    weights,
)
from tokensampler import hf
from tokensampler.trl import attach

pytestmark = pytest.mark.slow


def assert_scored_under_kept(passes, most):
    assert passes
    for inputs, output in passes:
        scored, kept = inputs["labels"] >= 0, inputs["support_ids"]
        assert (kept == inputs["labels"][..., None]).any(dim=-1)[scored].all()
        assert kept.shape[-1] <= most and output.log_probs.isfinite().all()


def test_forty_steps_in_bfloat16_stay_finite_and_learn(tmp_path):
    settings = {"beta": 0.04, "num_iterations": 2, "importance_sampling_level": "sequence"}
    trainer = make_trainer(tmp_path, top_p=0.9, max_steps=40, loss_type="grpo", **settings)
    attach(trainer)
    passes = forward_passes(trainer)
    train_soundly(trainer)
    assert_scored_under_kept(passes, 200)
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    assert sum(rewards[-5:]) > sum(rewards[:5])


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_update_scores_what_the_rollout_sampled(tmp_path, kind):
    dropouts = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0} if kind == "gpt2" else {}
    model = causal_model(kind, **dropouts)
    trainer = make_trainer(tmp_path, model=model, temperature=0.7, max_steps=1, bf16=False)
    sampler = ts.Sampler(temperature=0.7, top_k=9, top_p=0.9, no_repeat_ngram_size=1)
    attach(trainer, sampler)
    model, passes = copy.deepcopy(model), forward_passes(trainer)
    train_soundly(trainer)
    ((inputs, output),) = passes
    ids, labels = inputs["input_ids"], inputs["labels"][:, -5:]
    scores = type(model).forward(model, ids).logits[:, -6:-1]
    expected = sampler.score(scores, labels, prompt=ids[:, :-5]).logprob
    torch.testing.assert_close(output.log_probs[:, -5:], expected, atol=1e-4, rtol=0)


def test_rollouts_that_end_at_a_token_of_the_users(tmp_path):
    trainer = make_trainer(tmp_path, generation_kwargs={"eos_token_id": ord(".")})
    attach(trainer, ts.Sampler(allowed_tokens=[*b"abc."], logit_bias={ord("c"): -torch.inf}))
    passes = forward_passes(trainer)
    train_soundly(trainer)
    assert_scored_under_kept(passes, 3)
    assert any(ord(".") in ids[:-1] for step in trainer.rollouts.values() for ids in step)


def test_with_no_cut_there_is_no_mask(tmp_path):
    trainer = make_trainer(tmp_path, temperature=0.7, max_steps=1)
    attach(trainer)
    passes = forward_passes(trainer)
    train_soundly(trainer)
    assert passes and not any("support_ids" in inputs for inputs, _ in passes)
    assert "generate" not in vars(trainer.model)


def test_rloo_takes_its_rollouts_from_the_sampler(tmp_path):
    trainer = make_trainer(tmp_path, "RLOO")
    attach(trainer, ts.Sampler(allowed_tokens=[*b"abcdefgh"], top_p=0.9))
    train_soundly(trainer)
    written = {token for step in trainer.rollouts.values() for ids in step for token in ids}
    assert len(written) > 1 and written <= {*b"abcdefgh"}


def test_lora(tmp_path):
    lora = pytest.importorskip("peft").LoraConfig(r=2, task_type="CAUSAL_LM")
    trainer = make_trainer(tmp_path, parts={"peft_config": lora}, top_k=5, beta=0.04)
    attach(trainer)
    passes = forward_passes(trainer)
    train_soundly(trainer)
    assert_scored_under_kept(passes, 8)  # transformers' top-k keeps ties


def test_a_mixture_of_experts(tmp_path):
    experts = {"num_local_experts": 4, "output_router_logits": True}
    trainer = make_trainer(tmp_path, model=causal_model("mixtral", **experts), top_k=5)
    attach(trainer)
    passes = forward_passes(trainer)
    train_soundly(trainer)
    assert_scored_under_kept(passes, 8)
    assert all(output.aux_loss > 0 for _, output in passes)


def test_a_vision_model_sees_its_images(tmp_path):
    from PIL import Image

    text = tokenizer()
    text.add_special_tokens({"additional_special_tokens": ["<image>"]})
    template = (
        "{% for part in messages[0].content %}{{ part.get('text') or '<image>' }}{% endfor %}"
    )
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    processor = transformers.LlavaProcessor(
        images, text, patch_size=4, chat_template=template, num_additional_image_tokens=1,
        vision_feature_select_strategy="default",
    )  # fmt: skip
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**SIZES, image_size=8, patch_size=4),
        text_config=transformers.LlamaConfig(vocab_size=len(text), **SIZES, **IDS),
        image_token_id=len(text) - 1,
        vision_feature_layer=-1,
    )

    def rollouts(colour):
        rows = {"prompt": [[{"role": "user", "content": "What is it?"}]]}
        rows["image"] = [Image.new("RGB", (8, 8), colour)]
        parts = {"processing_class": processor, "train_dataset": datasets.Dataset.from_dict(rows)}
        torch.manual_seed(0)
        model = transformers.LlavaForConditionalGeneration(config)
        trainer = make_trainer(tmp_path, model=model, parts=parts, top_k=5, max_steps=1)
        attach(trainer)
        passes = forward_passes(trainer)
        train_soundly(trainer)
        assert_scored_under_kept(passes, 8)
        assert all("pixel_values" in inputs for inputs, _ in passes)
        return trainer.rollouts

    assert rollouts("red") != rollouts("blue")


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_a_resumed_run_is_the_uninterrupted_one(tmp_path, kind):
    """Each step generates twice, and only the first run evaluates before it goes on."""

    # Once resumed, TRL shuffles a later epoch as it did the first.
    one_epoch = datasets.Dataset.from_dict({"prompt": PROMPTS * 3})

    def trainer(**settings):
        twice = {"gradient_accumulation_steps": 2, "steps_per_generation": 1}
        settings |= {"top_p": 0.9, "max_steps": 4, "beta": 0.0, **twice}
        made = make_trainer(tmp_path, kind, parts={"train_dataset": one_epoch}, **settings)
        attach(made)
        return made

    whole = trainer(save_strategy="steps", save_steps=2, eval_strategy="steps", eval_steps=2)
    whole.train()
    resumed = trainer()
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert resumed.rollouts == {step: whole.rollouts[step][-8:] for step in (2, 3)}
    assert torch.equal(weights(resumed), weights(whole))


def test_a_prompt_gets_new_samples_at_each_step_and_for_each_seed(tmp_path):
    def rollouts(sampler=None, **settings):
        parts = {"train_dataset": datasets.Dataset.from_dict({"prompt": ["a"] * 4})}
        twice = {"gradient_accumulation_steps": 2, "steps_per_generation": 1}
        trainer = make_trainer(tmp_path, parts=parts, learning_rate=0, **twice, **settings)
        attach(trainer, ts.Sampler(allowed_tokens=[1]))  # which the next call replaces
        attach(trainer, sampler)
        trainer.train()
        return [*trainer.rollouts[0], *trainer.rollouts[1]]

    first = rollouts(seed=1)
    assert len(set(first)) == 16 and set(first).isdisjoint(rollouts(seed=2))
    assert rollouts(ts.Sampler(seed=1), seed=2) == first


def test_two_ranks_write_different_rollouts_and_keep_one_model(tmp_path):
    (first, own), (second, other) = on_two_ranks("tests.trl.rank", tmp_path)
    assert len({*first[0], *second[0]}) == 8 and torch.equal(own, other)


def test_a_wide_set_of_kept_ids_is_warned_of_once(tmp_path):
    def warnings_with(**cuts):
        model = causal_model(vocab_size=20_000, initializer_range=0.02)
        trainer = make_trainer(tmp_path, model=model, max_completion_length=2, **cuts)
        attach(trainer)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.train()
        return [str(each.message) for each in caught if "TRL pads" in str(each.message)]

    (message,) = warnings_with(top_p=0.9)
    assert "MiB" in message and "top_k" in message
    assert not warnings_with(top_p=0.9, top_k=512)


def test_a_program_that_copied_the_old_recipe_still_runs(tmp_path):
    model, sampler = causal_model().double(), ts.Sampler(temperature=0.8, top_p=0.9, seed=1)
    trainer = make_trainer(tmp_path, model=model, bf16=False)

    def log_probs(model, ids, mask, n, **_):
        scores = model(ids, mask).logits[:, -n - 1 : -1]
        scored = sampler.score(scores, ids.where(mask > 0, -1)[:, -n:])
        return scored.logprob, scored.entropy, None

    trainer._get_per_token_logps_and_entropies = log_probs
    model.generate = functools.partial(hf.generate, copy.copy(model), sampler, by_prompt=True)
    train_soundly(trainer)
    assert set(trainer.rollouts[0]).isdisjoint(trainer.rollouts[1])
    with pytest.raises(RuntimeError, match="none of their private methods replaced"):
        attach(trainer)
