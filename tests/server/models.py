"""Tiny models for the server: random ones, and ones whose scores a test can tell by eye."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models import llama

from tests.support.tiny_models import (
    CHAT_TEMPLATE,
    CONFIG,
    EOS,
    VOCAB_SIZE,
    save_tiny_llama,
    tiny_llama,
    tiny_tokenizer,
)

A, B, C = b"abc"
NAN_TOKEN, PADDED_SIZE = 0x7F, 300

# The agent's tokens, from id 257 on. mlx-lm tells its tool format from the template's comment.
CALL_HEAD = '{"name": "weather", "arguments": '
AGENT_TOKENS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>"),
    *(CALL_HEAD, '{"city": "Oslo"}}', '{"city": "Bergen"}}', "ab"),
]
THINK, END_THINK, CALL, END_CALL, HEAD, OSLO, BERGEN, AB = range(EOS + 1, EOS + 9)
AGENT_TEMPLATE = (
    "{# <tool_call> tool_call.name #}"
    "{% for tool in tools or [] %}{{ tool.function.name }}\n{% endfor %}"
    + CHAT_TEMPLATE
    + "{% if add_generation_prompt and open_thinking %}<think>{% endif %}"
)
IMAGE_TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{{ part.text or '<|patch|>' }}{% endfor %}"
    "{% endif %}{% endfor %}:"
)


def _save(folder, model, config, tokenizer):
    folder.mkdir(parents=True)
    model.save_weights(str(folder / "model.safetensors"))
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    tokenizer.save_pretrained(folder)
    return str(folder)


def _lookup(folder, embeddings, head, tokenizer):
    """A Llama whose layer adds nothing, so that its scores depend on the last token alone."""
    size, width = embeddings.shape
    config = {**CONFIG, "vocab_size": size, "hidden_size": width, "rms_norm_eps": 1e-12}
    model = llama.Model(llama.ModelArgs.from_dict(config))
    for layer in model.layers:
        layer.self_attn.o_proj.weight *= 0
        layer.mlp.down_proj.weight *= 0
    model.model.embed_tokens.weight = mx.array(embeddings, mx.float32)
    model.lm_head.weight = mx.array(head, mx.float32)
    return _save(folder, model, config, tokenizer)


def constant(folder, scores, others=-30.0):
    """A model with these scores after any context."""
    row = np.full(VOCAB_SIZE, others)
    row[list(scores)] = list(scores.values())
    head = np.repeat(row[:, None] / 32, 32, axis=1)
    return _lookup(folder, np.ones((VOCAB_SIZE, 32)), head, tiny_tokenizer())


def agent(folder):
    """After a colon it thinks in x and y. Then it writes a, b and c, or calls a tool."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(AGENT_TOKENS)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.chat_template = AGENT_TEMPLATE
    x, y = b"xy"
    thought, answer = {x: 1, y: 1, END_THINK: 0.5}, {A: 1, B: 1, C: 1, AB: 0.5, EOS: 0.5}
    follows = {
        ord(":"): {THINK: 0},
        **{THINK: {x: 0, y: 0}, x: thought, y: thought, END_THINK: {A: 0, CALL: 0.5}},
        **dict.fromkeys([A, B, C, AB], answer),
        **{CALL: {HEAD: 0}, HEAD: {OSLO: 0.1, BERGEN: 0}, END_CALL: {EOS: 0.1, CALL: 0}},
        **{OSLO: {END_CALL: 0}, BERGEN: {END_CALL: 0}},
    }
    width = 16
    embeddings, head = np.zeros((len(tokenizer), width)), np.full((len(tokenizer), width), -30.0)
    embeddings[:, -1] = 1
    head[list(b'"}]'), :] = -20  # so that a string or a list that a grammar opens soon ends
    for column, (token, scores) in enumerate(follows.items()):
        embeddings[token] = np.eye(width)[column]
        head[list(scores), column] = list(scores.values())
    return _lookup(folder, embeddings, head / np.sqrt(width), tokenizer)


def padded_llama():
    """It has ids that the tokenizer lacks, and one token turns all later scores to NaN."""
    model = tiny_llama(vocab_size=PADDED_SIZE)
    model.model.embed_tokens.weight[NAN_TOKEN] = mx.nan
    return model


def drafter(folder):
    """It agrees with `tiny_llama()` some of the time."""
    model = tiny_llama()
    model.lm_head.weight += 0.3 * tiny_llama(seed=1).lm_head.weight
    return save_tiny_llama(folder, model)


def wide(folder):
    """Its heads are wide enough for a quantised cache."""
    config = {**CONFIG, "vocab_size": VOCAB_SIZE, "hidden_size": 64}
    model = llama.Model(llama.ModelArgs.from_dict(config))
    generator = np.random.default_rng(2)
    matrices = [(name, w.shape) for name, w in tree_flatten(model.parameters()) if w.ndim == 2]
    weights = [(name, generator.normal(0, 0.25, shape)) for name, shape in sorted(matrices)]
    model.load_weights([(name, mx.array(w, mx.float32)) for name, w in weights], strict=False)
    return _save(folder, model, config, tiny_tokenizer())


def adapter(folder):
    """A LoRA adapter for `tiny_llama()`."""
    folder.mkdir(parents=True)
    lora = {"rank": 2, "scale": 1.0, "dropout": 0.0, "keys": ["mlp.down_proj"]}
    config = {"num_layers": 1, "lora_parameters": lora}
    (folder / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8")
    a, b = np.random.default_rng(3).normal(0, 0.5, (2, 32, 2)).astype(np.float32)
    name = "model.layers.0.mlp.down_proj.lora_"
    weights = {name + "a": mx.array(a), name + "b": mx.array(b.T.copy())}
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    return str(folder)


def seeing(folder):
    """It takes images, through mlx-lm's processor, and needs --trust-remote-code."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<|patch|>", "<|image_start|>", "<|image_end|>"])
    tokenizer.chat_template = IMAGE_TEMPLATE
    config = {**CONFIG, "vocab_size": len(tokenizer), "model_file": "seeing_model.py"}
    config |= {"processor_type": "muse_spark", "vision_config": {"patch_size": 2}}
    saved = _save(folder, tiny_llama(vocab_size=len(tokenizer)), config, tokenizer)
    shutil.copy(Path(__file__).with_name("seeing_model.py"), folder)
    return saved


def save_all(root):
    """The folder of each model, by name."""
    root = Path(root)
    return {
        "random": save_tiny_llama(root / "random"),
        "padded": save_tiny_llama(root / "padded", padded_llama()),
        "drafter": drafter(root / "drafter"),
        "adapter": adapter(root / "adapter"),
        "wide": wide(root / "wide"),
        "seeing": seeing(root / "seeing"),
        "agent": agent(root / "agent"),
        "abc": constant(root / "abc", {A: 3, B: 2, C: 1}),
        "two": constant(root / "two", {A: 1, B: 0}, others=-np.inf),
    }
