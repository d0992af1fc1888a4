"""Many draws from one row: its stored CDF, the words, the search, and draws without replacement."""

import numpy as np
from numpy.typing import NDArray

from tokensampler.reference import arithmetic
from tokensampler.reference.arithmetic import Floats
from tokensampler.reference.philox import LOW, philox

Words = NDArray[np.uint64]

FINEST_BITS = 63  # the top category alone weighs 2^bits

# The first part of the Philox counter. A sampler puts half its word index there, which is far
# smaller, so the two never share random words.
COUNTER_DOMAIN = 0xFFFFFFFF


def exponents(scores: Floats) -> Floats:
    """As the sampler's at temperature 1, with its rules for scores that are not finite."""
    scores = np.where(np.isnan(scores), np.float32(-np.inf), scores)
    first = scores.argmax()
    if np.isfinite(scores[first]):
        return arithmetic.exponents(scores, scores[first], arithmetic.scale_of(1.0))
    return np.where(np.arange(len(scores)) == first, 0, -np.inf).astype(np.float32)


def fixed_point_cdf(scores: Floats) -> NDArray[np.uint64]:
    """The running sum of the weights, on the finest grid on which their total is below 2^64."""
    exponent = exponents(scores)
    for bits in range(FINEST_BITS, 0, -1):
        cdf = np.cumsum(arithmetic.weights(exponent, bits))
        wrapped_around = (cdf[1:] < cdf[:-1]).any()
        if not wrapped_around:
            break
    return cdf


def words(seed: int, row: int, count: int) -> Words:
    """The words of a row's first draws. Counter value j serves draws 2j and 2j + 1."""
    pair = np.arange((count + 1) // 2, dtype=np.uint64)
    same = np.ones_like(pair)
    counter = (COUNTER_DOMAIN * same, row * same, pair & LOW, pair >> 32)
    a, b, c, d = philox(counter, (seed & LOW, seed >> 32))
    return np.stack([b << 32 | a, d << 32 | c], axis=-1).reshape(-1)[:count]


def search(cdf: NDArray[np.uint64], bits: NDArray[np.uint32] | Words) -> NDArray[np.uint32]:
    """For each word, the first index whose CDF value exceeds floor(word * total / 2^width)."""
    total, width = int(cdf[-1]), 8 * bits.itemsize
    if total == 0:
        return np.zeros(len(bits), np.uint32)
    targets = np.array([word * total >> width for word in bits.tolist()], np.uint64)
    return np.searchsorted(cdf, targets, side="right").astype(np.uint32)


def categorical(scores: Floats, seed: int, row: int, count: int) -> NDArray[np.uint32]:
    return search(fixed_point_cdf(scores), words(seed, row, count))


def rates(exponent: Floats) -> NDArray[np.float64]:
    """The weights on the finest grid before rounding, so that the least keeps all its 24 bits."""
    whole = np.rint(exponent)
    fractions = arithmetic.weights(exponent - whole, FINEST_BITS).astype(np.float64)
    return np.ldexp(fractions, whole.astype(np.int32))


def waits(bits: Words) -> NDArray[np.float64]:
    """Exponentially distributed numbers: -log2 of an odd multiple of 2^-53 from each word."""
    return np.array([-arithmetic.log2((word >> 11 | 1) * 2.0**-53) for word in bits.tolist()])


def without_replacement(scores: Floats, seed: int, row: int) -> NDArray[np.uint32]:
    """Every category that has weight, in the order in which they are drawn.

    Category i arrives after the wait of word i, divided by its rate. The first to arrive is each
    category in proportion to its rate, and since an exponential wait has no memory, so is the next
    among those that are left. Of two that arrive together, the lower index is first.
    """
    weights = np.diff(fixed_point_cdf(scores), prepend=np.uint64(0))
    ids = np.flatnonzero((weights > 0) & (scores > -np.inf))
    times = waits(words(seed, row, len(scores))[ids]) / rates(exponents(scores)[ids])
    return ids[np.argsort(times, kind="stable")].astype(np.uint32)
