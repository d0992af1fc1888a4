"""A seed gives the same text alone and in a batch, on a real model through mlx-lm."""

import mlx.core as mx
import mlx_lm

import tokensampler as ts
from tokensampler.mlx_lm import batch_generate, generation_kwargs

model, tokenizer = mlx_lm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
model.set_dtype(mx.float32)  # in half precision, a batch can round the scores differently
sampler = ts.Sampler(temperature=0.9, top_p=0.95, repetition_penalty=1.1)

alone = mlx_lm.generate(
    model, tokenizer, "My cat", max_tokens=4, **generation_kwargs(sampler, seed=1)
)
batch = batch_generate(model, tokenizer, ["The sea", "My cat"], sampler, seeds=[2, 1], max_tokens=4)

print(f"alone:      {alone.strip()!r}")
print(f"in a batch: {batch.texts[1].strip()!r}")
assert alone.strip() == batch.texts[1].strip()
