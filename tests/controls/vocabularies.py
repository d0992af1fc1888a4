"""Small tokenizers of each kind."""

import numpy as np

from tests.support.tiny_models import tiny_tokenizer

START, END, CALL, CALL_END = range(257, 261)


def with_tokens(*added, special=()):
    """One id for each byte, 256 for the end, and then these."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(list(added))
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer


def thinker():
    return with_tokens("<think>", "</think>", "<tool_call>", "</tool_call>")


def encoded(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


class Pieces:
    """No more than a `typing.Tokenizer`: these texts, of which it encodes the longest first."""

    def __init__(self, pieces):
        self.pieces = list(pieces)

    def encode(self, text, *, add_special_tokens):
        ids = []
        while text:
            piece = max((piece for piece in self.pieces if text.startswith(piece)), key=len)
            ids.append(self.pieces.index(piece))
            text = text[len(piece) :]
        return ids

    def decode(self, ids):
        return "".join(self.pieces[token] for token in ids)


def allowed(controls, size):
    """The ids that the chain may draw next."""
    words, forced = controls.allowed(None, size)
    if forced is not None or words is None:
        return list(range(size)) if forced is None else [forced]
    return np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little")[:size]).tolist()
