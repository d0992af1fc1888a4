"""The search of a stored CDF on the GPU, and its self-check."""

import numpy as np

from tokensampler.arrays import Array
from tokensampler.backends.gpu.kernel import PADDED_WIDTH, THREADS, Kernel, Variant
from tokensampler.backends.metal import device
from tokensampler.backends.metal.backend import METAL
from tokensampler.backends.metal.launcher import LAUNCHER
from tokensampler.reference import cdf as reference

SEARCH = Variant(Kernel("search", "cdf bits sizes", "found"))
WORD_TYPES = ("uint32", "uint64")
MOST_GROUPS = 1 << 16  # beyond so many, each thread takes several words


def search(cdf: Array, bits: Array) -> Array:
    """Lazy indices [rows, count] for a CDF [rows, size] and words [rows, count]."""
    mx = device.mlx()
    if bits.size == 0:
        return mx.zeros(bits.shape, mx.uint32)
    groups = min(-(-bits.size // THREADS), MOST_GROUPS)
    sizes = [*cdf.shape, bits.shape[1], groups * THREADS]
    inputs = [cdf, bits, mx.array(sizes, mx.uint32)]
    return LAUNCHER.launch(SEARCH, [_padded(x) for x in inputs], [bits.shape], (groups, 1))[0]


def _padded(array: Array) -> Array:
    missing = PADDED_WIDTH - array.size
    return device.mlx().pad(array.reshape(-1), (0, missing)) if missing > 0 else array


def is_usable(word_type: str) -> bool:
    """Whether MLX runs on the GPU by default, and the kernel has passed its self-check there."""
    if not device.is_default():
        return False
    if failure := METAL.selfcheck.failure(frozenset([("search", word_type)]), check, word_type):
        METAL.selfcheck.give_up(failure, asked=False)
    return not failure


def check(word_type: str) -> str | None:
    """Search CDFs of every magnitude, with runs of zero mass, beside the reference."""
    mx = device.mlx()
    totals = [0, 1, 5, 2**32 - 1, 2**32 + 1, 2**53 + 1, 2**63, 2**64 - 1]
    words = np.stack([reference.words(0, row, THREADS + 3) for row in range(len(totals))])
    words[:, -2:] = np.array([0, 2**64 - 1], np.uint64)
    bits = words if word_type == "uint64" else (words >> np.uint64(32)).astype(np.uint32)
    rows = []
    for total, row in zip(totals, bits.tolist(), strict=True):
        # Steps on both sides of the first targets, so that an error of 1 in any of them shows.
        targets = [word * total >> 8 * bits.itemsize for word in row[:17]]
        rows.append(sorted([0, *targets, *(min(t + 1, total) for t in targets), total, total]))
    cdf = np.array(rows, np.uint64)
    found = np.array(search(mx.array(cdf), mx.array(bits)).tolist())
    for row, total in enumerate(totals):
        if not np.array_equal(found[row], reference.search(cdf[row], bits[row])):
            return f"the search of a CDF of total {total} by {word_type} words gave other indices"
    return None
