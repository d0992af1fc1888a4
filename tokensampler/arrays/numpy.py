"""NumPy's arrays."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokensampler.arrays.base import LARGE_OFFSET, Array, rebased, wrong_dtype

_READ_IN_PLACE = frozenset(map(np.dtype, (np.float32, np.float16)))


class NumPy:
    name = "numpy"

    def read(self, scores: Array) -> NDArray[Any]:
        if scores.dtype in _READ_IN_PLACE:
            return np.asarray(scores)
        if scores.dtype.name == "bfloat16":  # from ml_dtypes
            return np.asarray(scores).view(np.uint16)
        return self.float32_copy(scores)

    def float32_copy(self, scores: Array) -> NDArray[np.float32]:
        if scores.dtype.kind not in "fiub" and scores.dtype.name != "bfloat16":
            raise wrong_dtype(scores.dtype)
        with np.errstate(all="ignore"):
            copy = np.array(scores, np.float32)
            if scores.dtype.kind == "f" and scores.itemsize > 4 and copy.size:
                large = ~(np.abs(copy.max(axis=-1)) < LARGE_OFFSET)
                if large.any():
                    row_max = partial(np.max, axis=-1, keepdims=True)
                    copy[large] = rebased(np, np.asarray(scores)[large], copy[large], row_max)
        return copy

    def to_numpy(self, values: Array) -> NDArray[Any]:
        return np.asarray(values)

    def from_numpy(self, values: Array, like: Array) -> Array:
        return values[()]

    tokens = from_numpy

    def join(self, parts: Sequence[Array]) -> Array:
        return np.concatenate(parts)

    def is_lazy(self, array: Array) -> bool:
        return False

    def queue(self, arrays: Sequence[Array]) -> None:
        pass  # they are computed already

    def carrying(self, token: Array, reports: Sequence[Array]) -> Array:
        return token

    def fresh_seed(self) -> int:
        return int(np.random.random() * 2.0**53)


NUMPY = NumPy()
