"""Bitmasks on the host: bit i % 32 of word i // 32 allows token i, and None allows all.

A bitmask may be too short or too long for a row of `size` ids. It forbids what it does not reach.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Words: TypeAlias = NDArray[np.int32]
_INT32 = np.dtype(np.int32)


def checked(mask: object, size: int, source: object) -> Words | None:
    """What a matcher's `mask()` gave, which may be a user's."""
    if mask is None:
        return None
    words = np.asarray(mask)
    if words.dtype is _INT32 and words.ndim == 1 and len(words) != size:
        return words
    shapes = (words.size,), (1, words.size)
    if words.dtype not in (np.int32, np.uint32) or words.shape not in shapes:
        problem = f"has shape {words.shape} and dtype {words.dtype}"
    elif words.size == size > 1 and not (words >> 1).any():
        problem = "has a word for each token"
    else:
        return np.ascontiguousarray(words).reshape(-1).view(np.int32)
    raise TypeError(
        f"the mask of {source!r:.60} must be an int32 bitmask [ceil(V / 32)] in which bit i % 32 "
        f"of word i // 32 allows token i, but {problem}"
    )


def both(first: Words | None, second: Words | None) -> Words | None:
    if first is None or second is None:
        return second if first is None else first
    if len(first) == len(second):
        return first & second
    return first[: len(second)] & second[: len(first)]


def allows(words: Words | None, token: int, size: int) -> bool:
    if token >= size or words is None:
        return token < size
    return token >> 5 < len(words) and bool(words.item(token >> 5) >> (token & 31) & 1)


def unless_empty(words: Words | None) -> Words | None:
    """None in place of a bitmask with no bit set. NumPy's own tests take several times as long."""
    return None if words is None or words.tobytes() == bytes(words.nbytes) else words


def only_token(words: Words | None, size: int) -> int | None:
    """The token that it allows, if it allows just one."""
    if words is None or np.count_nonzero(words[: size >> 5]) > 1:
        return None
    places = np.flatnonzero(words[: (size + 31) >> 5]).tolist()
    ids = [i for at in places for i in range(32 * at, 32 * at + 32) if allows(words, i, size)]
    return ids[0] if len(ids) == 1 else None


def of_ids(ids: Sequence[int] | NDArray[np.intp], count: int) -> Words:
    """`count` words that allow these ids, as far as they reach."""
    flags, places = np.zeros(32 * count, bool), np.asarray(ids, np.intp)
    flags[places[places < len(flags)]] = True
    return np.packbits(flags, bitorder="little").view("<i4")
