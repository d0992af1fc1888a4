"""What settings ask of a tokenizer of transformers, or of mlx-lm's wrapper around one."""

import functools
import re
from collections.abc import Sized
from typing import Any

from tokensampler.settings import values
from tokensampler.typing import Tokenizer


def eos_tokens(tokenizer: Tokenizer) -> tuple[int, ...]:
    """mlx-lm takes them from the model's files unchecked."""
    ends: Any = getattr(tokenizer, "eos_token_ids", None)
    if not isinstance(ends, Sized):
        ends = [getattr(tokenizer, "eos_token_id", None)]
    return values.ids("eos_token_id", [end for end in ends if end is not None])


@functools.lru_cache(maxsize=1)
def vocab_size(tokenizer: Tokenizer) -> int:
    """The ids from here on have no text, though the model may have scores for them."""
    return max(_length(tokenizer), *(token + 1 for token in eos_tokens(tokenizer)), 1)


@functools.lru_cache(maxsize=8)
def breaker_ids(tokenizer: Tokenizer, breakers: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
    """Every token whose text holds a breaker, and the ids that each breaker is encoded as."""
    search = re.compile("|".join(map(re.escape, breakers))).search
    holding = ((token,) for token, text in enumerate(_token_texts(tokenizer)) if search(text))
    encoded = (tuple(tokenizer.encode(text, add_special_tokens=False)) for text in breakers)
    return (*holding, *filter(None, encoded))


@functools.lru_cache(maxsize=1)
def _token_texts(tokenizer: Tokenizer) -> list[str]:
    return [tokenizer.decode([token]) for token in range(_length(tokenizer))]


def _length(tokenizer: Any) -> int:
    return len(tokenizer) if isinstance(tokenizer, Sized) else len(tokenizer.get_vocab())
