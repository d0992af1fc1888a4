"""An emulated GPU of either kind: it compiles a kernel's C++ and runs one dispatch of it."""

import contextlib
import ctypes
import functools
import math
import os
import re
import subprocess
import threading
from dataclasses import dataclass, field

import numpy as np

from tests.emulator import build

POISON = 0xA5  # every byte of memory that nothing has written
_GROUP_VARIABLE = re.compile(r"^TS_GROUP_VARIABLE [\w:]+ (\w+)(?:\[[^;\n]*\])?;", re.M)
_SANITIZER_OPTIONS = {
    "ASAN_OPTIONS": "detect_stack_use_after_return=0:detect_leaks=0",
    "TSAN_OPTIONS": "halt_on_error=1",
}
_lock = threading.RLock()  # a compiled kernel has one set of fibers


@dataclass
class Dispatch:
    """One kernel that ran. Bytes and loads are counted only in the mode "count".

    Attributes:
        loads, barriers: the critical path, which is that of the slowest group. Between two
            barriers, it has the loads that the slowest 32 lanes make one after another.
    """

    source: object
    groups: int
    bytes_read: dict[str, int]
    loads: int
    barriers: int

    @property
    def kernel(self):
        return self.source.name.removeprefix("tokensampler_").split("_")[0]


@dataclass
class Device:
    mode: str = "plain"
    seed: int = 0
    rewrite: object = None
    dispatches: list[Dispatch] = field(default_factory=list)
    is_stubbed: bool = False

    @contextlib.contextmanager
    def stubbed(self):
        """No kernel runs, and every output is 0."""
        self.is_stubbed = True
        try:
            yield
        finally:
            self.is_stubbed = False

    def run(self, source, binary, buffers, outputs, grid, group, flushes_denormals):
        """`buffers` are bytes by name, in the order of the signature. `grid` counts threads."""
        if self.is_stubbed:
            for name in outputs:
                buffers[name][:] = 0
            return
        seed = self.seed << 32 | len(self.dispatches)
        head = np.array([*grid, *group, seed, flushes_denormals, len(buffers)], np.uint64)
        sizes = np.array([len(buffer) for buffer in buffers.values()], np.uint64)
        counts = np.zeros(len(sizes) + 2, np.uint64)
        if self.mode in ("address", "thread"):
            _run_program(binary, head, sizes, buffers, outputs)
        else:
            pointers = np.array([buffer.ctypes.data for buffer in buffers.values()], np.uint64)
            arguments = (ctypes.c_void_p(x.ctypes.data) for x in (head, pointers, sizes, counts))
            with _lock:
                if error := _library(binary).dispatch(*arguments):
                    raise RuntimeError(f"{source.name}: {error.decode()}")
        groups = math.prod(-(-n // m) for n, m in zip(grid, group, strict=True))
        *bytes_read, loads, barriers = counts.tolist()
        bytes_read = dict(zip(buffers, bytes_read, strict=True))
        self.dispatches.append(Dispatch(source, groups, bytes_read, loads, barriers))

    def compile(self, text, fuses=True):
        """With `fuses`, a multiply and an add may become one operation."""
        return build.kernel_binary(_with_noise(text), self.mode, fuses)


@functools.cache
def _with_noise(text):
    return _GROUP_VARIABLE.sub(r"\g<0> emulator::share(&\1, sizeof \1);", text)


@functools.cache
def _library(path):
    library = ctypes.CDLL(path)
    library.dispatch.restype = ctypes.c_char_p
    return library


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
