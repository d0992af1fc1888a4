"""Two steps of TRL's GRPOTrainer, which learns from the same top-p distribution that it sampled.

Needs `pip install trl`. The model is tiny and random, and is rewarded for long completions.
"""

import copy
import functools
import os
import tempfile

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # TRL would report this run to the Hub

import torch
from datasets import Dataset
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import GRPOConfig, GRPOTrainer

import tokensampler as ts
from tokensampler import hf

tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
torch.manual_seed(0)
sizes = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.6, **sizes))
model = model.double()  # in lower precision, a cache can shift a model's own scores
sampler = ts.Sampler(temperature=0.8, top_p=0.9, seed=1)


def length(completions, **_):
    return [float(len(text)) for text in completions]


folder = tempfile.TemporaryDirectory()
trainer = GRPOTrainer(
    model,
    reward_funcs=length,
    processing_class=tokenizer,
    train_dataset=Dataset.from_dict({"prompt": ["The ferry", "To make a good soup, first"]}),
    args=GRPOConfig(
        folder.name,
        max_steps=2,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=6,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
    ),
)


# The glue: the sampler writes the rollouts, and scores them with a gradient.
def log_probs(model, ids, mask, n, **_):
    scored = sampler.score(model(ids, mask).logits[:, -n - 1 : -1], ids.where(mask > 0, -1)[:, -n:])
    return scored.logprob, scored.entropy, None


trainer._get_per_token_logps_and_entropies = log_probs
model.generate = functools.partial(hf.generate, copy.copy(model), sampler, by_prompt=True)

# The rest only checks: it sets what each draw reported beside what the trainer then computed.
generate, reported, rollouts, errors = model.generate, {}, [], []


def generate_and_note(**inputs):
    output = generate(**inputs, return_dict_in_generate=True, output_scores=True)
    logprobs = model.compute_transition_scores(output.sequences, output.scores)
    rollouts.append({tuple(ids) for ids in output.sequences.tolist()})
    reported.update(zip(map(tuple, output.sequences.tolist()), logprobs, strict=True))
    return output.sequences


def log_probs_and_compare(model, ids, mask, n, **kwargs):
    result = log_probs(model, ids, mask, n, **kwargs)
    ratios = (
        result[0].detach() - torch.stack([reported[tuple(row)] for row in ids.tolist()])
    ).exp()
    errors.append((ratios - 1)[mask[:, -n:] > 0].abs().max().item())
    return result


model.generate = generate_and_note
trainer._get_per_token_logps_and_entropies = log_probs_and_compare
before = model.lm_head.weight.detach().clone()
with folder:
    trainer.train()

print("Largest distance of an importance ratio from 1, at each step:", errors)
print("Rollouts that both steps share:", len(rollouts[0] & rollouts[1]))
assert len(errors) == 2 and max(errors) < 1e-4
assert not rollouts[0] & rollouts[1]
assert model.lm_head.weight.isfinite().all() and not torch.equal(model.lm_head.weight, before)
