"""Prints the dispatches and bytes read for a token, as the emulator counts them.

Run it on Linux, with clang: python -m tests.metal.traffic
"""

import mlx.core as mx
import numpy as np

from tests.emulator import emulated_device
from tests.support.real_rows import XLMR, real_rows
from tokensampler import Sampler
from tokensampler.cli.check import SETTINGS


def traffic(settings, rows, dtype):
    """For each row alone: dispatches, bytes of scores read, and all bytes read."""
    with emulated_device("count") as device:
        sampler, counts = Sampler(**settings, seed=0, backend="metal"), []
        for row in rows:
            scores = mx.array(row[None]).astype(dtype)
            sampler.backend_for(scores)  # the self-check is not to be counted
            device.dispatches.clear()
            mx.eval(sampler(scores))
            reads = [dispatch.bytes_read for dispatch in device.dispatches]
            scores_read = sum(read["scores"] for read in reads)
            counts.append((len(reads), scores_read, sum(sum(read.values()) for read in reads)))
    return np.array(counts)


def main():
    real = real_rows(XLMR)
    flat = np.random.default_rng(0).standard_normal((4, real.shape[1]), np.float32)
    cases = [(label, settings, real) for label, settings in SETTINGS.items()]
    cases += [
        ("p=0.95, N(0, 1) scores", SETTINGS["p=0.95"], flat),
        ("p=0.95, equal scores", SETTINGS["p=0.95"], flat[:1] * 0),
        ("T=0.7, k=50, p=0.9, equal scores", SETTINGS["T=0.7, k=50, p=0.9"], flat[:1] * 0),
    ]
    print("| Setting | Scores | Dispatches | kB of scores | Reads of the row | Most | kB in all |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for label, settings, rows in cases:
        for name in "float32", "bfloat16":
            dtype = getattr(mx, name)
            dispatches, scores, total = traffic(settings, rows, dtype).T
            reads = scores / (rows.shape[1] * dtype.size)
            print(
                f"| {label} | {name} | {dispatches.max()} | {np.median(scores) / 1e3:,.0f} "
                f"| {np.median(reads):.2f} | {reads.max():.2f} | {np.median(total) / 1e3:,.0f} |"
            )


if __name__ == "__main__":
    main()
