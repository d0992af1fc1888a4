"""The few calls to NVIDIA's driver that load and launch a kernel."""

import ctypes
import functools
import sys
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from typing import Any


@functools.cache
def library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(library(), name)(*arguments):
        error = c_char_p()
        library().cuGetErrorName(c_int(status), byref(error))
        raise RuntimeError(f"{name} failed with {(error.value or b'').decode() or status}")


class Context:
    """A device's primary context, which is the one that torch uses. `with` makes it current."""

    def __init__(self, index: int) -> None:
        device, self._handle = c_int(), c_void_p()
        _call("cuInit", c_uint(0))
        _call("cuDeviceGet", byref(device), c_int(index))
        _call("cuDevicePrimaryCtxRetain", byref(self._handle), device)

    def __enter__(self) -> None:
        _call("cuCtxPushCurrent_v2", self._handle)

    def __exit__(self, *exception: object) -> None:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


def load(image: bytes, name: str) -> c_void_p:
    """A kernel of a cubin, loaded into the current context for good."""
    module, function = c_void_p(), c_void_p()
    _call("cuModuleLoadData", byref(module), image)
    _call("cuModuleGetFunction", byref(function), module, name.encode())
    return function


def launch(
    function: c_void_p, grid: Sequence[int], threads: int, stream: int, arguments: Sequence[Any]
) -> None:
    """Queue a kernel. The arguments are ctypes values, which the driver copies at once."""
    pointers = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
    sizes = map(c_uint, (*grid, 1, threads, 1, 1, 0))  # the grid, the block, and no shared memory
    _call("cuLaunchKernel", function, *sizes, c_void_p(stream), pointers, None)
