"""Distributions are compared whole, by total variation, so no test depends on a lucky draw."""

import numpy as np

ROUNDING = 2e-5  # what float32 scores and a token or two at the edge of a wide cut can move


def softmax(scores):
    scores = np.asarray(scores, np.float64)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def distance(ours, theirs):
    """The total variation of the row that differs most."""
    return np.abs(ours - theirs).sum(axis=-1).max() / 2


def assert_same(ours, theirs, rows, tolerance=ROUNDING):
    """Also checks that the test has teeth: doing nothing to `rows` would have failed it."""
    assert distance(ours, theirs) <= tolerance
    assert distance(softmax(rows), theirs) > 10 * tolerance


def with_ties(rows):
    """The scores cut down to bfloat16's precision, in which ties at an edge are the normal case."""
    return (rows.view(np.uint32) & 0xFFFF0000).view(np.float32)


def likely_history(rows, length=200):
    """For each row, tokens from among its ten best, so that penalties move real mass."""
    best = np.argsort(-rows, axis=-1)[:, :10]
    picks = np.random.default_rng(0).geometric(0.3, (len(rows), length)) % 10
    return np.take_along_axis(best, picks, axis=-1)
