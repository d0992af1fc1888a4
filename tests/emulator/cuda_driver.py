"""The stand-ins for NVRTC and for NVIDIA's driver, which has the prototypes of cuda.h."""

import ctypes
import functools
import re
import threading
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint, c_void_p
from dataclasses import dataclass

import numpy as np

from tokensampler.backends.cuda.compiler import Built

_SIGNATURE = re.compile(r"__global__ void (?:__launch_bounds__\(\d+\)\s)?(\w+)\((.*?)\) \{\n", re.S)
_MOST_PARAMETER_BYTES = 4096
_MOST_BLOCKS = (2**31 - 1, 65_535, 65_535)
_CONTEXT = 0x7000_0000_0000  # plus the device. Like real handles, these need 64 bits
_FUNCTION = 0x7100_0000_0000

_PROTOTYPES = {
    "cuInit": [c_uint],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuModuleLoadData": [POINTER(c_void_p), c_char_p],
    "cuModuleGetFunction": [POINTER(c_void_p), c_void_p, c_char_p],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p],
    "cuGetErrorName": [c_int, POINTER(c_void_p)],
}


@dataclass(frozen=True)
class Source:
    text: str  # all that NVRTC is given

    @functools.cached_property
    def name(self):
        return _SIGNATURE.search(self.text)[1]

    @functools.cached_property
    def parameters(self):
        """(type, name) for each parameter."""
        return [x.rsplit(" ", 1) for x in _SIGNATURE.search(self.text)[2].split(", ")]

    def size_of(self, kind):
        if kind == "Parcel":
            return 2 * int(re.search(r"halves\[(\d+)\]", self.text)[1])
        return 8 if kind.endswith("*") else {"ts::i64": 8, "long long": 8, "int": 4}[kind]

    def as_cpp(self):
        arguments = [
            f"({kind})buffers[{i}]" if kind.endswith("*") else f"*({kind}*)buffers[{i}]"
            for i, (kind, _) in enumerate(self.parameters)
        ]
        call = f"{self.name}({', '.join(arguments)});"
        entry = f"void emulator::enter(void* const* buffers, Thread) {{ {call} }}"
        return f'#include "cuda.h"\n#line 1 "{self.name}"\n{self.text}\n{entry}\n'


class Driver:
    """A kernel runs when it is launched, or when the graph that captured it is replayed.

    Attributes:
        library: what ctypes would load.
        argument_sizes: of the launch that is being made. A real driver cannot know them, and would
            read past an argument that is too small.
    """

    def __init__(self, device, runtime):
        self.device, self.runtime = device, runtime
        self.argument_sizes = None
        self.images = []  # (source, binary) of all that was compiled
        self._loaded = []  # (context, source, binary)
        self._thread = threading.local()
        self._error = None
        self.library = type("Library", (), {})()
        for name, types in _PROTOTYPES.items():
            callback = CFUNCTYPE(c_int, *types)(functools.partial(self._guarded, name))
            self.__dict__[f"_{name}"] = callback  # kept alive
            # As from a library, the caller gets a function whose argument types are not known.
            bare = type("Bare", (ctypes._CFuncPtr,), {"_flags_": 1, "_restype_": c_int})
            setattr(self.library, name, bare(ctypes.cast(callback, c_void_p).value))

    def build(self, text, options):
        source = Source(self.device.rewrite(text) if self.device.rewrite else text)
        binary = self.device.compile(source.as_cpp(), fuses="--fmad=false" not in options)
        self.images.append((source, binary))
        return Built(str(len(self.images)).encode(), b"")

    def _guarded(self, name, *arguments):
        try:
            getattr(self, name)(*arguments)
        except Exception as error:
            self._error = ctypes.create_string_buffer(f"[emulator] {error}".encode())
            return 1
        return 0

    @property
    def contexts(self):
        return self._thread.__dict__.setdefault("contexts", [])

    def cuGetErrorName(self, status, name):
        name[0] = ctypes.addressof(self._error)

    def cuInit(self, flags):
        assert flags == 0

    def cuDeviceGet(self, device, index):
        device[0] = index

    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = _CONTEXT + device

    def cuCtxPushCurrent_v2(self, context):
        self.contexts.append(context)

    def cuCtxPopCurrent_v2(self, context):
        context[0] = self.contexts.pop()

    def cuModuleLoadData(self, module, image):
        assert self.contexts, "no context is current"
        module[0] = _FUNCTION + len(self._loaded)
        self._loaded.append((self.contexts[-1], *self.images[int(image) - 1]))

    def cuModuleGetFunction(self, function, module, name):
        assert self._loaded[module - _FUNCTION][1].name == name.decode(), "no such kernel"
        function[0] = module

    def cuLaunchKernel(self, function, *launch):
        blocks, threads, (shared_bytes, stream, pointers, extra) = (
            launch[:3],
            launch[3:6],
            launch[6:],
        )
        context, source, binary = self._loaded[function - _FUNCTION]
        index = context - _CONTEXT
        assert self.contexts[-1:] == [context], "the kernel's context is not current"
        assert (stream or 0) == self.runtime.current_stream(index).cuda_stream, "another stream"
        assert all(0 < n <= most for n, most in zip(blocks, _MOST_BLOCKS, strict=True)), "the grid"
        assert shared_bytes == 0 and extra is None
        sizes = [source.size_of(kind) for kind, _ in source.parameters]
        assert sum(sizes) <= _MOST_PARAMETER_BYTES
        assert sizes == self.argument_sizes, (
            f"arguments of {self.argument_sizes} bytes, not {sizes}"
        )
        buffers, outputs = {}, []
        for i, (kind, name) in enumerate(source.parameters):
            value = ctypes.string_at(pointers[i], sizes[i])
            if kind.endswith("*"):
                buffers[name] = self.runtime.memory_at(int.from_bytes(value, "little"), index)
                outputs += [] if kind.startswith("const") else [name]
            else:
                buffers[name] = np.frombuffer(value, "B").copy()
        grid = [n * m for n, m in zip(blocks, threads, strict=True)]
        self.runtime.queue(
            lambda: self.device.run(source, binary, buffers, outputs, grid, threads, False)
        )
