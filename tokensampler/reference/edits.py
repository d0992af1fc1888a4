"""The edits. Each changes a few scores; a masked score stays masked and no edit makes a NaN."""

from collections import Counter
from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from tokensampler.reference.arithmetic import FLOAT32_MAX, Floats, limit_factor
from tokensampler.reference.row import Row


def flush(values: Floats) -> Floats:
    """Subnormals as zero. Some devices do this to all arithmetic, so edits do it everywhere."""
    return np.where(np.abs(values) < np.finfo(np.float32).tiny, np.float32(0), values)


def add(row: Row, amounts: Mapping[int, float]) -> None:
    """Add to tempered scores: an amount is scaled by the temperature so far."""
    ids = [token for token in amounts if token < len(row.scores)]
    scaled = [min(max(amounts[i] * row.temperature, -FLOAT32_MAX), FLOAT32_MAX) for i in ids]
    with np.errstate(over="ignore", under="ignore"):
        row.scores[ids] = flush(flush(row.scores[ids]) + flush(np.array(scaled, np.float32)))


def recent(row: Row, window: float) -> list[int]:
    return row.history[int(max(len(row.history) - window, 0)) :]


def bias(row: Row, *, ids: tuple[int, ...], values: tuple[float, ...]) -> None:
    amounts = dict(zip(ids, values, strict=True))
    add(row, amounts)
    row.scores[[i for i in ids if amounts[i] == -np.inf and i < len(row.scores)]] = -np.inf


def allow(row: Row, *, ids: tuple[int, ...]) -> None:
    row.scores[~np.isin(np.arange(len(row.scores)), ids)] = -np.inf


def repetition_penalty(row: Row, penalty: float, window: float) -> None:
    if penalty != 1:
        ids = [token for token in set(recent(row, window)) if token < len(row.scores)]
        scores, penalty = flush(row.scores[ids]), limit_factor(penalty)
        factors = np.where(scores < 0, np.float32(penalty), np.float32(1 / penalty))
        with np.errstate(over="ignore", under="ignore"):
            row.scores[ids] = flush(scores * factors)


def presence_penalty(row: Row, penalty: float, window: float) -> None:
    if penalty != 0:
        add(row, dict.fromkeys(recent(row, window), -penalty))


def frequency_penalty(row: Row, penalty: float, window: float) -> None:
    if penalty != 0:
        add(row, {token: -penalty * n for token, n in Counter(recent(row, window)).items()})


def dry(
    row: Row, multiplier: float, base: float, allowed: float, window: float, *, ids: tuple[int, ...]
) -> None:
    """Penalise each token that would extend a repeat of at least `allowed` tokens."""
    if multiplier == 0:
        return
    history, breakers = recent(row, window), split_breakers(ids)
    limit = _tokens_since_breaker(history, breakers)
    longest: dict[int, int] = {}
    for end in range(1, len(history)):
        length = 0
        while length < min(end, limit) and history[end - 1 - length] == history[-1 - length]:
            length += 1
        if length >= allowed and [history[end]] not in breakers:
            longest[history[end]] = max(length, longest.get(history[end], 0))
    add(row, {i: -multiplier * power(base, n - int(allowed)) for i, n in longest.items()})


def split_breakers(ids: tuple[int, ...]) -> list[list[int]]:
    ends = [-1] + [i for i, token in enumerate(ids) if token < 0]
    return [list(ids[start + 1 : end]) for start, end in pairwise(ends)]


def _tokens_since_breaker(history: list[int], breakers: list[list[int]]) -> int:
    """How many tokens follow the breaker that starts last (the longest one, if several do)."""
    for start in reversed(range(len(history))):
        lengths = [len(b) for b in breakers if history[start : start + len(b)] == b]
        if lengths:
            return len(history) - start - max(lengths)
    return len(history)


def power(base: float, exponent: int) -> float:
    result = 1.0
    while exponent:
        if exponent & 1:
            result *= base
        base, exponent = base * base, exponent >> 1
    return result
