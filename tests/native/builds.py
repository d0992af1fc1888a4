"""Builds of the C++ core that Python's own cannot stand for, each run as a program on a pipe."""

import atexit
import ctypes
import functools
import hashlib
import os
import platform
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from benchmarks.compiled import compiled
from tests.support.tools import CLANG, need, need_working

HERE = Path(__file__).resolve().parent
CPU = HERE.parents[1] / "tokensampler" / "backends" / "cpu"
X86 = platform.machine() == "x86_64"

_FLAGS = ["-std=c++17", "-ffp-contract=off", "-pthread", "-Wall", "-Wextra", "-Werror", f"-I{CPU}"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mbmi", "-DTS_ISA=avx2"]
_SANITIZE = ["-O1", "-g1", "-fno-sanitize-recover=all"]


def _recipe(build):
    """The compiler with its flags, whether to add the AVX2 kernels, and what runs the program."""
    if build == "baseline":
        return [need("c++"), "-O3"], False, []
    if build == "sanitized":
        return [need(*CLANG), *_SANITIZE, "-fsanitize=address,undefined"], X86, []
    if build == "races":
        return [need(*CLANG), *_SANITIZE, "-fsanitize=thread"], X86, []
    if not X86:
        pytest.skip("this machine runs NEON itself")
    if build == "no-avx":  # both sets of kernels, on a processor that has only one
        return [need("c++"), "-O1"], True, [need("qemu-x86_64"), "-cpu", "qemu64"]
    gcc = need("aarch64-linux-gnu-g++")
    clang = [need(*CLANG), "--target=aarch64-linux-gnu"]  # Macs build with Clang
    return (
        [*{"neon": clang, "neon-gcc": [gcc, "-fno-schedule-insns"]}[build], "-O3", "-static"],
        False,
        [need("qemu-aarch64")],
    )


@functools.cache
def _sources_digest():
    files = sorted([*CPU.glob("core/**/*.*"), *HERE.glob("*.h"), *HERE.glob("*.cpp")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _make(command):
    """What the command outputs, made once for each state of the sources."""
    return compiled("native", command, depends=_sources_digest())


def program(build, main, sources=(), kernels=()):
    """The command that runs tests/native/`main`, linked with these files of core/ and kernels/."""
    compiler, with_avx2, launcher = _recipe(build)
    need_working(*compiler, launcher=launcher)
    compile_ = [*compiler, *_FLAGS, *["-DTS_WITH_AVX2"] * with_avx2, "-c"]
    mains = [str(HERE / main)] if main else []
    kernels = [str(CPU / "core" / "kernels" / name) for name in kernels]
    portable = [str(CPU / "core" / name) for name in ("isa.cpp", "threads.cpp", *sources)]
    commands = [[*compile_, path] for path in (*mains, *portable, *kernels)]
    commands += [[*compile_, *_AVX2, path] for path in kernels * with_avx2]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(_make, commands))
    return [*launcher, _make([*compiler, "-pthread", *objects])]


class Driver:
    """A running program whose main() is pipe.h's serve()."""

    def __init__(self, command):
        self.command, self.process = command, None
        atexit.register(self.close)

    def call(self, arrays, outputs):
        """Send arrays, or None, with their strides. Those also in `outputs` are filled in place."""
        if self.process is None:
            self.errors = tempfile.TemporaryFile()  # noqa: SIM115
            self.process = subprocess.Popen(
                self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.errors
            )
        outputs = [a for a in arrays if a is not None and any(a is other for other in outputs)]
        message = [_numbers(len(arrays))]
        message += [_encode(a, any(a is other for other in outputs)) for a in arrays]
        self.process.stdin.write(b"".join(message))
        self.process.stdin.flush()
        reply = self.process.stdout.read(sum(a.nbytes for a in outputs) + 1)
        if len(reply) <= sum(a.nbytes for a in outputs):
            raise AssertionError(f"the native core stopped:\n{self.close()}")
        offset = 0
        for array in outputs:
            array[...] = np.frombuffer(reply, array.dtype, array.size, offset).reshape(array.shape)
            offset += array.nbytes

    def close(self):
        """Stop the program, and return what it wrote to standard error."""
        if self.process is None:
            return ""
        self.process.communicate()
        self.process = None
        with self.errors:
            self.errors.seek(0)
            return self.errors.read().decode(errors="replace")


def _numbers(*numbers):
    return np.array(numbers, np.int64).tobytes()


def _encode(array, is_output):
    if array is None:
        return _numbers(0, 0, 0, 0, 0, 0)
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    low = sum(min(reach, 0) for reach in reaches) if array.size else 0
    high = sum(max(reach, 0) for reach in reaches) + array.itemsize if array.size else 0
    skew = array.ctypes.data % array.itemsize  # an unaligned array stays unaligned
    data = bytes(skew) + ctypes.string_at(array.ctypes.data + low, high - low)
    axes = [number for axis in zip(array.shape, array.strides, strict=True) for number in axis]
    fields = is_output, array.itemsize, array.dtype.kind == "f", skew - low, len(data), array.ndim
    return _numbers(*fields, *axes) + data
