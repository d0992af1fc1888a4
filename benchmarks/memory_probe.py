"""Prints by how many bytes sampling raises the peak resident size. `scaling` runs it.

It is a process of its own because memory that an earlier benchmark freed would hide the rise.
"""

import ctypes
import resource
import sys
from pathlib import Path

import numpy as np

import tokensampler as ts
from benchmarks.real_rows import XLMR, real_rows

SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.8},
    {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1},
    {"temperature": 1.5, "top_p": 0.95},
]
HISTORY = np.arange(16)


def peak() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's ru_maxrss starts at the parent's size.
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def fresh_peak() -> int:
    """On Linux, first gives back the pages that start-up freed, whose reuse would show no rise."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    return peak()


def samplers() -> list[ts.Sampler]:
    return [ts.Sampler(**settings, seed=0, backend="cpu") for settings in SETTINGS]


def over_shape(batch: int, size: int) -> int:
    rows = real_rows(XLMR)
    scores = np.empty((batch, size), np.float32)
    width = min(size, rows.shape[1])
    chains = samplers()
    for sampler in chains:
        sampler(rows[0, :128], tokens=HISTORY)  # pages the code in
    scores.fill(0)
    before = fresh_peak()
    for first in range(0, 8, batch):
        for i, row in enumerate(scores, first):
            row.reshape(-1, width)[:] = rows[i % len(rows), :width]
        for sampler in chains:
            sampler(scores, tokens=HISTORY)
    return peak() - before


def over_calls(calls: int) -> int:
    rows, chains = real_rows(XLMR)[:, :1024], samplers()

    def run(count: int) -> None:
        for i in range(count):
            sampler, row = chains[i % len(chains)], rows[i // len(chains) % len(rows)]
            if i % 7:
                sampler(row, tokens=HISTORY)
            else:
                sampler.draw(row, position=i, tokens=HISTORY, logprobs=3)

    run(calls // 100)
    before = peak()
    run(calls)
    return peak() - before


if __name__ == "__main__":
    ts.set_num_threads(1)
    print({"shape": over_shape, "calls": over_calls}[sys.argv[1]](*map(int, sys.argv[2:])))
