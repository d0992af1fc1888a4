"""Compiler output, kept under build/ and made once for each distinct input."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

BUILD = Path(__file__).resolve().parents[1] / "build"


class CompileError(RuntimeError):
    pass


def compiled(folder, command, text="", depends=()):
    """The path of what the command makes, with `text` as its input.

    It is made again if the command, the text or the repr of `depends` changes.
    """
    cache = BUILD / folder
    target = cache / hashlib.sha256(repr((command, text, depends)).encode()).hexdigest()[:24]
    if not target.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            made = Path(scratch, "made")  # so that no other process finds half a file
            done = subprocess.run(
                [*command, "-o", made], input=text, capture_output=True, text=True
            )
            if done.returncode:
                raise CompileError(done.stderr)
            made.replace(target)
    return str(target)


def compile_and_load(source, *flags, depends=()):
    """A C++ file as a library, rebuilt when it, the flags or a file in `depends` has changed."""
    compiler = os.environ.get("CXX", "c++").split()
    command = [*compiler, "-std=c++17", "-O3", "-shared", "-fPIC", str(source), *flags]
    contents = [path.read_bytes() for path in (source, *depends)]
    return ctypes.CDLL(compiled("libraries", command, depends=contents))
