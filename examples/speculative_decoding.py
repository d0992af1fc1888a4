"""Speculative decoding on Generation.verify, with and without rejection sampling.

The target is a tiny random Llama, and the draft model is a noisy copy of it. To stay short, they
read the whole text on each call. A real loop would trim its caches to the tokens accepted.
"""

import copy

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import tokensampler as ts

PROMPT, LENGTH, K = [1, 2, 3], 60, 3  # K tokens are drafted at a time

torch.manual_seed(0)
torch.set_grad_enabled(False)
sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
config = LlamaConfig(vocab_size=200, num_hidden_layers=1, initializer_range=0.3, **sizes)
target = LlamaForCausalLM(config).double()  # in lower precision, the length can shift the scores
draft = copy.deepcopy(target)
draft.lm_head.weight += 0.07 * torch.randn_like(draft.lm_head.weight)
sampler = ts.Sampler(temperature=0.8, top_p=0.95, repetition_penalty=1.1, seed=1)


def scores(model, generation):
    """[length, V]: row i scores the token that follows token i."""
    return model(torch.tensor([generation.prompt + generation.tokens])).logits[0]


def one_round(generation, rejection):
    """The glue: draft K tokens on a fork, then verify them in one call of the target."""
    ahead, q = generation.fork(), torch.empty(K, config.vocab_size, dtype=torch.float64)
    for row in q:  # keep the scores that each token is drafted from
        ahead.step(row.copy_(scores(draft, ahead)[-1]))
    p = scores(target, ahead)[-K - 1 :]
    generation.verify(ahead.tokens[-K:], p, draft_scores=q if rejection else None)


def speculate(rejection):
    generation, rounds = sampler.start(PROMPT), 0
    while generation.position < LENGTH:
        one_round(generation, rejection)
        rounds += 1
    print(f"rejection={rejection}: {generation.position} tokens in {rounds} calls of the target")
    assert rounds < LENGTH / 2
    return generation.tokens[:LENGTH]


plain = sampler.start(PROMPT)
while plain.position < LENGTH:
    plain.step(scores(target, plain)[-1])

assert speculate(rejection=False) == plain.tokens
assert speculate(rejection=True) != plain.tokens  # another sample of the same distribution
