"""Cases for `tokensampler generate` and `tokensampler serve`."""

import contextlib
import io
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

from tests.mlx_lm.servers import serving
from tests.released.answers import case
from tests.support.tiny_models import save_tiny_llama

FIELDS = {
    "defaults": {},
    "greedy": {"temperature": 0},
    "cuts": {"temperature": 1.3, "top_k": 20, "top_p": 0.8, "min_p": 0.1},
    "more cuts": {"top_n_sigma": 2, "typical_p": 0.7, "dynatemp_range": 0.5},
    "penalties": {"repetition_penalty": 3, "frequency_penalty": -1, "repetition_context_size": 8},
    "dry and bias": {"dry_multiplier": 2, "dry_allowed_length": 1, "logit_bias": {"101": 6}},
    "xtc": {"xtc_probability": 0.5, "xtc_threshold": 0.05, "allowed_tokens": list(range(97, 123))},
    "mirostat": {"mirostat": 2, "mirostat_tau": 3},
}


def run(*arguments):
    """What `python -m tokensampler` prints. It must succeed."""
    output = io.StringIO()
    with mock.patch.object(sys, "argv", ["tokensampler", *arguments]):
        try:
            with contextlib.redirect_stdout(output):
                runpy.run_module("tokensampler", run_name="__main__")
        except SystemExit as stop:
            assert not stop.code
    return output.getvalue()


def visible(text):
    """The model writes random bytes. Those that are visible ASCII read the same in any decoder."""
    return "".join(letter for letter in text if "!" <= letter <= "~")


@case
def generate():
    flags = ["--seed=3", "--seed=4 --temp=1.5 --top-k=20", "--seed=5 --top-p=0.8 --min-p=0.1"]
    with tempfile.TemporaryDirectory() as folder:
        command = ["generate", "hello", "--model", save_tiny_llama(folder), "--max-tokens=40"]
        return {each: visible(run(*command, *each.split())) for each in flags}


@case
def serve():
    texts = {}
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--model", save_tiny_llama(folder), "--temp", "0.9", "--max-tokens", "32"]
        with serving(Path(folder), *flags) as server:
            for seed, (name, fields) in enumerate(FIELDS.items()):
                texts[name] = server.text("The ferry left", seed=seed, **fields)
                chat = server.client.chat.completions.create(
                    model="default_model",
                    messages=[{"role": "user", "content": "hello"}],
                    seed=seed,
                    extra_body=fields,
                )
                texts[f"chat, {name}"] = chat.choices[0].message.content
            texts["streamed"] = server.text("A soup", stream=True, seed=2**64 - 1)
    return {name: visible(text) for name, text in texts.items()}
