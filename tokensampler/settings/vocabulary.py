"""What settings ask of a tokenizer of transformers, or of mlx-lm's wrapper around one."""

import functools
import re
from collections.abc import Sized
from typing import Any

from tokensampler.settings import values
from tokensampler.typing import Tokenizer


def eos_tokens(tokenizer: Tokenizer) -> tuple[int, ...]:
    """The tokenizer's end tokens, checked, since mlx-lm reads them unchecked from files."""
    ends: Any = getattr(tokenizer, "eos_token_ids", None)
    if not isinstance(ends, Sized):
        ends = [getattr(tokenizer, "eos_token_id", None)]
    return values.ids("eos_token_id", [end for end in ends if end is not None])


def vocab_size(tokenizer: Tokenizer) -> int:
    """The ids from here on have no text, though the model may have scores for them."""
    return max(_length(_ByIdentity(tokenizer)), *(token + 1 for token in eos_tokens(tokenizer)), 1)


def breaker_ids(tokenizer: Tokenizer, breakers: tuple[str, ...]) -> list[tuple[int, ...]]:
    """Every token whose text holds a breaker, and the ids that each breaker is encoded as."""
    encoded = (tuple(tokenizer.encode(text, add_special_tokens=False)) for text in breakers)
    return [*_holding(_ByIdentity(tokenizer), breakers), *filter(None, encoded)]


class _ByIdentity:
    """A tokenizer as a cache's key, by identity: not every one can be hashed."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def __hash__(self) -> int:
        return id(self.tokenizer)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and self.tokenizer is other.tokenizer


@functools.lru_cache(maxsize=1)
def _length(key: _ByIdentity) -> int:
    return len(key.tokenizer if isinstance(key.tokenizer, Sized) else key.tokenizer.get_vocab())


@functools.lru_cache(maxsize=1)
def _texts(key: _ByIdentity) -> list[str]:
    decode = key.tokenizer.decode
    return [decode([token]) for token in range(_length(key))]


@functools.lru_cache(maxsize=8)
def _holding(key: _ByIdentity, breakers: tuple[str, ...]) -> list[tuple[int]]:
    """In one pass, which finds a token once however many of the breakers it holds."""
    search = re.compile("|".join(map(re.escape, breakers))).search
    return [(token,) for token, text in enumerate(_texts(key)) if search(text)]
