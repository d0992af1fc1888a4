"""The rows, settings and histories that are measured, and how a row reaches a contestant."""

import numpy as np

import tokensampler as ts
from benchmarks.options import Options
from benchmarks.real_rows import real_rows

USUAL = "T=0.7, k=50, p=0.9"
SETTINGS = {
    "greedy": [ts.Temperature(0)],
    "min_p=0.05": [ts.MinP(0.05)],
    USUAL: [ts.Temperature(0.7), ts.TopK(50), ts.TopP(0.9)],
    "T=0.8": [ts.Temperature(0.8)],
    "p=0.95": [ts.TopP(0.95)],
    "T=1.5, p=0.95": [ts.Temperature(1.5), ts.TopP(0.95)],
}
_HUGE_PAGE = 2 << 20


def model_rows(options: Options, model: str) -> np.ndarray:
    return real_rows(model)[:, : options.size(None, 1500)]


def text_like_history(rows: np.ndarray, length: int) -> np.ndarray:
    """Ids by Zipf's law, likeliest in `rows` first. The end repeats the start, for DRY to find."""
    ranked = np.argsort(-rows.mean(axis=0))
    share = 1 / np.arange(1, len(ranked) + 1)
    history = np.random.default_rng(0).choice(ranked, length, p=share / share.sum())
    history[-8:] = history[:8]
    return history


class Feed:
    """Writes batch after batch of `rows` into one buffer, `scores`, as a model would."""

    def __init__(self, rows: np.ndarray, batch: int = 1) -> None:
        size = batch * rows[0].nbytes
        # Where a buffer lies decides how much of it the cache can hold. So it starts on a huge
        # page, and all the contestants of a race share it.
        memory = np.empty(size + 2 * _HUGE_PAGE, np.uint8)
        self._rows, self._bytes = rows, memory[-memory.ctypes.data % _HUGE_PAGE :][:size]
        self.scores = self._bytes.view(rows.dtype).reshape(batch, -1)

    def load(self, index: int) -> None:
        for i, row in enumerate(self.scores, index * len(self.scores)):
            row[:] = self._rows[i % len(self._rows)]
        self._bytes.max()  # the copy's source has pushed some of it out of the cache
