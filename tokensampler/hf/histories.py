"""How the token ids [rows, length] of one call relate to those of earlier calls."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Histories: TypeAlias = NDArray[np.int64]


def starts_with(ids: Histories, prefix: Histories) -> bool:
    return np.array_equal(ids[:, : prefix.shape[1]], prefix)


class Trail:
    """The ids that one request has shown so far, for a loop that does not say where it starts."""

    def __init__(self, first: Histories) -> None:
        self.first = self.last = first

    def is_next_step(self, ids: Histories) -> bool:
        return ids.shape[1] == self.last.shape[1] + 1 and starts_with(ids, self.last)

    def leads_to(self, ids: Histories) -> bool:
        """Whether this is the next step, or a rewind to some step after the first."""
        return ids.shape[1] > self.first.shape[1] and starts_with(self.last, ids[:, :-1])
