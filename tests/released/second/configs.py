"""Cases for Sampler.from_generation_config."""

import json
import tempfile
from pathlib import Path

import transformers

import tokensampler as ts
from tests.released.answers import SECOND
from tests.released.second.generations import on_one_row

FEW = {"do_sample": True, "top_k": 4}
CONFIGS = {
    "greedy": {},
    "top-k's default": {"do_sample": True, "temperature": 3},
    "ties at top-k": FEW,
    "cuts": {"do_sample": True, "temperature": 2, "top_k": 0, "top_p": 0.6, "min_p": 0.3},
    "typical": {"do_sample": True, "typical_p": 0.3},
    "epsilon and eta": {"do_sample": True, "epsilon_cutoff": 0.022, "eta_cutoff": 0.2},
    "top-h": {"do_sample": True, "top_h": 0.4},
    "repetition": {"repetition_penalty": 1.05},
    "n-grams": {**FEW, "no_repeat_ngram_size": 1},
    "bias": {**FEW, "sequence_bias": [[[5], 5.0], [[131], -9.0]]},
    "our bias": {**FEW, "logit_bias": {6: 5.0}},
    "bad words": {**FEW, "bad_words_ids": [[30], [131], [232, 232]], "eos_token_id": 131},
    "suppressed": {**FEW, "suppress_tokens": [232], "begin_suppress_tokens": [30, 60, 131]},
    "min_new_tokens": {**FEW, "min_new_tokens": 5, "eos_token_id": [30, 131, 232]},
    "xtc": {**FEW, "xtc_probability": 0.5, "eos_token_id": 232},
    "our keywords": {"do_sample": True, "top_n_sigma": 0.1, "frequency_penalty": 0.2},
}


def tokens(config, **overrides):
    return on_one_row(ts.Sampler.from_generation_config(config, seed=7, **overrides))


@SECOND.case
def settings():
    return {name: tokens(config) for name, config in CONFIGS.items()}


@SECOND.case
def sources_and_overrides():
    config = {"do_sample": True, "temperature": 2.0, "top_p": 0.6, "repetition_penalty": 1.2}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "generation_config.json")
        file.write_text(json.dumps(config), encoding="utf-8")
        return {
            "sources": list(map(tokens, [folder, file, transformers.GenerationConfig(**config)])),
            "changed": tokens(folder, temperature=0.3, vocab_size=200),
            "off": tokens(folder, top_k=None, top_p=None),
            "greedy": tokens(folder, do_sample=False),
        }
