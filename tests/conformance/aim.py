"""Builds inputs that lie on the edge of a decision, knowing only the reference.

A lazy back end decides from bounds and estimates, and works exactly only when they are too close
to call. Random inputs almost never are.
"""

import functools
import math

import numpy as np

from tests.conformance import rows, subjects
from tokensampler.plan import Want
from tokensampler.reference import arithmetic
from tokensampler.reference.draw import draw
from tokensampler.reference.philox import Key, philox

SEED = 0x0123_4567_89AB_CDEF
POSITIONS = 1 << 15


def weights_of(stages, scores, **inputs):
    return subjects.REFERENCE.run(stages, scores, Want(weights=True), **inputs).weights


@functools.cache
def _shares(bit):
    """Word `bit` of each position, as a share of 2^64."""
    positions = np.arange(POSITIONS, dtype=np.uint64)
    zeros = np.zeros_like(positions)
    output = philox((zeros + bit // 2, zeros, positions, zeros), (SEED % 2**32, SEED >> 32))
    return output[1 + 2 * (bit % 2)] / 2**32


def _rough_tokens(weights):
    """The token of each position, in floats: good enough to search with."""
    bits = (len(weights) - 1).bit_length()
    padded = np.pad(weights, (1, 2**bits - len(weights)))
    cdf = np.cumsum(padded).astype(np.float64)
    tokens = np.zeros(POSITIONS, np.intp)
    for bit in reversed(range(bits)):
        start, middle, end = (cdf[tokens + (i << bit)] for i in range(3))
        tokens += (_shares(bit) * (end - start) >= middle - start) << bit
    return tokens


def telling_positions(weights, others):
    """The positions at which the token shows which of two distributions was drawn from."""
    return np.flatnonzero(_rough_tokens(weights) != _rough_tokens(others))


def bisect(is_low, low, high):
    """Neighbouring integers between `low` and `high`, of which only the first `is_low`."""
    assert is_low(low) and not is_low(high)
    while abs(high - low) > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if is_low(middle) else (low, middle)
    return low, high


def edge_of_setting(chain_for, scores, near):
    """Neighbouring float64 settings, just above `near`, that keep different tokens."""

    def kept(bits):
        return weights_of(chain_for(np.int64(bits).view(np.float64)), scores) > 0

    start = int(np.float64(near).view(np.int64))
    first = kept(start)
    end = next(start + 2**n for n in range(40, 56) if (kept(start + 2**n) != first).any())
    return np.array(bisect(lambda bits: (kept(bits) == first).all(), start, end)).view(np.float64)


class Fork:
    """One bit of one draw, at which the margin mulhi(word, left + right) - left can be set.

    The draw goes right if the margin is 0 or more.
    """

    def __init__(self, scores, temperature, bit):
        """Of all the draws from a row whose top is 0, take a close call at this bit."""
        self.scores, self.scale, self.half = scores, arithmetic.scale_of(temperature), 1 << bit
        self.weights = self._weigh(scores)
        cdf = np.cumsum(np.pad(self.weights, (1, 2 * self.half))).astype(np.float64)
        starts = _rough_tokens(self.weights) >> bit + 1 << bit + 1
        start, middle, end = (cdf[starts + i * self.half] for i in range(3))
        distance = np.abs(_shares(bit) - (middle - start) / (end - start))
        usable = (starts + 2 * self.half <= len(scores)) | (starts == 0)
        usable &= np.abs(_shares(bit) - 0.5) < 0.49
        for position in np.argsort(np.where(usable, distance, np.inf))[:200].tolist():
            self.key = Key(SEED, 0, position)
            self.word = self.key.word(bit)
            self.start = int(starts[position])
            self.end = self.start + 2 * self.half
            self.mass = int(self.weights[self.start : self.end].sum())
            if self._reaches(-1) and self._reaches(0):
                return
        raise AssertionError("no draw from this row can be brought to the edge")

    def _reaches(self, margin):
        """Changing the fork's mass can turn the draw away before it gets there."""
        row = self.row_with(margin)
        return (
            self.margin(row) == margin and self.start <= draw(self._weigh(row), self.key) < self.end
        )

    def margin(self, scores):
        return self._margin(self._weigh(scores[self.start : self.end]))

    def row_with(self, margin):
        """The row with a few light tokens changed, so that the margin is as near this as can be."""
        scores = self.scores[self.start : self.end].copy()
        weights = self._weigh(scores)
        most = 4 if scores.dtype == np.float32 else 40  # 16-bit scores tune less finely
        count = max(min(most, self.half // 2), 1)
        left, right = (
            start + np.argsort(weights[start : start + self.half], kind="stable")[:count]
            for start in (0, self.half)
        )
        scores[left] = scores[right] = self._stored(-np.inf)
        weights[left] = weights[right] = 0
        share = self.word / 2**64
        ids, slope = (left, share - 1) if self._margin(weights) > margin else (right, share)
        for token in ids:
            wanted = (margin - self._margin(weights)) / slope
            if wanted >= 1:
                scores[token] = self._score_within(wanted)
                weights[token] = self._weigh(scores[token, None])[0]
        row = self.scores.copy()
        row[self.start : self.start + len(scores)] = scores
        return row

    def _margin(self, weights):
        return arithmetic.mulhi(self.word, int(weights.sum())) - int(weights[: self.half].sum())

    def _score_within(self, weight):
        exponent = min(math.log2(weight) - arithmetic.WEIGHT_BITS, 0) - 1e-6
        score = self._stored([exponent / float(self.scale)])
        while self._weigh(score)[0] > round(weight):
            score.view(f"u{score.itemsize}")[0] += 1  # the next lower score
        return score[0]

    def _stored(self, scores):
        dtype = self.scores.dtype
        return rows.stored_as("bfloat16" if dtype == np.uint16 else dtype, scores)

    def _weigh(self, scores):
        scores = arithmetic.to_float32(scores)
        return arithmetic.weights(arithmetic.exponents(scores, np.float32(0), self.scale))
