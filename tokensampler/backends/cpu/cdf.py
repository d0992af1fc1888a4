"""The stored CDF and its search, on host tables [rows, length]."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokensampler.reference import cdf as reference
from tokensampler.reference.arithmetic import to_float32


def fixed_point_cdf(scores: NDArray[Any]) -> NDArray[np.uint64]:
    cdf = np.empty(scores.shape, np.uint64)
    for row in range(len(scores)):
        cdf[row] = reference.fixed_point_cdf(to_float32(scores[row]))
    return cdf


def search(cdf: NDArray[np.uint64], bits: NDArray[Any]) -> NDArray[np.uint32]:
    found = np.empty(bits.shape, np.uint32)
    for row in range(len(cdf)):
        found[row] = reference.search(cdf[row], bits[row])
    return found


def categorical(scores: NDArray[Any], seed: int, count: int) -> NDArray[np.uint32]:
    draws = np.empty((len(scores), count), np.uint32)
    for row in range(len(scores)):
        draws[row] = reference.categorical(to_float32(scores[row]), seed, row, count)
    return draws
