"""Find the first position at which two seeded runs part, and see why.

One run is of a tiny random Llama, and the other of a copy with its weights rounded to bfloat16.
"""

import copy

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import tokensampler as ts

PROMPT, LENGTH = [1, 2, 3], 200

torch.manual_seed(0)
torch.set_grad_enabled(False)
sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
config = LlamaConfig(vocab_size=200, num_hidden_layers=1, initializer_range=0.5, **sizes)
exact = LlamaForCausalLM(config).double()
rounded = copy.deepcopy(exact).bfloat16().double()
sampler = ts.Sampler(temperature=0.8, top_p=0.9, seed=1)


def scores(model, tokens):
    """[len(tokens) + 1, V]: row t scores position t."""
    return model(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 :]


def run(model):
    generation = sampler.start(PROMPT)
    while generation.position < LENGTH:
        generation.step(scores(model, generation.tokens)[-1])
    return generation.tokens


tokens = run(exact)

# The glue: ask what the seed draws from the other model's scores, all along the first run's text.
drawn = sampler.score(scores(rounded, tokens)[:-1], tokens, prompt=PROMPT).drawn.tolist()
t = next(t for t in range(LENGTH) if drawn[t] != tokens[t])
for model in exact, rounded:
    print(sampler.start(PROMPT, generated=tokens[:t]).explain(scores(model, tokens)[t]), "\n")

print(f"The runs part at position {t}, with tokens {tokens[t]} and {drawn[t]}.")
assert run(rounded)[: t + 1] == [*tokens[:t], drawn[t]]
