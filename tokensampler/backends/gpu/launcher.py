"""All that the shared code asks of one kind of GPU. No method waits for the GPU or reads it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tokensampler.arrays import Array
from tokensampler.backends.gpu.kernel import PADDED_WIDTH, Variant

Shape: TypeAlias = tuple[int, ...]
Function: TypeAlias = Callable[..., Sequence[Array]]


class Constant:
    """A table that is sent to each GPU once. Its rows are padded with 0 to one width."""

    def __init__(self, rows: Sequence[Any], dtype: str = "uint32") -> None:
        self.values = np.zeros((len(rows), max(PADDED_WIDTH, *map(len, rows))), dtype)
        for padded, row in zip(self.values, rows, strict=True):
            padded[: len(row)] = row
        self.copies: dict[object, Array] = {}


def float_bits(value: ArrayLike) -> int:
    return int(np.asarray(value, np.float32).view(np.uint32))


class Launcher(Protocol):
    def holds(self, value: object) -> bool:
        """Whether this is an array that the kernels can read where it is."""

    def upload(self, values: NDArray[Any]) -> Array:
        """A copy on the GPU. uint16 stands for bfloat16."""

    def constant(self, table: Constant) -> Array:
        """A copy on the GPU, which may be an earlier one."""

    def cast(self, array: Array, dtype: str) -> Array:
        """Integers as this NumPy dtype, modulo its range."""

    def widened(self, table: Array, fill: float | None) -> Array:
        """The table, or one that is padded if kernels cannot take so small a one.

        With no `fill`, the table has one column, which is repeated.
        """

    def stacked(self, rows: Sequence[Array], fill: int) -> Array:
        """A table of one-dimensional arrays of one dtype, each padded on the right."""

    def has_values(self, array: Array) -> bool:
        """Whether reading the array back is possible, as it is not while a graph is recorded."""

    def launch(
        self, variant: Variant, inputs: Sequence[Array], shapes: Sequence[Shape], groups: Shape
    ) -> Sequence[Array]:
        """Outputs of these shapes, from a group of THREADS threads for each (part, row)."""

    def run(
        self, function: Function, layout: Hashable, *tables: Array, reuse: bool
    ) -> Sequence[Array]:
        """function(self, layout, *tables), whose results lead with the rows of the first table.

        With `reuse`, the same layout and shapes are expected again.
        """
