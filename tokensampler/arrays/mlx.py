"""MLX's arrays."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokensampler import _core
from tokensampler.arrays import tracing
from tokensampler.arrays.backlog import MlxBacklog
from tokensampler.arrays.base import Array, MlxArray, rebased, wrong_dtype
from tokensampler.arrays.numpy import NUMPY


class MLX:
    name = "mlx"

    def __init__(self, mx: ModuleType) -> None:
        self.mx = mx

    def evaluate(self, array: Array) -> None:
        """Call before a readback: this raises on a traced array, and the buffer protocol cannot."""
        try:
            self.mx.eval(array)
        except ValueError as error:
            if not tracing.is_traced(array):
                raise
            raise ValueError(
                "this call reads an MLX array back to the CPU, which cannot be done under "
                "mx.compile or mx.vmap: make it outside the transformed function"
            ) from error

    def read(self, scores: MlxArray) -> NDArray[Any]:
        self.evaluate(scores)
        view = memoryview(scores)
        if view.format in ("f", "e"):
            return np.asarray(view)
        if view.format == "bfloat16" and view.c_contiguous:  # nothing need go through MLX's queue
            return np.ndarray(scores.shape, np.uint16, view)
        if scores.dtype != self.mx.bfloat16:  # an older MLX gives its format as that of bytes
            return NUMPY.read(np.asarray(view))
        return np.asarray(scores.view(self.mx.uint16))

    def float32_copy(self, scores: Array) -> Array:
        mx = self.mx
        if scores.dtype == mx.complex64:
            raise wrong_dtype(scores.dtype)
        if scores.dtype != mx.float64:
            return mx.array(scores.astype(mx.float32))
        with mx.stream(mx.cpu):  # no GPU has float64
            if scores.size:
                rounded = scores.astype(mx.float32).astype(mx.float64)
                scores = rebased(mx, scores, rounded, lambda x: x.max(axis=-1, keepdims=True))
            return scores.astype(mx.float32)

    def to_numpy(self, values: Array) -> NDArray[Any]:
        self.evaluate(values)
        return np.asarray(values)

    def from_numpy(self, values: Array, like: Array) -> Array:
        return self.mx.array(np.asarray(values))

    def tokens(self, ids: Array, like: Array) -> Array:
        if not isinstance(ids, (np.ndarray, np.generic)):
            return ids
        if ids.size == 1:  # MLX takes it faster from Python than from NumPy
            return self.mx.array(ids.tolist(), self.mx.uint32)
        return self.mx.array(np.asarray(ids, np.uint32))

    def join(self, parts: Sequence[Array]) -> Array:
        return self.mx.concatenate(list(parts))

    def is_lazy(self, array: Array) -> bool:
        return True

    def queue(self, arrays: Sequence[Array]) -> None:
        try:
            self.mx.async_eval(arrays)
        except ValueError:
            if not tracing.is_traced(*arrays):  # a traced array cannot be evaluated
                raise

    def carrying(self, token: Array, reports: Sequence[Array]) -> Array:
        return self.mx.depends(token, reports)

    def is_traced(self, array: Array) -> bool:
        return tracing.is_traced(array)

    def has_values(self, array: Array) -> bool:
        return not tracing.is_placeholder(array)

    def backlog(self) -> MlxBacklog[Any]:
        return MlxBacklog(self.mx)

    def seed_halves(self, key: Array = None) -> Array:
        """The low and the high half of a fresh seed, not yet evaluated."""
        return self.mx.random.randint(0, 2**31 - 1, (2,), key=key)

    def fresh_seed(self) -> int:
        """What `seed_halves` gives, and with the same effect on the generator."""
        if not self._can_follow_the_generator:
            low, high = self.to_numpy(self.seed_halves()).tolist()
            return int(high << 32 | low)
        random = self.mx.random
        key = random.state[0]
        self.evaluate(key)
        state, seed = _core.next_mlx_seed(key.tolist())
        random.seed(state)
        return seed

    @functools.cached_property
    def _can_follow_the_generator(self) -> bool:
        """Whether this MLX makes random integers as the native core expects."""
        before = self.mx.random.key(0x0123_4567_89AB_CDEF)
        after, used = self.mx.random.split(before)
        (a, b), (low, high) = after.tolist(), self.seed_halves(used).tolist()
        return _core.next_mlx_seed(before.tolist()) == (a << 32 | b, high << 32 | low)
