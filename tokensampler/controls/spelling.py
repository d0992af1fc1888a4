"""The bytes of every token. `decode` loses those of part of a character, and a leading space."""

import contextlib
import hashlib
import re
import weakref
from collections.abc import Callable, Sized

import numpy as np

from tokensampler.plan import VOCABULARY_LIMIT
from tokensampler.typing import Tokenizer

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
# A byte-level vocabulary writes a printable byte as itself, and the others from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_LETTER = [*range(256), *_UNPRINTABLE]
_LONGEST_GAP = 1024  # this many ids in a row without a text end a vocabulary of unknown size


class Spelling:
    """`spelling[id]` is a token's bytes, which are empty for an id that the tokenizer lacks.

    Equal spellings are one object, pickled or not, so they compare and hash at no cost.

    Attributes:
        tokens: the bytes of each id.
        special: the ids that give a chat its structure, such as the end of a turn.
    """

    def __init__(self, tokens: tuple[bytes, ...], special: frozenset[int]) -> None:
        self.tokens, self.special = tokens, special
        self._tags = {text: token for token, text in enumerate(tokens) if text[:1] in (b"<", b"[")}

    def __getitem__(self, token: int) -> bytes:
        return self.tokens[token] if 0 <= token < len(self.tokens) else b""

    def __len__(self) -> int:
        return len(self.tokens)

    __iter__ = None  # it would have no end, since every id has a spelling

    def __reduce__(self) -> tuple[Callable[..., "Spelling"], tuple[object, ...]]:
        return _shared, (self.tokens, self.special)

    def tag(self, text: str) -> int | None:
        """The id of a token in brackets, such as <think>, if there is one."""
        return self._tags.get(text.encode())


_by_digest: weakref.WeakValueDictionary[bytes, Spelling] = weakref.WeakValueDictionary()
_by_tokenizer: weakref.WeakKeyDictionary[Tokenizer, tuple[int | None, Spelling]]
_by_tokenizer = weakref.WeakKeyDictionary()


def spelling_of(tokenizer: Tokenizer) -> Spelling:
    """Worked out once for a tokenizer. Keep it: a tokenizer can be slow even to give its size."""
    if isinstance(tokenizer, str) or not all(hasattr(tokenizer, f) for f in ("encode", "decode")):
        raise TypeError(
            "tokenizer must be one of transformers or of mlx-lm, or have their encode and decode, "
            f"but is {tokenizer!r:.60}"
        )
    # Tokens can be added to a tokenizer, so a cached spelling holds only for the same size.
    size = len(tokenizer) if isinstance(tokenizer, Sized) else None
    with contextlib.suppress(KeyError, TypeError):  # not every object can be a weak key
        known_size, spelling = _by_tokenizer[tokenizer]
        if known_size == size:
            return spelling
    tokens = _from_pieces(tokenizer) or _from_decoding(tokenizer, size)
    spelling = _shared(tuple(tokens), _special(tokenizer))
    with contextlib.suppress(TypeError):
        _by_tokenizer[tokenizer] = size, spelling
    return spelling


def _shared(tokens: tuple[bytes, ...], special: frozenset[int]) -> Spelling:
    """The one object with this content. Pickles name this function."""
    numbers = np.array([len(tokens), *map(len, tokens), *sorted(special)])
    digest = hashlib.sha256(numbers.tobytes() + b"".join(tokens)).digest()
    return _by_digest.get(digest) or _by_digest.setdefault(digest, Spelling(tokens, special))


def _special(tokenizer: Tokenizer) -> frozenset[int]:
    added = getattr(tokenizer, "added_tokens_decoder", None)
    if isinstance(added, dict):
        return frozenset(token for token, each in added.items() if each.special)
    ids = [getattr(tokenizer, "eos_token_id", None)]
    for name in "eos_token_ids", "all_special_ids":
        ids += getattr(tokenizer, name, None) or ()
    return frozenset(token for token in ids if token is not None)


def _from_pieces(tokenizer: Tokenizer) -> list[bytes]:
    """Read a byte-level or a SentencePiece vocabulary. Any other gives nothing."""
    vocabulary: dict[str, int] = getattr(tokenizer, "get_vocab", dict)()
    pieces = [""] * (max(vocabulary.values(), default=-1) + 1)
    for piece, token in vocabulary.items():
        pieces[token] = piece
    sample = tokenizer.encode("a b", add_special_tokens=False) if pieces else []
    written = "".join(pieces[token] for token in sample)
    if "\u0120" in written:
        tokens = list(map(_byte_level, pieces))
    elif "\u2581" in written:
        tokens = list(map(_sentencepiece, pieces))
    else:
        return []
    decode = _decoder(tokenizer)
    # An added token is stored as plain text, and not in the vocabulary's own alphabet.
    for token in getattr(tokenizer, "added_tokens_decoder", ()):
        if not _BYTE_TOKEN.fullmatch(pieces[token]):
            tokens[token] = decode(token)
    return tokens


def _byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_BYTE_OF_LETTER).encode("latin-1")
    except UnicodeEncodeError:
        return piece.encode()


def _sentencepiece(piece: str) -> bytes:
    if byte := _BYTE_TOKEN.fullmatch(piece):
        return bytes.fromhex(byte[1])
    return piece.replace("\u2581", " ").encode()


def _from_decoding(tokenizer: Tokenizer, size: int | None) -> list[bytes]:
    decode = _decoder(tokenizer)
    if size is not None:
        return list(map(decode, range(size)))
    tokens: list[bytes] = []
    size = 0
    while len(tokens) < min(size + _LONGEST_GAP, VOCABULARY_LIMIT):
        tokens.append(decode(len(tokens)))
        size = len(tokens) if tokens[-1] else size
    return tokens[:size]


def _decoder(tokenizer: Tokenizer) -> Callable[[int], bytes]:
    """Decode a token after another one, since the first of a text may lose its space."""
    try:
        first = list(tokenizer.encode("a", add_special_tokens=False))
    except (LookupError, ValueError):  # a small vocabulary may lack the letter
        first = []
    start = tokenizer.decode(first)

    def decode(token: int) -> bytes:
        try:
            text = tokenizer.decode([*first, token])
        except (LookupError, ValueError, OverflowError):
            return b""
        return text.removeprefix(start).encode(errors="replace")

    return decode
