"""The kernels on torch's CUDA tensors, queued on one stream."""

import ctypes
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokensampler.arrays import Tensor
from tokensampler.arrays.dtensor import is_distributed
from tokensampler.backends.cuda import compiler, driver
from tokensampler.backends.gpu.kernel import BUFFER_TYPES, THREADS, Variant
from tokensampler.backends.gpu.launcher import Constant, Function, Shape

# torch has few operations on wide unsigned integers, so signed ones hold their bits.
_STORED_AS = {"uint16": "int16", "uint32": "int32", "uint64": "int64"}

# A small table reaches the GPU as the argument of a kernel, of which any GPU takes 4,096 bytes.
# That never waits, and a CUDA graph keeps the values.
_PARCEL_BYTES = 4000
DELIVER = f"""struct Parcel {{ unsigned short halves[{_PARCEL_BYTES // 2}]; }};
extern "C" __global__ void deliver(unsigned short* target, long long count, Parcel parcel) {{
for (long long i = threadIdx.x; i < count; i += {THREADS}) target[i] = parcel.halves[i];
}}
"""
_Parcel = ctypes.c_char * _PARCEL_BYTES


@functools.cache
def torch() -> Any:
    import torch

    return torch


class Device:
    """One GPU, with the kernels that have been compiled for it."""

    def __init__(self, index: int) -> None:
        self.name = torch().device("cuda", index)
        self.context = driver.Context(index)
        self._options = compiler.options_for(torch().cuda.get_device_capability(index))
        self._functions: dict[Variant | None, ctypes.c_void_p] = {}

    def function(self, variant: Variant | None) -> ctypes.c_void_p:
        """A variant's kernel, or with None the one that delivers tables. Needs the context."""
        if variant not in self._functions:
            text, name = (
                (compiler.source(variant), variant.name) if variant else (DELIVER, "deliver")
            )
            self._functions[variant] = driver.load(compiler.build(text, self._options).cubin, name)
        return self._functions[variant]


class CudaLauncher:
    """A launcher for one call.

    torch reuses a tensor's memory only for later work on the same stream, so the tables between
    kernels may be freed as soon as the kernels are queued.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._stream = torch().cuda.current_stream(device.name).cuda_stream
        self._is_capturing = torch().cuda.is_current_stream_capturing()

    def _empty(self, shape: Shape, dtype: str) -> Tensor:
        stored = getattr(torch(), _STORED_AS.get(dtype, dtype))
        return torch().empty(shape, dtype=stored, device=self._device.name)

    def _queue(self, variant: Variant | None, grid: Shape, arguments: Sequence[Any]) -> None:
        with self._device.context:
            driver.launch(self._device.function(variant), grid, THREADS, self._stream, arguments)

    def holds(self, value: object) -> bool:
        if is_distributed(value):  # it has no address of its own
            return False
        return isinstance(value, torch().Tensor) and value.device == self._device.name

    def upload(self, values: NDArray[Any]) -> Tensor:
        dtype = values.dtype.name
        result = self._empty(values.shape, dtype)
        size = _PARCEL_BYTES
        if values.nbytes > size and not self._is_capturing:
            copy = np.array(values, order="C").view(_STORED_AS.get(dtype, dtype))
            result.copy_(torch().from_numpy(copy).pin_memory(), non_blocking=True)
        else:
            data = values.tobytes()
            for start in range(0, len(data), size):
                part, parcel = data[start : start + size], _Parcel()
                ctypes.memmove(parcel, part, len(part))
                target = ctypes.c_void_p(result.data_ptr() + start)
                self._queue(None, (1, 1), [target, ctypes.c_int64(len(part) // 2), parcel])
        return result.view(torch().bfloat16) if dtype == "uint16" else result

    def constant(self, table: Constant) -> Tensor:
        if self._is_capturing:  # the graph gets its own, which lives as long as the graph does
            return self.upload(table.values)
        key = self._device, self._stream  # another stream might read it before it has arrived
        if key not in table.copies:
            table.copies[key] = self.upload(table.values)
        return table.copies[key]

    def cast(self, array: Tensor, dtype: str) -> Tensor:
        stored = getattr(torch(), _STORED_AS.get(dtype, dtype))
        return array.view(stored) if array.itemsize == stored.itemsize else array.to(stored)

    def widened(self, table: Tensor, fill: float | None) -> Tensor:
        return table

    def stacked(self, rows: Sequence[Tensor], fill: int) -> Tensor:
        table = rows[0].new_full((len(rows), max(map(len, rows))), fill)
        for padded, row in zip(table, rows, strict=True):
            padded[: len(row)] = row
        return table

    def has_values(self, array: Tensor) -> bool:
        return not self._is_capturing

    def launch(
        self, variant: Variant, inputs: Sequence[Tensor], shapes: Sequence[Shape], groups: Shape
    ) -> Sequence[Tensor]:
        types = (BUFFER_TYPES.get(name, "int64") for name in variant.kernel.outputs.split())
        outputs = list(map(self._empty, shapes, types))
        arguments: list[Any] = [ctypes.c_void_p(x.data_ptr()) for x in (*inputs, *outputs)]
        for index in compiler.shaped_inputs(variant):
            arguments += map(ctypes.c_int64, inputs[index].shape)
        self._queue(variant, groups[::-1], arguments)
        return outputs

    def run(
        self, function: Function, layout: Hashable, *tables: Tensor, reuse: bool
    ) -> Sequence[Tensor]:
        return function(self, layout, *(table.contiguous() for table in tables))
