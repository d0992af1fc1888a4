"""Rows of scores that are hard for one shortcut or another."""

import numpy as np

DTYPES = ("float32", "float16", "bfloat16")
FLOAT32 = np.finfo(np.float32)


def stored_as(dtype, scores):
    """Scores as a batch holds them. bfloat16 is rounded towards zero."""
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        if dtype == "bfloat16":
            return (np.asarray(scores, np.float32).view(np.uint32) >> 16).astype(np.uint16)
        return np.asarray(scores).astype(dtype)


def log_of(probabilities):
    with np.errstate(divide="ignore"):
        return np.log(probabilities).astype(np.float32)


def peaked(rng, size):
    """Like a model's: a few likely tokens above a wide, low tail."""
    scores = rng.normal(0, 2, size)
    head = rng.integers(0, size, 12)
    scores[head] = 6 + np.log(size) - rng.exponential(2.5, len(head))
    return scores


def _winner_at(place):
    def make(rng, size):
        scores = rng.normal(0, 1, size)
        scores[place] = 5 + np.log(size)
        return scores

    return make


def _masked_but(share):
    def make(rng, size):
        alive = rng.random(size) < share
        alive[rng.integers(size)] = True
        return np.where(alive, rng.normal(0, 2, size), -np.inf)

    return make


def _one_a_block(rng, size):
    """Each block's maximum says nothing about its other scores."""
    scores = rng.normal(-12, 1, size)
    scores[::128] = rng.normal(0, 0.01, len(scores[::128]))
    return scores


def _one_full_block(rng, size):
    """One block has as much mass as its maximum allows; the others have as little."""
    scores = np.full(size, -np.inf)
    scores[::128] = 0
    scores[size // 2 :][:256] = 0
    return scores


def _neighbours(rng, size):
    """Consecutive floats, whose weights are not in the order of their scores."""
    scores = (np.float32(-0.3465).view(np.int32) + rng.integers(0, 4096, size)).astype(np.int32)
    scores = scores.view(np.float32)
    scores[rng.integers(size)] = 0
    return scores


def _fading(rng, size):
    """One token, and a tail whose weights round to 0, 1 or a few."""
    scores = np.log(2) * rng.uniform(-43, -37, size)
    scores[rng.integers(size)] = 0
    return scores


KINDS = {
    "peaked": peaked,
    "flat": lambda rng, size: rng.normal(0, 1, size),
    "wide": lambda rng, size: rng.normal(0, 12, size),
    "log_probs": lambda rng, size: peaked(rng, size) - 10 - np.log(size),
    "equal": lambda rng, size: np.full(size, -3.25),
    "ties": lambda rng, size: rng.integers(-3, 3, size),
    "peaked_ties": lambda rng, size: np.round(peaked(rng, size)),
    "ascending": lambda rng, size: np.linspace(-10, 10, size),
    "descending": lambda rng, size: np.linspace(10, -10, size),
    "winner_first": _winner_at(0),
    "winner_last": _winner_at(-1),
    "half_masked": _masked_but(0.5),
    "mostly_masked": _masked_but(0.004),
    "one_left": _masked_but(0),
    "masked_with_lowest": lambda rng, size: np.maximum(_masked_but(0.1)(rng, size), FLOAT32.min),
    "one_a_block": _one_a_block,
    "one_full_block": _one_full_block,
    "neighbours": _neighbours,
    "fading": _fading,
    "zeros": lambda rng, size: rng.choice([-0.0, 0.0, -1.0], size),
    "negative_zeros": lambda rng, size: np.full(size, -0.0),
    "subnormal": lambda rng, size: rng.integers(-200, 200, size) * 2.0**-137,
    "subnormal_halves": lambda rng, size: rng.integers(-200, 200, size) * 2.0**-24,
    "offset": lambda rng, size: rng.normal(60_000, 8, size),
    "huge": lambda rng, size: rng.uniform(-1, 1, size) * FLOAT32.max,
    "extremes": lambda rng, size: rng.choice([FLOAT32.min, FLOAT32.max, 0, FLOAT32.tiny], size),
    "every_magnitude": lambda rng, size: rng.normal(0, 1, size) * 10 ** rng.uniform(-44, 37, size),
}


def make(kinds, size, dtype="float32", seed=0):
    """[len(kinds), size]"""
    rng = np.random.default_rng([seed, size])
    return np.stack([stored_as(dtype, KINDS[kind](rng, size)) for kind in kinds])


def history_for(scores, length=24, seed=0):
    """[rows, length]: the best ids and some others, with repeats for the penalties to find."""
    rng = np.random.default_rng(seed)
    best = np.argsort(-np.nan_to_num(scores.astype(np.float64)), kind="stable")[:, :3]
    pool = np.hstack([best, rng.integers(0, scores.shape[1] + 2, (len(scores), 2))])
    phrase = rng.integers(0, pool.shape[1], 7)
    picks = np.where(rng.random(length) < 0.85, np.resize(phrase, length), 0)
    return pool[:, picks]


def bitmask(allowed):
    """Bools [..., V] as a grammar bitmask."""
    padding = [(0, 0)] * (allowed.ndim - 1) + [(0, -allowed.shape[-1] % 32)]
    return np.packbits(np.pad(allowed, padding), axis=-1, bitorder="little").view("<i4")
