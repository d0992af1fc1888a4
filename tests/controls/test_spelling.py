import pickle

import pytest
from mlx_lm.tokenizer_utils import TokenizerWrapper
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.controls.vocabularies import Pieces, encoded, thinker, with_tokens
from tokensampler.controls.spelling import spelling_of


def test_a_byte_level_vocabulary_and_its_added_tokens():
    spelling = spelling_of(with_tokens("<think>", "日本 語"))
    assert spelling.tokens[:256] == tuple(bytes([byte]) for byte in range(256))
    assert spelling.tokens[256:] == (b"<end>", b"<think>", "日本 語".encode())
    assert spelling.special == {256}
    assert spelling[259] == spelling[-1] == b""


def test_sentencepiece_keeps_leading_spaces_and_parts_of_characters():
    pieces = ["<unk>", "▁", "a", "b", "▁a", "é", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    core = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core)
    spelling, text = spelling_of(tokenizer), "a bé 日\na"
    assert b"".join(spelling[token] for token in encoded(tokenizer, text)).decode() == " " + text


def test_a_tokenizer_that_can_only_encode_and_decode():
    assert spelling_of(Pieces(["x", " y", "é"])).tokens == (b"x", b" y", "é".encode())


def test_equal_spellings_are_one_object_until_a_token_is_added():
    tokenizer = thinker()
    spelling = spelling_of(tokenizer)
    assert spelling_of(TokenizerWrapper(thinker())) is spelling
    assert pickle.loads(pickle.dumps(spelling)) is spelling
    tokenizer.add_tokens(["new"])
    assert spelling_of(tokenizer).tokens == (*spelling.tokens, b"new")


@pytest.mark.parametrize("tokenizer", [None, "gpt2", 3])
def test_what_is_no_tokenizer_is_refused(tokenizer):
    with pytest.raises(TypeError, match="tokenizer must be"):
        spelling_of(tokenizer)
