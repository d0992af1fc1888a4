"""Cases for the flags that `tokensampler generate` gained."""

import json
import tempfile
from pathlib import Path

from tests.released.answers import SECOND
from tests.released.commands import run, visible
from tests.released.second.fields import BIAS, PROMPT
from tests.released.second.grammars import SCHEMA
from tests.server.models import agent
from tests.support.tiny_models import save_tiny_llama

# `generate` and `serve` read these alike. They differ where do_sample or top_k is left out.
CONFIG = {
    **{"do_sample": True, "temperature": 1.5, "top_k": 12, "top_p": 0.9},
    **{"repetition_penalty": 1.3, "max_new_tokens": 30, "eos_token_id": 256},
    **{"sequence_bias": [[[letter], 5.0] for letter in b"abcde"], "suppress_tokens": [98, 256]},
    **{"bad_words_ids": [[99, 99], [100, 97]]},
}
FLAGS = [
    "",
    "--system=brief",
    "--temperature=3 --top-p=0.6 --top-k=30",
    "--temperature=3 --top-p=0.6 --top-k=30 --order=mlx-lm",
    "--temp=2 --typical-p=0.5 --min-tokens-to-keep=3",
    "--temp=2 --epsilon-cutoff=0.02 --eta-cutoff=0.1",
    "--temp=2 --top-h=0.5 --top-n-sigma=1.5",
    "--xtc-probability=0.7 --xtc-threshold=0.02",
    "--repetition-penalty=1.5 --presence-penalty=1 --penalty-window=3",
    "--frequency-penalty=1 --no-penalize-prompt",
    "--banned-tokens=97,98 --banned-sequences=[[99,99],[100,101]] --vocab-size=120",
    "--allowed-tokens=97,98,99,120,121 --no-repeat-ngram-size=3",
    '--min-tokens=9 --logit-bias={"256":30,"97":5,"98":5}',
]


def save_with_config(folder):
    model = save_tiny_llama(folder)
    Path(model, "generation_config.json").write_text(json.dumps(CONFIG), encoding="utf-8")
    return model


def generate(model, *flags):
    return visible(run("generate", PROMPT, "--model", model, "--seed=7", *flags))


@SECOND.case
def sampler_flags():
    with tempfile.TemporaryDirectory() as folder:
        common = save_tiny_llama(folder), "--max-tokens=20", f"--logit-bias={json.dumps(BIAS)}"
        return {flags: generate(*common, *flags.split()) for flags in FLAGS}


@SECOND.case
def the_models_defaults():
    with tempfile.TemporaryDirectory() as folder:
        common = save_with_config(folder), "--defaults=model"
        changes = "", "--temp=0.5", "--top-k=3 --max-tokens=9", "--presence-penalty=2"
        return {flags: generate(*common, *flags.split()) for flags in changes}


@SECOND.case
def schema_and_thinking():
    with tempfile.TemporaryDirectory() as folder:
        schema, thinker = Path(folder, "schema.json"), agent(Path(folder, "agent"))
        schema.write_text(json.dumps(SCHEMA), encoding="utf-8")
        return {
            "schema": generate(save_tiny_llama(Path(folder, "random")), f"--json-schema={schema}"),
            "schema after a thought": generate(thinker, f"--json-schema={schema}"),
            "budget": generate(thinker, "--thinking-budget=2", '--logit-bias={"258":-9,"259":-9}'),
        }
