"""Compile one C++ file into a library under build/, and load it."""

import ctypes
import os

from tests.support.compiled import compiled


def compile_and_load(source, *flags, depends=()):
    """The library, rebuilt when the source, the flags or a file in `depends` has changed."""
    compiler = os.environ.get("CXX", "c++").split()
    command = [*compiler, "-std=c++17", "-O3", "-shared", "-fPIC", str(source), *flags]
    contents = [path.read_bytes() for path in (source, *depends)]
    return ctypes.CDLL(compiled("libraries", command, depends=contents))
