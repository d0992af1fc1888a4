"""The token ids of one request, of which the newest may not have been computed yet."""

from collections.abc import Sequence
from typing import TypeGuard

import numpy as np
from numpy.typing import NDArray

from tokensampler import _core
from tokensampler.arrays import Array, Framework, snapshot, to_numpy

# Each lazy id holds a buffer on its device. Older ones are long computed, so they read at once.
_MOST_PENDING = 128


class LazyIds:
    """A copy of ids on a device, since the caller may write to the array. Rows can share it."""

    __slots__ = ("_on_host", "array")

    def __init__(self, ids: Array) -> None:
        self.array = snapshot(ids)
        self._on_host: list[int] | None = None

    def alone(self, place: int) -> Array:
        """One of the ids as an array [1], still on the device."""
        return self.array if self.array.shape == (1,) else self.array.reshape(-1)[place : place + 1]

    def item(self, place: int) -> int:
        if self._on_host is None:
            ids = self.array if self.array.ndim == 1 else to_numpy(self.array).ravel()
            self._on_host = ids.tolist()
        return self._on_host[place]


class Text:
    """The ids on the host are in a native history. After them come those that are still lazy."""

    def __init__(self, ids: Sequence[int]) -> None:
        self.known = _core.History()
        self.known.extend(ids)
        self.pending: list[tuple[LazyIds, int]] = []  # an array, and the id's place in it
        self._on_device: Array = None  # some of the first ids, as `on_device` last gave them

    def copy(self) -> "Text":
        other = Text(self.known.array().tolist())
        other.pending, other._on_device = self.pending.copy(), self._on_device
        return other

    def append_lazy(self, ids: LazyIds, place: int) -> None:
        self.pending.append((ids, place))
        if len(self.pending) > _MOST_PENDING:
            self._read(_MOST_PENDING // 2)

    def truncate(self, size: int) -> None:
        self.known.truncate(size)
        del self.pending[size - len(self.known) :]
        if self._on_device is not None and len(self._on_device) > size:
            self._on_device = self._on_device[:size]

    def history(self) -> _core.History:
        """All the ids on the host, which waits for the lazy ones."""
        if self.pending:
            self._read(len(self.pending))
        return self.known

    def recent(self, count: int) -> NDArray[np.int64]:
        """The last ids on the host, which waits for the lazy ones."""
        known = self.history()
        return known.array(max(len(known) - count, 0))

    def read_behind(self, framework: Framework, scores: Array) -> None:
        """Read the lazy ids, while their GPU goes on to these scores.

        It works in the order of its queue, so the ids go first. Reading them then waits for the
        last step alone, and not for the forward pass of the one that is being built.
        """
        if self.pending:
            if framework.is_lazy(scores):
                framework.queue([x.array for x, _ in self.pending if type(x.array) is type(scores)])
                framework.queue([scores])
            self._read(len(self.pending))

    def as_it_is(self, framework: Framework, like: Array) -> Array:
        """All the ids for a GPU, with no wait: the native history, unless some are still lazy."""
        if self.pending and framework.is_lazy(like):
            return self.on_device(framework, like)
        return self.history()

    def on_device(self, framework: Framework, like: Array) -> Array:
        """All the ids beside `like`, with nothing evaluated. Only the new ones are copied there."""
        parts = [self._on_device] if type(self._on_device) is type(like) else []
        have, known = sum(map(len, parts)), len(self.known)
        if have < known or not parts:
            parts.append(framework.from_numpy(self.known.array(have), like))
        new = self.pending[max(have - known, 0) :]
        parts += [ids.alone(place) for ids, place in new]
        self._on_device = framework.join(parts)
        return self._on_device

    def _read(self, count: int) -> None:
        self.known.extend([ids.item(place) for ids, place in self.pending[:count]])
        del self.pending[:count]


def is_texts(tokens: object) -> TypeGuard[list[Text]]:
    """Whether a request's history is a `Text` for each row."""
    return type(tokens) is list and bool(tokens) and type(tokens[0]) is Text
