"""The edits. Each changes a few scores; a masked score stays masked and no edit makes a NaN."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from tokensampler.plan import sequences_in
from tokensampler.reference.arithmetic import FLOAT32_MAX, LN_2, Floats, limit_factor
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


def bias(row: Row, *, ids: tuple[int, ...], values: tuple[float, ...]) -> None:
    amounts = dict(zip(ids, values, strict=True))
    add(row, amounts)
    row.scores[[i for i in ids if amounts[i] == -np.inf and i < len(row.scores)]] = -np.inf


def allow(row: Row, *, ids: tuple[int, ...]) -> None:
    row.scores[~np.isin(np.arange(len(row.scores)), ids)] = -np.inf


def repetition_penalty(
    row: Row, penalty: float, window: float, spares_prompt: float = False, normalized: float = False
) -> None:
    if penalty == 1:
        return
    ids = [token for token in set(row.recent(window, spares_prompt)) if token < len(row.scores)]
    scores, penalty = row.scores[ids], limit_factor(penalty)
    with np.errstate(over="ignore", under="ignore"):
        if not normalized:
            factors = np.where(scores < 0, np.float32(penalty), np.float32(1 / penalty))
            row.scores[ids] = flush(flush(scores) * factors)
        elif np.isfinite(top := float(row.scores.max())):
            # A score less `zero` is a tempered log-probability.
            zero = np.float32(min(top + row.rank().log2_mass * LN_2 * row.temperature, FLOAT32_MAX))
            row.scores[ids] = flush(zero + (scores - zero) * np.float32(penalty))


def presence_penalty(row: Row, penalty: float, window: float, spares_prompt: float = False) -> None:
    if penalty != 0:
        add(row, dict.fromkeys(row.recent(window, spares_prompt), -penalty))


def frequency_penalty(
    row: Row, penalty: float, window: float, spares_prompt: float = False
) -> None:
    if penalty != 0:
        counts = Counter(row.recent(window, spares_prompt))
        add(row, {token: -penalty * n for token, n in counts.items()})


def dry(
    row: Row,
    multiplier: float,
    base: float,
    allowed: float,
    window: float,
    spares_prompt: float = False,
    *,
    ids: tuple[int, ...],
) -> None:
    """Penalise each token that would extend a repeat of at least `allowed` tokens."""
    if multiplier == 0:
        return
    history, breakers = row.recent(window, spares_prompt), list(sequences_in(ids))
    limit = _tokens_since_breaker(history, breakers)
    longest: dict[int, int] = {}
    for end in range(1, len(history)):
        length = 0
        while length < min(end, limit) and history[end - 1 - length] == history[-1 - length]:
            length += 1
        if length >= allowed and [history[end]] not in breakers:
            longest[history[end]] = max(length, longest.get(history[end], 0))
    add(row, {i: -multiplier * power(base, n - int(allowed)) for i, n in longest.items()})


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
