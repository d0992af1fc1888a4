"""A peer: the sampler that someone who knows NumPy well would write, if speed mattered.

It narrows the row before it exponentiates, partitions for top-k, sorts only the values that can
be in the nucleus, and takes no running sum over a whole row.
"""

import math

import numpy as np

_BLOCK = 512


class NumpySampler:
    """Temperature, top-k, top-p and min-p, in that order."""

    def __init__(
        self, temperature: float = 1, top_k: int = 0, top_p: float = 1, min_p: float = 0
    ) -> None:
        self.temperature, self.top_k, self.top_p, self.min_p = temperature, top_k, top_p, min_p
        self.rng = np.random.default_rng(0)

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        if self.temperature == 0:
            return scores.argmax(axis=-1)
        return np.array([self._sample(row) for row in scores])  # a row stays in the cache

    def _sample(self, row: np.ndarray) -> int:
        ids = None
        if 0 < self.top_k < len(row):
            ids = _top_k(row, self.top_k)
        elif self.min_p and self.top_p == 1:
            ids = np.flatnonzero(row >= row.max() + self.temperature * math.log(self.min_p))
        if ids is not None:
            row = row[ids]
        weights = row - row.max()
        if self.temperature != 1:
            weights *= 1 / self.temperature
        np.exp(weights, out=weights)
        if self.top_p < 1:
            index = self._draw_from_nucleus(weights)
        else:
            if self.min_p:
                weights[weights < self.min_p] = 0
            index = self._draw(weights)
        return index if ids is None else ids[index]

    def _draw_from_nucleus(self, weights: np.ndarray) -> int:
        total = float(weights.sum())
        # The weights below the floor add up to less than 1 - p, so none is in the nucleus.
        floor = max((1 - self.top_p) * total / len(weights), self.min_p)
        best = np.sort(weights[weights >= floor])[::-1]
        mass = best.cumsum(dtype=np.float64)
        weight = best[self._search(mass[: mass.searchsorted(self.top_p * total) + 1])]
        equals = np.flatnonzero(weights == weight)
        return equals[int(self.rng.random() * len(equals))]

    def _draw(self, weights: np.ndarray) -> int:
        start = 0
        if len(weights) > 4 * _BLOCK:
            blocks = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
            start = _BLOCK * self._search(blocks.cumsum(dtype=np.float64))
            weights = weights[start : start + _BLOCK]
        return start + self._search(weights.cumsum(dtype=np.float64))

    def _search(self, mass: np.ndarray) -> int:
        return mass.searchsorted(self.rng.random() * mass[-1], side="right")


def _top_k(row: np.ndarray, k: int) -> np.ndarray:
    edge = np.partition(row, -k)[-k]  # faster than argpartition, even with the pass below
    ids = np.flatnonzero(row >= edge)
    if len(ids) == k:
        return ids
    above = np.flatnonzero(row > edge)
    return np.concatenate([above, np.flatnonzero(row == edge)[: k - len(above)]])
