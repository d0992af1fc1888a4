"""`reference/cdf.py` in plain MLX operations, for traced arrays, which cannot be read back.

Only built-in operations are both mappable and exportable. Every array here is [rows, length].

Shifts and masks are written as arithmetic: under mx.vmap, MLX 0.32 does not broadcast the
operands of a bitwise operation, and gives wrong results unless both are mapped.
"""

import mlx.core as mx
import numpy as np

from tokensampler.arrays import Array
from tokensampler.reference import arithmetic
from tokensampler.reference.cdf import COUNTER_DOMAIN, FINEST_BITS
from tokensampler.reference.philox import KEY_STEPS, LOW, MULTIPLIERS, ROUNDS

COARSE_BITS = 32  # a grid on which any row of fewer than 2^31 categories fits
HALF = 1 << 32


def _high(word: Array) -> Array:
    return word // HALF


def _low(word: Array) -> Array:
    return word.astype(mx.uint32).astype(mx.uint64)


def _constant(value: np.float32) -> Array:
    """A float given by its bits: mx.compile would print it into a kernel with too few digits."""
    return mx.array(int(value.view(np.uint32)), mx.uint32).view(mx.float32)


def _rounded(product: Array) -> Array:
    """The same floats. mx.compile ends a kernel at a view, so the next add cannot be fused in."""
    return product.view(mx.uint32).view(mx.float32)


def _power_of_two(whole: Array) -> Array:
    return ((whole.astype(mx.int32) + 127) * (1 << 23)).view(mx.float32)


def _exponents(scores: Array) -> Array:
    lowest = float(-FINEST_BITS - 2)  # weight 0 on every grid
    scores = mx.where(mx.isnan(scores), _constant(np.float32(-np.inf)), scores)
    top = scores.max(axis=-1, keepdims=True)
    exponents = (scores - top) * _constant(arithmetic.scale_of(1.0))
    ids = mx.arange(scores.shape[-1])
    first = mx.where(scores == top, ids, scores.shape[-1]).min(axis=-1, keepdims=True)
    only_first = mx.where(ids == first, 0.0, lowest)
    return mx.where(mx.isfinite(top), mx.maximum(exponents, lowest), only_first)


def _exp2(exponents: Array) -> Array:
    whole = mx.round(exponents)
    fraction = exponents - whole
    power, *coefficients = map(_constant, arithmetic.EXP2_COEFFICIENTS)
    for coefficient in coefficients:
        power = _rounded(power * fraction) + coefficient
    return power * _power_of_two(whole)


def _weights(shares: Array, bits: Array) -> Array:
    return mx.round(shares * _power_of_two(bits)).astype(mx.uint64)


def _finest_bits(shares: Array) -> Array:
    """Each row's grid.

    Rounded down on the coarse grid, the weights have more than two thirds of their true total.
    So the finest grid on which they would fit is either the answer or one bit too fine.
    """
    coarse = (shares * _power_of_two(mx.array(COARSE_BITS))).astype(mx.uint64)
    powers = mx.array(np.array([1 << bit for bit in range(64)], np.uint64))
    leading_zeros = (coarse.sum(axis=-1, keepdims=True) < powers).sum(axis=-1, keepdims=True)
    bits = COARSE_BITS + leading_zeros
    weights = _weights(shares, bits)
    high = _high(weights).sum(axis=-1, keepdims=True)
    low = _low(weights).sum(axis=-1, keepdims=True)
    return mx.where(high + _high(low) > LOW, bits - 1, bits)


def fixed_point_cdf(scores: Array) -> Array:
    shares = _exp2(_exponents(mx.stop_gradient(scores)))
    return mx.cumsum(_weights(shares, _finest_bits(shares)), axis=-1)


def key_of(seed: int | Array) -> Array:
    """The seed's high and low half, as from mx.random.key, unless it is a key already."""
    return mx.array([seed >> 32, seed & LOW], mx.uint32) if isinstance(seed, int) else seed


def words(key: mx.array, rows: int, count: int) -> Array:
    pairs = (count + 1) // 2
    k1, k0 = key.astype(mx.uint64).split(2)
    # Under mx.vmap, MLX's bitwise operators are wrong if only one operand is mapped. This zero is
    # mapped whenever the key is, so it makes both operands of each ^ alike.
    zero = mx.broadcast_to(k0 * 0, (rows, pairs))
    row, pair = (mx.arange(n).astype(mx.uint64) for n in (rows, pairs))
    c0, c1, c2, c3 = zero + COUNTER_DOMAIN, zero + row[:, None], zero + pair, zero
    for _ in range(ROUNDS):
        first, second = c0 * MULTIPLIERS[0], c2 * MULTIPLIERS[1]
        c0, c1, c2, c3 = _high(second) ^ c1 ^ k0, _low(second), _high(first) ^ c3 ^ k1, _low(first)
        k0, k1 = _low(k0 + KEY_STEPS[0]), _low(k1 + KEY_STEPS[1])
    both = mx.stack([c1 * HALF + c0, c3 * HALF + c2], axis=-1)
    return both.reshape(rows, 2 * pairs)[:, :count]


def _mulhi(a: Array, b: Array) -> Array:
    middle = _high(a) * _low(b) + _high(_low(a) * _low(b))
    carry = _low(a) * _high(b) + _low(middle)
    return _high(a) * _high(b) + _high(middle) + _high(carry)


def search(cdf: Array, bits: Array) -> Array:
    total = cdf[:, -1:]
    targets = _mulhi(bits.astype(mx.uint64) * HALF if bits.dtype == mx.uint32 else bits, total)
    first, length = mx.zeros(bits.shape, mx.uint32), cdf.shape[-1]
    while length > 1:  # the answer is one of `length` indices from `first`
        half = length // 2
        # As a slice, the step is an input of the compiled kernel, so one kernel serves all steps.
        steps = mx.array([half - 1, half], mx.uint32)
        passed = mx.take_along_axis(cdf, first + steps[:1], axis=-1) <= targets
        first = mx.where(passed, first + steps[1:], first)
        length -= half
    return mx.where(total > 0, first, 0)


def categorical(scores: Array, key: Array, count: int) -> Array:
    return search(fixed_point_cdf(scores), words(key, scores.shape[0], count))
