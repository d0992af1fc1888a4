"""The stored CDF and its search, on host tables [rows, length]."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokensampler.backends.cpu import _core


def fixed_point_cdf(scores: NDArray[Any]) -> NDArray[np.uint64]:
    cdf = np.empty(scores.shape, np.uint64)
    _core.fixed_point_cdf(scores, cdf)
    return cdf


def search(cdf: NDArray[np.uint64], bits: NDArray[Any]) -> NDArray[np.uint32]:
    found = np.empty(bits.shape, np.uint32)
    cdf, bits = (np.require(table, requirements=("C", "A")) for table in (cdf, bits))
    _core.categorical_search(cdf, bits, found)
    return found


def categorical(scores: NDArray[Any], seed: int, count: int) -> NDArray[np.uint32]:
    draws = np.empty((len(scores), count), np.uint32)
    _core.categorical(scores, seed, draws)
    return draws


def without_replacement(
    scores: NDArray[Any], seed: int, count: int
) -> tuple[NDArray[np.uint32], list[int]]:
    """The draws, and how many of them each row has: fewer if it ran out of categories."""
    draws, drawn = np.empty((len(scores), count), np.uint32), np.empty(len(scores), np.uint32)
    _core.categorical_distinct(scores, seed, draws, drawn)
    return draws, drawn.tolist()
