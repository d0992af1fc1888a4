"""The stand-in for mx.fast.metal_kernel."""

import ctypes
import functools
import math
import os
import subprocess
import threading
from dataclasses import dataclass, field, replace

import mlx.core as mx
import numpy as np

from tests.emulator import build
from tests.emulator.source import Source, generate

_REAL_METAL_KERNEL = mx.fast.metal_kernel
_POISON = 0xA5
_SANITIZER_OPTIONS = {
    "ASAN_OPTIONS": "detect_stack_use_after_return=0:detect_leaks=0",
    "TSAN_OPTIONS": "halt_on_error=1",
}


@dataclass
class Dispatch:
    """One kernel that ran. `bytes_read` has an entry for each buffer in the mode "count"."""

    source: Source
    groups: int
    bytes_read: dict[str, int]


@dataclass
class Device:
    mode: str
    seed: int
    rewrite: object
    dispatches: list[Dispatch] = field(default_factory=list)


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
_lock = threading.RLock()  # a compiled kernel has one set of fibers


def metal_kernel(name, input_names, output_names, source, header="", **settings):
    real = _REAL_METAL_KERNEL(name, input_names, output_names, source, header, **settings)
    if settings.get("atomic_outputs") or not settings.get("ensure_row_contiguous", True):
        raise NotImplementedError("the emulator has no atomic outputs and no strided inputs")
    texts = {}

    def call(*, inputs, stream=None, **options):
        if not devices:
            raise RuntimeError("[metal_kernel] No Metal back-end.")
        inputs = [mx.contiguous(x if isinstance(x, mx.array) else mx.array(x)) for x in inputs]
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
        _primitive().defer(ctypes.c_int64(number), _execute, *_handles(inputs), *_handles(outputs))
        return outputs

    return call


def _fill(value, dtype):
    return bytes([_POISON]) if value is None else bytes(memoryview(mx.array([value], dtype)))


@functools.cache
def _primitive():
    library = ctypes.PyDLL(build.primitive_library(mx))
    library.defer.restype = None
    return library


def _handles(arrays):
    """The C++ arrays inside Python's. After its header, a nanobind object has their offset."""
    offsets = [ctypes.c_int32.from_address(id(x) + object.__basicsize__).value for x in arrays]
    assert all(0 < offset < mx.array.__basicsize__ for offset in offsets), "nanobind has changed"
    addresses = [id(x) + offset for x, offset in zip(arrays, offsets, strict=True)]
    return (ctypes.c_void_p * len(arrays))(*addresses), len(arrays)


_messages = []  # kept alive for C++


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64, ctypes.POINTER(ctypes.c_void_p))
def _execute(number, addresses):
    try:
        with _lock:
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


@functools.cache
def _library(path):
    library = ctypes.CDLL(path)
    library.dispatch.restype = ctypes.c_char_p
    return library


def _run(launch, addresses):
    device = devices[-1] if devices else Device("plain", 0, None)  # evaluated after the block
    source = launch.source
    if device.rewrite:
        source = replace(source, text=device.rewrite(source.text))
    binary = build.kernel_binary(_as_cpp(source), device.mode)
    buffers = _buffers(launch, addresses)
    seed = device.seed << 32 | len(device.dispatches)
    head = np.array([*launch.grid, *launch.threadgroup, seed, len(buffers)], np.uint64)
    sizes = np.array([len(buffer) for buffer in buffers.values()], np.uint64)
    bytes_read = np.zeros_like(sizes)
    if device.mode in ("address", "thread"):
        outputs = [name for name, _, _ in launch.arrays[launch.input_count :]]
        _run_program(binary, head, sizes, buffers, outputs)
    else:
        pointers = np.array([buffer.ctypes.data for buffer in buffers.values()], np.uint64)
        arguments = (ctypes.c_void_p(x.ctypes.data) for x in (head, pointers, sizes, bytes_read))
        if error := _library(binary).dispatch(*arguments):
            raise RuntimeError(f"{source.name}: {error.decode()}")
    groups = math.prod(-(-n // m) for n, m in zip(launch.grid, launch.threadgroup, strict=True))
    counts = dict(zip(buffers, bytes_read.tolist(), strict=True))
    device.dispatches.append(Dispatch(source, groups, counts))


def _run_program(binary, head, sizes, buffers, outputs):
    done = subprocess.run(
        [binary],
        input=b"".join(x.tobytes() for x in (head, sizes, *buffers.values())),
        capture_output=True,
        env=os.environ | _SANITIZER_OPTIONS,
        timeout=300,
    )
    if done.returncode:
        raise RuntimeError(done.stderr.decode(errors="replace"))
    results = np.split(np.frombuffer(done.stdout, "B"), np.cumsum(sizes[:-1], dtype=np.intp))
    for name, result in zip(buffers, results, strict=True):
        if name in outputs:
            buffers[name][:] = result
