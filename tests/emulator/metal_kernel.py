"""The stand-in for mx.fast.metal_kernel."""

import ctypes
import functools
import math
import threading
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from tests.emulator import build
from tests.emulator.device import POISON, Device
from tests.emulator.source import Source, generate

_REAL_METAL_KERNEL = mx.fast.metal_kernel

devices = []  # the innermost `metal_device` is last


@dataclass(frozen=True)
class _Launch:
    source: Source
    arrays: tuple  # (name, shape, bytes) of the inputs and then of the outputs
    input_count: int
    fills: tuple  # for each output, the bytes of one initial value
    grid: tuple
    threadgroup: tuple


_numbers, _launches = {}, []
_lock = threading.Lock()


def metal_kernel(name, input_names, output_names, source, header="", **settings):
    real = _REAL_METAL_KERNEL(name, input_names, output_names, source, header, **settings)
    if settings.get("atomic_outputs") or not settings.get("ensure_row_contiguous", True):
        raise NotImplementedError("the emulator has no atomic outputs and no strided inputs")
    texts = {}

    def call(*, inputs, stream=None, **options):
        if not devices:
            raise RuntimeError("[metal_kernel] No Metal back-end.")
        inputs = [x if isinstance(x, mx.array) else mx.array(x) for x in inputs]
        shapes, dtypes = options["output_shapes"], options["output_dtypes"]
        kinds = [(x.dtype, x.ndim == 0, x.size < 8) for x in inputs]
        variant = repr((kinds, dtypes, options.get("template")))
        if variant not in texts:
            texts[variant] = Source(name, header, source, generate(mx, real, inputs, options))
        outputs = [mx.zeros(shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
        named = zip([*input_names, *output_names], inputs + outputs, strict=True)
        launch = _Launch(
            texts[variant],
            tuple((label, x.shape, x.nbytes) for label, x in named),
            len(inputs),
            tuple(_fill(options.get("init_value"), dtype) for dtype in dtypes),
            tuple(options["grid"]),
            tuple(options["threadgroup"]),
        )
        with _lock:
            number = _numbers.setdefault(launch, len(_launches))
            if number == len(_launches):
                _launches.append(launch)
        _primitive().defer(ctypes.c_int64(number), _execute, *handles(inputs), *handles(outputs))
        return outputs

    return call


def _fill(value, dtype):
    return bytes([POISON]) if value is None else bytes(memoryview(mx.array([value], dtype)))


@functools.cache
def _primitive():
    library = ctypes.PyDLL(build.mlx_library(mx, "primitive.cpp"))
    library.defer.restype = None
    return library


def handles(arrays):
    """The C++ arrays inside Python's. After its header, a nanobind object has their offset."""
    offsets = [ctypes.c_int32.from_address(id(x) + object.__basicsize__).value for x in arrays]
    assert all(0 < offset < mx.array.__basicsize__ for offset in offsets), "nanobind has changed"
    addresses = [id(x) + offset for x, offset in zip(arrays, offsets, strict=True)]
    return (ctypes.c_void_p * len(arrays))(*addresses), len(arrays)


_messages = []  # kept alive for C++


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64, ctypes.POINTER(ctypes.c_void_p))
def _execute(number, addresses):
    try:
        _run(_launches[number], addresses)
    except BaseException as error:
        _messages.append(ctypes.create_string_buffer(f"[emulator] {error}".encode()))
        return ctypes.addressof(_messages[-1])
    return None


def _buffers(launch, addresses):
    """Each buffer of the signature by name, as bytes. Outputs are poisoned."""
    known = {}
    for index, (name, shape, size) in enumerate(launch.arrays):
        known[name] = np.frombuffer(
            (ctypes.c_uint8 * size).from_address(addresses[index] or 1), "B"
        )
        if index >= launch.input_count:
            fill = np.frombuffer(launch.fills[index - launch.input_count], "B")
            known[name].reshape(-1, len(fill))[:] = fill
        else:
            strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
            known[f"{name}_shape"] = np.array(shape, np.int32).view("B")
            known[f"{name}_strides"] = np.array(strides, np.int64).view("B")
            known[f"{name}_ndim"] = np.array([len(shape)], np.int32).view("B")
    return {name: known[name] for name in _buffer_names(launch.source)}


@functools.cache
def _buffer_names(source):
    return [name for _, name, attribute in source.parameters if attribute == "buffer"]


_as_cpp = functools.cache(Source.as_cpp)


def _run(launch, addresses):
    device = devices[-1] if devices else Device()  # evaluated after the block
    source = launch.source
    if device.rewrite:
        source = replace(source, text=device.rewrite(source.text))
    outputs = [name for name, _, _ in launch.arrays[launch.input_count :]]
    binary, buffers = device.compile(_as_cpp(source)), _buffers(launch, addresses)
    device.run(source, binary, buffers, outputs, launch.grid, launch.threadgroup, True)
