"""The host's half of a thinking budget: which id the text calls for, as in reference/controls.py.

The kernel has the other half. It forces that id if enough tokens have been generated, the row has
the id, and the mask allows it.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokensampler import _core

NO_TOKEN = -1

HostIds: TypeAlias = _core.History | NDArray[np.int64]
"""One row's history. In an array, negative ids are padding."""


def last_ids(ids: HostIds, count: int) -> NDArray[np.int64]:
    """At most so many of the last ids, without padding."""
    start = max(len(ids) - count, 0)
    if isinstance(ids, _core.History):
        return ids.array(start)
    return ids[start:] if ids[start:].min(initial=0) >= 0 else last_ids(ids[ids >= 0], count)


def _ends_of(ids: HostIds, pattern: list[int]) -> NDArray[np.int64]:
    """The index after each occurrence. A native history keeps these, and searches only new ids."""
    if isinstance(ids, _core.History):
        return ids.ends_of(pattern)
    ends = np.flatnonzero(ids[len(pattern) - 1 :] == pattern[-1]) + len(pattern)
    for back, token in enumerate(reversed(pattern[:-1]), 2):
        ends = ends[ids[ends - back] == token]
    return ends


class ThoughtLimit(NamedTuple):
    """One row's ThinkingBudget."""

    tokens: float
    start: list[int]
    end: list[int]

    def due(self, ids: HostIds) -> int:
        """The next id of the end marker if an open thought has its tokens, or else NO_TOKEN."""
        if not isinstance(ids, _core.History):
            ids = ids[ids >= 0]
        starts, ends = _ends_of(ids, self.start), _ends_of(ids, self.end)
        first = starts.searchsorted(ends[-1] if len(ends) else 0, "right")
        if first == len(starts) or (length := len(ids) - int(starts[first])) < self.tokens:
            return NO_TOKEN
        tail = last_ids(ids, min(length, len(self.end) - 1)).tolist()
        while tail != self.end[: len(tail)]:
            del tail[0]
        return self.end[len(tail)]
