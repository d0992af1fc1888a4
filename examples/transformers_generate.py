"""Seeded text from transformers: a prompt gets the same text alone and in a padded batch."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, NoRepeatNGramLogitsProcessor

import tokensampler as ts
from tokensampler import hf

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
no_repeats = hf.wrap(NoRepeatNGramLogitsProcessor(3))
sampler = ts.Sampler(stages=[no_repeats, ts.Temperature(0.8), ts.TopP(0.9)])


def complete(prompts, seeds):
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    output = hf.generate(model, sampler, **inputs, seeds=seeds, max_new_tokens=12)
    return tokenizer.batch_decode(output, skip_special_tokens=True)


batch = complete(["The ferry", "To make a good soup, first"], seeds=[1, 2])
alone = complete(["The ferry"], seeds=[1])
print("In a batch:", *map(repr, batch), sep="\n  ")
print("Alone:", *map(repr, alone), sep="\n  ")
