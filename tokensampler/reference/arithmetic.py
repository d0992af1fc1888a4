"""Ranks and weights, from operations that give the same bits on every device.

Only IEEE 754 add, multiply, divide and round are used, one at a time and never fused. Library
exp and log differ between devices, so the few that are needed are written out here.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

WEIGHT_BITS = 40
TOP_WEIGHT = 1 << WEIGHT_BITS
LOWEST_EXPONENT = np.float32(-42)  # 2^(40 - 42) rounds to weight 0
LOG2_E = 1.4426950408889634
LN_2 = 0.6931471805599453
FLOAT32_MAX = float(np.finfo(np.float32).max)

# A threshold that is met on paper counts as met, whatever the rounding did.
SLACK = 2.0**-20

# Factors stay between 2^-63 and 2^63. So none is 0 or infinite, which could make a product NaN, and
# none is large enough for a subnormal score to move a weight.
FACTOR_LIMIT = 2.0**63

# 2^f on [-1/2, 1/2], highest power first: a minimax fit with 2^0 = 1, relative error 1.1e-7.
EXP2_COEFFICIENTS = tuple(
    np.float32(float.fromhex(c))
    for c in ("1.5bba18p-10", "1.3cea88p-7", "1.c6b752p-5", "1.ebf9bcp-3", "1.62e42ap-1", "1p0")
)


def to_float32(scores: NDArray[Any]) -> Floats:
    """A float32 copy of host scores, in which uint16 stands for the bits of bfloat16."""
    if scores.dtype == np.uint16:
        return (scores.astype(np.uint32) << 16).view(np.float32)
    return scores.astype(np.float32)


def rank_key(scores: Floats) -> NDArray[np.int32]:
    """Integers in the order of the scores, with -0 equal to +0."""
    bits = scores.view(np.int32)
    return np.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


def limit_factor(factor: float) -> float:
    return min(max(factor, 1 / FACTOR_LIMIT), FACTOR_LIMIT)


def scale_of(temperature: float) -> np.float32:
    """What turns a difference of scores into a power of two."""
    return np.float32(LOG2_E / temperature)


def exponents(scores: Floats, top: np.float32, scale: np.float32) -> Floats:
    """log2 of each token's probability over the top token's. Never decreases with the score."""
    with np.errstate(over="ignore", under="ignore"):
        return (scores - top) * scale


def weights(exponent: Floats, bits: int = WEIGHT_BITS) -> NDArray[np.uint64]:
    """round(2^bits * 2^exponent), ties to even, for bits up to 63."""
    exponent = np.maximum(exponent, np.float32(-bits - 2))
    whole = np.rint(exponent)
    fraction = exponent - whole
    power = np.full_like(fraction, EXP2_COEFFICIENTS[0])
    with np.errstate(under="ignore"):
        for coefficient in EXP2_COEFFICIENTS[1:]:
            power = power * fraction
            power = power + coefficient
    scaled: Floats = np.ldexp(power, whole.astype(np.int32) + bits)
    return np.rint(scaled).astype(np.uint64)


def mulhi(a: int, b: int) -> int:
    """The high 64 bits of a 128-bit product."""
    return a * b >> 64


def share_word(p: float) -> int:
    """A share p in (0, 1), less its slack, in units of 2^-64."""
    return int(p * (1 - SLACK) * 2.0**64)


def log2(x: float) -> float:
    """log2 of a positive float64, by the series of atanh."""
    mantissa, exponent = math.frexp(x)
    if mantissa < 0.75:
        mantissa, exponent = 2 * mantissa, exponent - 1
    z = (mantissa - 1) / (mantissa + 1)
    series = 0.0
    for n in range(21, 0, -2):
        series = series * (z * z) + 1 / n
    return exponent + 2 * LOG2_E * z * series


def exp2(x: float) -> float:
    """2^x for a float64 x <= 0, by Taylor's series."""
    x = max(x, -1000.0)
    whole = math.floor(x)
    y = (x - whole) * LN_2
    series = 1.0
    for n in range(18, 0, -1):
        series = 1 + series * y / n
    return math.ldexp(series, whole)


LOG2_SLACK = log2(1 - SLACK)


def exponent_floor(log2_share: float) -> np.float32:
    """The least exponent that counts as this share of the top token's probability."""
    return np.float32(min(max(log2_share + LOG2_SLACK, -FLOAT32_MAX), FLOAT32_MAX))
