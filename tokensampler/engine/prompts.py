"""Keys that follow a prompt, and not its place in a batch."""

import collections
import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

from tokensampler.engine.locks import Lock


def prompt_seed(seed: int, prompt: Sequence[int]) -> int:
    """BLAKE2b of the seed and the ids. Seeded texts rest on this, so it never changes."""
    data = seed.to_bytes(8, "little") + np.array(prompt, "<u4").tobytes()
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


class PromptCounts:
    """How many times each prompt has been started, by its seed."""

    def __init__(self, counts: Mapping[int, int] | None = None) -> None:
        self.counts = collections.Counter(counts)
        self._lock = Lock()

    def take(self, seed: int) -> int:
        with self._lock:
            self.counts[seed] += 1
            return self.counts[seed] - 1
