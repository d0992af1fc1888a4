"""Tiny real trainers in TRL's default precision, over the byte-level tokenizer."""

import pytest

torch, trl = pytest.importorskip("torch"), pytest.importorskip("trl")

import datasets  # noqa: E402
import huggingface_hub.constants  # noqa: E402
import transformers  # noqa: E402

from tests.support.tiny_models import EOS, VOCAB_SIZE, tiny_tokenizer  # noqa: E402

# TRL reports each trainer that it makes. The Hub's library may have read the environment by now.
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True

PROMPTS = ["The ferry", "A good soup", "a"]
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
IDS = {"bos_token_id": None, "eos_token_id": EOS, "pad_token_id": EOS}


def causal_model(kind="llama", **settings):
    settings = {"vocab_size": VOCAB_SIZE, **SIZES, **IDS, **settings}
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **settings)
    )


def tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    return tokenizer


class Reward:
    """Rewards low ids, and notes each step's completions."""

    __name__ = "low_ids"

    def __init__(self):
        self.rollouts = {}

    def __call__(self, completion_ids, trainer_state, **_):
        self.rollouts.setdefault(trainer_state.global_step, []).extend(map(tuple, completion_ids))
        return [-sum(ids) / len(ids) / VOCAB_SIZE for ids in completion_ids]


def make_trainer(folder, kind="GRPO", model=None, parts=None, **settings):
    """With its rollouts in `.rollouts`. `parts` are more arguments of the trainer itself."""
    settings = {
        "max_steps": 2,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "num_generations": 4,
        "max_completion_length": 5,
        "learning_rate": 1e-2,
        "save_strategy": "no",
        "logging_steps": 1,
        "disable_tqdm": True,
        "report_to": "none",
        "use_cpu": True,
        "bf16": True,
        **settings,
    }
    reward, prompts = Reward(), datasets.Dataset.from_dict({"prompt": PROMPTS})
    parts = {"train_dataset": prompts, "eval_dataset": prompts, **(parts or {})}
    parts.setdefault("processing_class", tokenizer())
    model = causal_model() if model is None else model
    if settings.get("beta", kind == "RLOO") and "peft_config" not in parts:
        model.save_pretrained(folder / "model")  # TRL loads its reference model by name
        model = type(model).from_pretrained(folder / "model")
    args = getattr(trl, f"{kind}Config")(str(folder), **settings)
    trainer = getattr(trl, f"{kind}Trainer")(model, reward_funcs=reward, args=args, **parts)
    trainer.rollouts = reward.rollouts
    return trainer


def weights(trainer):
    return torch.cat([each.detach().flatten() for each in trainer.model.parameters()])


def train_soundly(trainer):
    before = weights(trainer)
    trainer.train()
    assert weights(trainer).isfinite().all() and not torch.equal(weights(trainer), before)
    norms = [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]
    assert len(norms) == trainer.args.max_steps and torch.tensor(norms).isfinite().all()


def forward_passes(trainer):
    """A list that gets the keywords and the result of each pass through TRL's fused head."""
    passes = []

    def note(module, args, kwargs, output):
        if kwargs.get("fused_lm_head"):
            passes.append((kwargs, output))

    trainer.model.register_forward_hook(note, with_kwargs=True)
    return passes
