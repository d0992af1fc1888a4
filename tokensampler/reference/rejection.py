"""Speculative sampling (Leviathan, Kalman and Matias, 2023; Chen and others, 2023)."""

import numpy as np
from numpy.typing import NDArray

from tokensampler.reference.arithmetic import TOP_WEIGHT
from tokensampler.reference.draw import draw
from tokensampler.reference.philox import Key

# The draft was drawn with the position's usual words, so a test or a redraw with those would depend
# on the drafted token, and be biased. These words lie far above them.
FIRST_REDRAW_WORD = 1 << 20
ACCEPTANCE_WORD = FIRST_REDRAW_WORD - 1


def accept_or_redraw(
    drafted: int, target: NDArray[np.uint64], draft: NDArray[np.uint64], key: Key
) -> int:
    """Keep the token with probability p / q, and otherwise draw from what p has in excess of q."""
    target_mass, draft_mass = int(target.sum()), int(draft.sum())
    p, q = int(target[drafted]) * draft_mass, int(draft[drafted]) * target_mass
    if key.word(ACCEPTANCE_WORD) * q < p << 64:
        return drafted
    excess = np.maximum(target / target_mass - draft / draft_mass, 0)
    if not excess.any():  # the two differ by less than float64 can show
        return drafted
    weights = np.rint(excess / excess.max() * TOP_WEIGHT).astype(np.uint64)
    return draw(weights, key, FIRST_REDRAW_WORD)
