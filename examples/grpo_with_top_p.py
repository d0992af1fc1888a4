"""TRL's GRPOTrainer learns from the same top-p distribution that it sampled, and resumes exactly.

Needs the trl extra. The model is tiny and random, and is rewarded for long completions.
"""

import os
import tempfile

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # TRL would report this run to the Hub

import torch
from datasets import Dataset
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import GRPOConfig, GRPOTrainer

from tokensampler.trl import attach

tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, initializer_range=0.6, **sizes)


def train(folder, checkpoint=None):
    """Four steps in bfloat16, TRL's default, two on each batch. Gives the rollouts by step."""
    rollouts = {}

    def length(completions, trainer_state, **_):
        rollouts[trainer_state.global_step] = completions
        return [float(len(text)) for text in completions]

    torch.manual_seed(0)
    trainer = GRPOTrainer(
        LlamaForCausalLM(config),
        reward_funcs=length,
        processing_class=tokenizer,
        train_dataset=Dataset.from_dict({"prompt": ["The ferry", "To make a good soup, first"]}),
        args=GRPOConfig(
            folder,
            temperature=0.8,
            top_k=512,
            top_p=0.9,
            num_iterations=2,
            max_steps=4,
            save_steps=2,
            per_device_train_batch_size=4,
            num_generations=4,
            max_completion_length=6,
            use_cpu=True,
        ),
    )
    attach(trainer)
    trainer.train(checkpoint)
    assert trainer.model.lm_head.weight.isfinite().all()
    return rollouts


with tempfile.TemporaryDirectory() as folder:
    unbroken = train(folder)
    resumed = train(folder, os.path.join(folder, "checkpoint-2"))

print("At step 2, the unbroken run wrote:", unbroken[2])
print("The run that resumed there wrote: ", resumed[2])
assert resumed[2] == unbroken[2] != unbroken[0]
