"""Tiny random transformers models over the byte-level tokenizer."""

import pytest

from tests.hf.models import tiny_model
from tests.support.tiny_models import EOS, VOCAB_SIZE, tiny_tokenizer


@pytest.fixture
def model():
    return tiny_model()


@pytest.fixture
def t5():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.T5Config(
        vocab_size=VOCAB_SIZE,
        d_model=32,
        d_kv=8,
        d_ff=32,
        num_layers=1,
        num_heads=2,
        eos_token_id=None,
        pad_token_id=EOS,
        decoder_start_token_id=EOS,
    )
    torch.manual_seed(0)
    return transformers.T5ForConditionalGeneration(config).double().eval()


@pytest.fixture(scope="session")
def tokenizer():
    pytest.importorskip("transformers")
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    tokenizer.model_input_names = ["input_ids", "attention_mask"]  # as in transformers 5
    return tokenizer


@pytest.fixture
def encode(tokenizer):
    return lambda *texts: tokenizer(list(texts), padding=True, return_tensors="pt")
