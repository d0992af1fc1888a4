"""The kernels as lazy MLX operations, through mx.fast.metal_kernel."""

import functools
import threading
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokensampler.arrays import Array
from tokensampler.arrays.tracing import is_placeholder, is_traced, mlx
from tokensampler.backends.gpu.kernel import BUFFER_TYPES, PADDED_WIDTH, THREADS, Variant
from tokensampler.backends.gpu.launcher import Constant, Function, Shape
from tokensampler.backends.gpu.tables import flat
from tokensampler.backends.metal import device

PRELUDE = Path(__file__).with_name("prelude.h")
MOST_GRAPHS = 256  # that a thread keeps

# MLX declares a thread attribute for a kernel only if its body names it, so these go in the body.
_PLACE = """namespace ts = tokensampler;
const ts::Place place = {thread_index_in_threadgroup, threadgroup_position_in_grid.x,
threadgroup_position_in_grid.y, threadgroups_per_grid.y};
"""


@functools.cache
def _kernel(variant: Variant) -> Any:
    header, body = variant.text(PRELUDE)
    return mlx().fast.metal_kernel(
        name=variant.name,
        input_names=variant.kernel.inputs.split(),
        output_names=variant.kernel.outputs.split(),
        source=_PLACE + body,
        header=header,
    )


class _Graphs(threading.local):
    """Compiled functions. Each thread has its own, for the reason given in arrays/tracing.py."""

    def __init__(self) -> None:
        self.by_key: dict[object, Function] = {}
        self.builds: list[None] = []  # not empty if one has run in Python since it was cleared


class MetalLauncher:
    def __init__(self) -> None:
        self.graphs = _Graphs()

    def holds(self, value: object) -> bool:
        return isinstance(value, mlx().array)

    def upload(self, values: NDArray[Any]) -> Array:
        array = mlx().array(np.ascontiguousarray(values))
        return array.view(mlx().bfloat16) if values.dtype == np.uint16 else array

    def constant(self, table: Constant) -> Array:
        if self not in table.copies:
            table.copies[self] = self.upload(table.values)  # not lazy, so any thread can use it
        return table.copies[self]

    def cast(self, array: Array, dtype: str) -> Array:
        wanted = getattr(mlx(), dtype)
        return array.view(wanted) if array.itemsize == wanted.size else array.astype(wanted)

    def widened(self, table: Array, fill: float | None) -> Array:
        mx, shape = mlx(), (len(table), PADDED_WIDTH)
        if table.size >= PADDED_WIDTH:
            return table
        if fill is None:
            return mx.broadcast_to(table, shape)
        return mx.concatenate([table, mx.full(shape, fill, table.dtype)], axis=1)

    def stacked(self, rows: Sequence[Array], fill: int) -> Array:
        if len(rows) == 1:
            return rows[0].reshape(1, len(rows[0]))
        mx, width = mlx(), max(map(len, rows))
        padding = mx.full((width,), fill, rows[0].dtype)
        parts = [part for row in rows for part in (row, padding[len(row) :]) if len(part)]
        return mx.concatenate(parts or rows).reshape(len(rows), width)

    def has_values(self, array: Array) -> bool:
        return not is_placeholder(array)

    def launch(
        self, variant: Variant, inputs: Sequence[Array], shapes: Sequence[Shape], groups: Shape
    ) -> Sequence[Array]:
        """Each input has at least PADDED_WIDTH elements, or it would make another variant."""
        names = variant.kernel.outputs.split()
        results: list[Array] = _kernel(variant)(
            inputs=inputs,
            output_shapes=shapes,
            output_dtypes=[getattr(mlx(), BUFFER_TYPES.get(name, "uint32")) for name in names],
            grid=(groups[0] * THREADS, groups[1], 1),
            threadgroup=(THREADS, 1, 1),
            stream=device.find(),
        )
        return results

    def run(
        self, function: Function, layout: Hashable, *tables: Array, reuse: bool
    ) -> Sequence[Array]:
        if is_traced(*tables):
            return _over_rows(functools.partial(self._build, function, layout), *tables)
        if not reuse:
            return self._build(function, layout, *tables)
        return self.graph(function, layout, *(table.shape for table in tables))(*tables)

    def graph(self, function: Function, layout: Hashable, *shapes: Shape) -> Function:
        """The function of the tables under mx.compile, which repeats its graph without Python.

        MLX keeps a trace for each set of shapes, so these are part of the key.
        """
        graphs, key = self.graphs.by_key, (function, layout, *shapes)
        if key not in graphs:
            if len(graphs) >= MOST_GRAPHS:
                del graphs[next(iter(graphs))]
            builds = self.graphs.builds

            def build(*tables: Array) -> Sequence[Array]:
                builds[:] = [None]
                return self._build(function, layout, *tables)

            graphs[key] = mlx().compile(build)
        return graphs[key]

    def _build(
        self, function: Function, layout: Hashable, first: Array, *others: Array
    ) -> Sequence[Array]:
        # MLX would otherwise copy strided scores again for each kernel that reads them.
        return function(self, layout, mlx().contiguous(first), *others)


def _over_rows(function: Function, *tables: Array) -> Sequence[Array]:
    """function(*tables), with a rule for mx.vmap.

    The mapped axis becomes more rows of every table, so each kernel still runs once.
    """
    mx = mlx()

    def mapped(inputs: Sequence[Array], axes: Sequence[int | None]) -> tuple[Any, Any]:
        pairs = list(zip(inputs, axes, strict=True))
        size = next(x.shape[axis] for x, axis in pairs if axis is not None)
        stacks = [
            mx.broadcast_to(x, (size, *x.shape)) if axis is None else mx.moveaxis(x, axis, 0)
            for x, axis in pairs
        ]
        results = _over_rows(function, *(mx.contiguous(flat(stack)) for stack in stacks))
        results = tuple(x.reshape(size, len(x) // size, *x.shape[1:]) for x in results)
        return results, (0,) * len(results)

    custom = mx.custom_function(lambda *inputs: tuple(function(*inputs)))
    custom.vmap(lambda inputs, axes: mapped(*_as_tuples(inputs, axes)))
    results: Sequence[Array] = custom(*map(mx.stop_gradient, tables))
    return results


def _as_tuples(inputs: Any, axes: Any) -> tuple[Sequence[Array], Sequence[int | None]]:
    """MLX hands the rule of a function of one argument that argument, and not a tuple of one."""
    return ((inputs,), (axes,)) if isinstance(inputs, mlx().array) else (inputs, axes)


LAUNCHER = MetalLauncher()
