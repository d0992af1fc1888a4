"""llguidance's tables for a tokenizer. They take about a second to build, so they are shared."""

import copy
import functools
import operator
import weakref
from collections.abc import Callable, Iterable, Sized
from typing import Protocol

import llguidance
import numpy as np

from tokensampler.controls.bitmasks import Words, of_ids
from tokensampler.typing import Tokenizer


class _RustTokenizer(Protocol):
    def no_padding(self) -> None: ...
    def no_truncation(self) -> None: ...
    def get_vocab_size(self) -> int: ...
    def to_str(self) -> str: ...


class FastTokenizer(Tokenizer, Protocol):
    """A fast tokenizer of transformers, or mlx-lm's wrapper around one."""

    @property
    def backend_tokenizer(self) -> _RustTokenizer: ...
    def __len__(self) -> int: ...


class Vocabulary:
    """The bytes of every token, and the tokens that end a text."""

    def __init__(self, description: str, end_tokens: tuple[int, ...]) -> None:
        self.description = description  # as in tokenizer.json
        self.end_tokens = end_tokens
        try:
            self.tables = llguidance.LLTokenizer(description, eos_token=list(end_tokens))
        except ValueError as error:
            raise ValueError(f"llguidance cannot use this tokenizer: {error!s:.300}") from None
        self.size = self.tables.vocab_size

    def __reduce__(self) -> tuple[Callable[..., "Vocabulary"], tuple[object, ...]]:
        return shared_vocabulary, (self.description, self.end_tokens)

    def mask_without(self, ids: Iterable[int]) -> Words:
        """The bitmask of all tokens but these. It is read-only, so requests can share it."""
        mask = of_ids(np.delete(np.arange(self.size), list(ids)), (self.size + 31) // 32)
        mask.flags.writeable = False
        return mask


@functools.lru_cache(maxsize=4)
def shared_vocabulary(description: str, end_tokens: tuple[int, ...]) -> Vocabulary:
    """One for a tokenizer, its wrappers and its copies, and for grammars that were pickled."""
    return Vocabulary(description, end_tokens)


# `shared_vocabulary` is keyed by the tokenizer's JSON, which takes tens of milliseconds to write,
# so this cache comes first. Its key has the size, since tokens can be added to a tokenizer.
_by_tokenizer: weakref.WeakKeyDictionary[FastTokenizer, dict[tuple[int, ...], Vocabulary]]
_by_tokenizer = weakref.WeakKeyDictionary()


def vocabulary_of(tokenizer: FastTokenizer, end_tokens: int | Iterable[int] | None) -> Vocabulary:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise TypeError(
            "tokenizer must be a fast tokenizer of transformers, or one from mlx_lm.load, "
            f"but is a {type(tokenizer).__name__}"
        )
    is_sized = isinstance(tokenizer, Sized)  # an older mlx-lm's is not
    size = len(tokenizer) if is_sized else tokenizer.backend_tokenizer.get_vocab_size()
    ends = _end_tokens(tokenizer, size, end_tokens)
    known = _by_tokenizer.setdefault(tokenizer, {})
    if (size, *ends) not in known:
        backend = copy.copy(tokenizer.backend_tokenizer)
        # llguidance encodes forced text with this tokenizer, which must not pad or cut it.
        backend.no_padding()
        backend.no_truncation()
        known[(size, *ends)] = shared_vocabulary(backend.to_str(), ends)
    return known[(size, *ends)]


def _end_tokens(
    tokenizer: FastTokenizer, size: int, given: int | Iterable[int] | None
) -> tuple[int, ...]:
    for name in "eos_token_ids", "eos_token_id":  # mlx-lm's has all that its loops stop at
        if given is None:
            given = getattr(tokenizer, name, None)
    ends = () if given is None else ids_below(size, "end_tokens", given)
    if not ends:
        raise ValueError("a grammar needs a token that ends the text: pass end_tokens=[id, ...]")
    return tuple(sorted(set(ends)))


def ids_below(size: int, name: str, ids: int | Iterable[int]) -> tuple[int, ...]:
    try:
        checked = tuple(map(operator.index, ids if isinstance(ids, Iterable) else [ids]))
    except TypeError:
        raise TypeError(f"{name} must hold integer token ids, but is {ids!r:.60}") from None
    for token in checked:
        if not 0 <= token < size:
            raise ValueError(f"{name} must hold ids from 0 to {size - 1}, but holds {token}")
    return checked
