"""A tiny random mlx-lm Llama with a byte-level tokenizer. The tests use it too."""

import json
from pathlib import Path

import numpy as np

EOS = 256  # ids below it are bytes
VOCAB_SIZE = 257
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
CONFIG = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "eos_token_id": EOS,
}


def tiny_llama(seed=0, vocab_size=VOCAB_SIZE):
    """A float32 model whose scores depend on the context and have a standard deviation near 2.

    The weights come from NumPy, so that MLX's global generator is left alone.
    """
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from mlx_lm.models import llama

    model = llama.Model(llama.ModelArgs.from_dict({**CONFIG, "vocab_size": vocab_size}))
    generator = np.random.default_rng(seed)
    weights = []
    for name, weight in sorted(tree_flatten(model.parameters()), key=lambda item: item[0]):
        if weight.ndim == 2:
            scale = (2 if name.startswith("lm_head") else 1) / np.sqrt(weight.shape[1])
            weight = mx.array(generator.normal(0, scale, weight.shape).astype(np.float32))
        weights.append((name, weight))
    model.load_weights(weights)
    mx.eval(model.parameters())
    return model


def tiny_tokenizer():
    """A transformers tokenizer with a chat template: one id for each byte, and `EOS`."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    # Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 on.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) > 255)
    letters = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    core = Tokenizer(models.BPE({letter: byte for byte, letter in enumerate(letters)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", chat_template=CHAT_TEMPLATE
    )


def save_tiny_llama(folder, model=None):
    """Write a folder that `mlx_lm.load` and `--model` take, and return its path as a string."""
    model = tiny_llama() if model is None else model
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    model.save_weights(str(folder / "model.safetensors"))
    config = {**CONFIG, "vocab_size": model.args.vocab_size}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)
