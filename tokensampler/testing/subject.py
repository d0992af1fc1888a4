"""The sampler under test, behind NumPy arrays."""

import importlib
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokensampler.arrays import Array, framework_of, to_numpy

_MODULES = {"numpy": "numpy", "torch": "torch", "mlx": "mlx.core"}
_SCORES_A_CALL = 1 << 21


class Fault(Exception):
    """The sampler did something wrong, which the message describes."""


class Refusal(Fault):
    """The sampler raised an exception."""


class Subject:
    def __init__(self, sampler: Callable[[Any], Any], framework: str) -> None:
        if not isinstance(framework, str) or framework not in _MODULES:
            allowed = ", ".join(map(repr, _MODULES))
            raise ValueError(f"framework must be one of {allowed}, but is {framework!r}")
        self._sampler, self.framework = sampler, framework
        self._module = importlib.import_module(_MODULES[framework])
        self.rank = 2  # of the calls that `draw` makes
        self.takes_batches = True

    def has(self, dtype: str) -> bool:
        return hasattr(self._module, dtype)

    def rounded(self, scores: NDArray[Any], dtype: str) -> NDArray[np.float64]:
        """The values that the sampler gets."""
        array = self._array(scores, dtype)
        return to_numpy(framework_of(array).float32_copy(array)).astype(np.float64)

    def call(self, scores: NDArray[Any], dtype: str = "float32") -> NDArray[Any]:
        """One call: an id for each row, in whatever shape the sampler gave them."""
        array = self._array(scores, dtype)
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                ids = np.array(to_numpy(self._sampler(array)))
        except Exception as error:
            raise Refusal(f"raised {type(error).__name__}: {error!s:.70}") from error
        if ids.dtype.kind not in "iu" or ids.size != scores[..., 0].size:
            raise Fault(f"gave {ids.dtype} {list(ids.shape)} for scores {list(scores.shape)}")
        if (outside := ids[(ids < 0) | (ids >= scores.shape[-1])]).size:
            raise Fault(f"gave id {outside[0]:,}, which is out of range")
        return ids.astype(np.int64)

    def draw(self, rows: NDArray[Any], dtype: str = "float32") -> NDArray[np.int64]:
        """An id for each of [n, V] rows, in calls of a shape that the sampler takes."""
        step = max(2, _SCORES_A_CALL // rows.shape[1]) if self.takes_batches else 1
        parts = (rows[start : start + step] for start in range(0, len(rows), step))
        shaped = (part[0] if self.rank == 1 else part[(None,) * (self.rank - 2)] for part in parts)
        return np.concatenate([self.call(part, dtype).ravel() for part in shaped])

    def find_shape(self, row: NDArray[Any]) -> None:
        """Find a rank that the sampler takes, so that refusing others fails only their checks."""
        for rank, takes_batches in (2, True), (2, False), (1, False), (3, False), (2, True):
            self.rank, self.takes_batches = rank, takes_batches
            try:
                self.draw(np.stack([row, row]))
            except Fault:
                continue
            return

    def _array(self, scores: NDArray[Any], dtype: str) -> Array:
        """A new array each time, since the sampler may write to it."""
        values, kind = np.array(scores, np.float32, order="C"), getattr(self._module, dtype)
        if self.framework == "torch":
            return self._module.from_numpy(values).to(kind)
        if self.framework == "mlx":
            return self._module.array(values).astype(kind)
        return values.astype(kind, copy=False)
