"""The edits that forbid or force tokens by what came before."""

from collections.abc import Iterable

import numpy as np

from tokensampler.plan import sequences_in
from tokensampler.reference.row import Row


def ban(row: Row, ids: Iterable[int]) -> None:
    row.scores[[token for token in ids if token < len(row.scores)]] = -np.inf


def ends_with(tokens: list[int], ending: list[int]) -> bool:
    return len(ending) <= len(tokens) and tokens[len(tokens) - len(ending) :] == ending


def banned_sequences(row: Row, *, ids: tuple[int, ...]) -> None:
    ban(row, (last for *context, last in sequences_in(ids) if ends_with(row.history, context)))


def no_repeat_ngram(row: Row, n: float, window: float) -> None:
    if n > 0:
        tokens, size = row.recent(window), int(n)
        ngrams = (tokens[start : start + size] for start in range(len(tokens) - size + 1))
        ban(row, (last for *context, last in ngrams if ends_with(tokens, context)))


def min_tokens(row: Row, n: float, *, ids: tuple[int, ...]) -> None:
    survivors = np.flatnonzero(row.scores > -np.inf)
    if row.generated < n and not np.isin(survivors, ids).all():
        ban(row, ids)


def ends_of(tokens: list[int], pattern: list[int]) -> list[int]:
    """The index after each occurrence of the pattern."""
    places = range(len(pattern), len(tokens) + 1)
    return [end for end in places if tokens[end - len(pattern) : end] == pattern]


def thinking_budget(row: Row, n: float, *, ids: tuple[int, ...]) -> None:
    """The thought runs from the first start that no end follows."""
    start, end = sequences_in(ids)
    closed = max(ends_of(row.history, end), default=0)
    opened = [place for place in ends_of(row.history, start) if place > closed]
    if opened and min(len(thought := row.history[opened[0] :]), row.generated) >= n:
        written = max(count for count in range(len(end)) if ends_with(thought, end[:count]))
        token = end[written]
        if token < len(row.scores) and row.allowed[token]:
            row.scores[:] = -np.inf
            row.scores[token] = 0
