"""How the token ids [rows, length] of one call relate to those of an earlier call."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Ids: TypeAlias = NDArray[np.int64]


def starts_with(ids: Ids, prefix: Ids) -> bool:
    return np.array_equal(ids[:, : prefix.shape[1]], prefix)


def is_next_step(ids: Ids, last: Ids) -> bool:
    return ids.shape[1] == last.shape[1] + 1 and starts_with(ids, last)


def is_same_request(ids: Ids, first: Ids, last: Ids) -> bool:
    """Whether this is the step after `last`, or a rewind to some step after `first`."""
    return ids.shape[1] > first.shape[1] and starts_with(last, ids[:, :-1])
