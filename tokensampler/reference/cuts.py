"""The cuts. Each measures what earlier steps left, and keeps at least one token."""

import math

import numpy as np
from numpy.typing import NDArray

from tokensampler.reference.arithmetic import (
    FLOAT32_MAX,
    SLACK,
    TOP_WEIGHT,
    Floats,
    exponent_floor,
    log2,
    mulhi,
    rank_key,
    share_word,
)
from tokensampler.reference.philox import FIRST_COIN_WORD
from tokensampler.reference.row import Ranking, Row

TOP_H_CANDIDATES = 100
SIGMA_BITS = 20


def with_ties(ordered: Floats, count: float, keep_ties: float = True) -> int:
    """The length of a prefix of `count`, stretched over values that tie with its last."""
    length = int(min(count, len(ordered)))
    if keep_ties:
        keys = rank_key(ordered)
        length += int(np.count_nonzero(keys[length:] == keys[length - 1]))
    return length


def nucleus(weights: NDArray[np.uint64], p: float) -> int:
    """The length of the shortest prefix whose mass reaches the share p."""
    cumulative = np.cumsum(weights)
    bar = np.uint64(mulhi(share_word(p), int(cumulative[-1])))
    return int(np.count_nonzero(cumulative <= bar)) + 1


def count_at_least(ranking: Ranking, log2_probability: float) -> int:
    """How many tokens have at least this probability."""
    floor = exponent_floor(log2_probability + ranking.log2_mass)
    return int(np.count_nonzero(ranking.exponents >= floor))


def top_k(row: Row, k: float, keep_ties: float) -> None:
    if k > 0:
        ranking = row.rank()
        row.drop(ranking.ids[with_ties(ranking.scores, k, keep_ties) :])


def top_p(row: Row, p: float, min_tokens_to_keep: float, keep_ties: float) -> None:
    if p < 1:
        ranking = row.rank()
        count = max(nucleus(ranking.weights, p), min_tokens_to_keep)
        row.drop(ranking.ids[with_ties(ranking.scores, count, keep_ties) :])


def min_p(row: Row, p: float, min_tokens_to_keep: float) -> None:
    if p > 0:
        ranking = row.rank()
        count = int(np.count_nonzero(ranking.exponents >= exponent_floor(log2(p))))
        row.drop(ranking.ids[max(count, int(min_tokens_to_keep)) :])


def typical(row: Row, p: float, min_tokens_to_keep: float, keep_ties: float) -> None:
    """Top-p over tokens ordered by how near their surprise is to the entropy, then by id."""
    if p < 1:
        ranking = row.rank()
        depths = np.minimum(-ranking.exponents, np.float32(FLOAT32_MAX))  # of weightless tokens too
        distances = np.abs(depths - np.float32(ranking.mean_depth))
        order = np.lexsort((ranking.ids, distances))
        count = max(nucleus(ranking.weights[order], p), min_tokens_to_keep)
        row.drop(ranking.ids[order[with_ties(distances[order], count, keep_ties) :]])


def epsilon(row: Row, e: float, min_tokens_to_keep: float) -> None:
    if e > 0:
        ranking = row.rank()
        count = max(count_at_least(ranking, log2(e)), min_tokens_to_keep)
        row.drop(ranking.ids[with_ties(ranking.scores, count) :])


def eta(row: Row, e: float, min_tokens_to_keep: float) -> None:
    """Epsilon at min(e, sqrt(e) * exp(-entropy))."""
    if e > 0:
        ranking = row.rank()
        bar = min(log2(e), 0.5 * log2(e) - ranking.entropy)
        count = max(count_at_least(ranking, bar), min_tokens_to_keep)
        row.drop(ranking.ids[with_ties(ranking.scores, count) :])


def top_h(row: Row, h: float) -> None:
    """Of the top 100, the longest prefix that makes up at most the share h of their entropy."""
    if h > 0:
        row.keep_top(TOP_H_CANDIDATES)
        ranking = row.rank()
        mass = np.cumsum(ranking.weights).astype(np.float64)
        entropy = ranking.log2_mass * mass + np.cumsum(ranking.moments).astype(np.float64)
        count = int(np.count_nonzero(entropy <= h * (1 + SLACK) * entropy[-1]))
        row.drop(ranking.ids[max(count, 1) :])


def top_n_sigma(row: Row, n: float) -> None:
    """Gaps to the top score are put on a 20-bit grid, where their variance is an exact integer."""
    if n > 0:
        ranking = row.rank()
        with np.errstate(under="ignore"):
            halves = ranking.scores * np.float32(0.5)  # so that no gap overflows
            gaps = halves[0] - halves
            magnitude = math.frexp(max(float(gaps[-1]), 2.0**-64))[1]
            grid = np.rint(gaps * np.float32(2.0 ** (SIGMA_BITS - magnitude))).astype(np.uint64)
        size, first, second = len(grid), int(grid.sum()), int((grid * grid).sum())
        sigma = math.sqrt(float(size * second - first * first)) / size
        row.drop(ranking.ids[grid > n * (1 + SLACK) * sigma])


def p_less(row: Row, on: float) -> None:
    """Min-p at the sum of the squared probabilities over the top one.

    Each square is rounded to a whole weight, so their sum does not depend on its order. None is
    more than the weight that was squared, so the share is at most 1.
    """
    if on:
        ranking = row.rank()
        weights = ranking.weights.astype(np.float32)
        squares = np.rint(weights * (weights / np.float32(TOP_WEIGHT))).astype(np.uint64)
        min_p(row, float(int(squares.sum())) / float(ranking.mass), 1)


def xtc(
    row: Row,
    probability: float,
    threshold: float,
    min_tokens_to_keep: float,
    keep_ties: float,
    coin: float,
    *,
    ids: tuple[int, ...],
) -> None:
    """If the coin says so, drop all tokens that reach the threshold but the last, and `ids`."""
    if row.key.word(FIRST_COIN_WORD + int(coin)) >> 11 >= probability * 2.0**53:
        return
    ranking = row.rank()
    count = count_at_least(ranking, log2(threshold)) - 1
    if count > 0 and keep_ties:
        keys = rank_key(ranking.scores)
        count = int(np.count_nonzero(keys > keys[count]))
    if count > 0 and len(ranking.ids) - count >= min_tokens_to_keep:
        row.drop(np.setdiff1d(ranking.ids[:count], ids).astype(np.intp))
