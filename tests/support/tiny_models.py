"""The benchmarks' tiny Llama, for testing the loops' contracts."""

from benchmarks.tiny_models import (  # noqa: F401
    CHAT_TEMPLATE,
    CONFIG,
    EOS,
    VOCAB_SIZE,
    save_tiny_llama,
    tiny_llama,
    tiny_tokenizer,
)


def tiny_mlx_lm(seed=0):
    """A model and a tokenizer, as `mlx_lm.load` gives them."""
    from mlx_lm.tokenizer_utils import BPEStreamingDetokenizer, TokenizerWrapper

    return tiny_llama(seed), TokenizerWrapper(tiny_tokenizer(), BPEStreamingDetokenizer)
