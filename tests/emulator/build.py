"""Compiles the emulator's C++ into build/emulator/, once for each distinct text and command."""

import functools
import platform
import subprocess
from pathlib import Path

from benchmarks.compiled import compiled
from tests.support.tools import CLANG, need, need_working

HERE = Path(__file__).resolve().parent

# GPU compilers fuse a multiply and an add unless told not to. So does this one, if the CPU can.
_CPU = Path("/proc/cpuinfo")
_FMA = ["-mfma"] if _CPU.exists() and " fma " in _CPU.read_text() else []
CAN_FUSE = bool(_FMA) or platform.machine() == "aarch64"
_KERNEL = ["-fno-strict-aliasing", *_FMA]
_STOP = "-fno-sanitize-recover=all"

# For each mode: the flags of the kernel, those of the scheduler, and those of the link.
MODES = {
    "plain": (["-O2"], [], ["-shared"]),
    "count": (
        [
            "-O0",
            "-Dinline=__attribute__((always_inline)) inline",
            "-fsanitize-coverage=bb,no-prune,trace-pc,trace-loads",
        ],
        [],
        ["-shared"],
    ),
    "address": (
        ["-O1", "-g1", "-fsanitize=address,undefined", _STOP],
        ["-DPROGRAM"],
        ["-fsanitize=address,undefined"],
    ),
    "thread": (
        ["-O1", "-g1", "-fsanitize=thread"],
        ["-DPROGRAM", "-DRACES"],
        ["-fsanitize=thread"],
    ),
}


@functools.cache
def _toolchain(compiler):
    version = subprocess.run([compiler, "--version"], capture_output=True, text=True).stdout
    headers = [path.read_text() for path in sorted(HERE.glob("*.h"))]
    return version, platform.machine(), headers


def _make(compiler, arguments, text="", depends=""):
    return compiled("emulator", [compiler, *arguments], text, (_toolchain(compiler), depends))


def _object(compiler, flags, text, depends=""):
    return _make(compiler, [*flags, "-fPIC", f"-I{HERE}", "-c", "-xc++", "-"], text, depends)


@functools.cache
def compiler_for(mode):
    compiler = need(*CLANG, "g++") if mode == "plain" else need(*CLANG)
    need_working(compiler, *(flag for flag in MODES[mode][2] if flag != "-shared"))
    return compiler


@functools.cache
def kernel_binary(text, mode, fuses):
    """A library with `dispatch`, or in the sanitizers' modes a program."""
    compiler = compiler_for(mode)
    kernel_flags, scheduler_flags, link_flags = MODES[mode]
    scheduler = (HERE / "scheduler.cpp").read_text()
    # Metal fuses within a statement, and obeys a pragma. NVRTC fuses across statements too.
    # g++ does not know that pragma, so it may not fuse Metal's text at all.
    as_metal = "on" if "clang" in Path(compiler).name else "off"
    fusing = ("fast" if "__global__" in text else as_metal) if fuses else "off"
    objects = [
        _object(compiler, ["-std=c++14", f"-ffp-contract={fusing}", *_KERNEL, *kernel_flags], text),
        _object(compiler, ["-std=c++17", "-O2", *scheduler_flags], scheduler),
    ]
    return _make(compiler, [*objects, *link_flags, "-Wl,-Bsymbolic"])


def mlx_library(mx, file):
    compiler, root = need("g++", *CLANG), Path(mx.__file__).parent
    flags = ["-std=c++20", "-O0", "-DNDEBUG", f"-I{root / 'include'}"]
    code = _object(compiler, flags, (HERE / file).read_text(), mx.__version__)
    return _make(compiler, [code, "-shared", f"-L{root}/lib", "-lmlx", f"-Wl,-rpath,{root}/lib"])
