"""Compile one C++ file into a library under build/, and load it."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

BUILD = Path(__file__).resolve().parents[2] / "build"


def compile_and_load(source, *flags, depends=()):
    """The library, rebuilt when the source, the flags or a file in `depends` has changed."""
    compiler = os.environ.get("CXX", "c++").split()
    command = [*compiler, "-std=c++17", "-O3", "-shared", "-fPIC", str(source), *flags]
    inputs = [repr(command).encode(), *(path.read_bytes() for path in (source, *depends))]
    digest = hashlib.sha256(b"".join(inputs)).hexdigest()[:12]
    library = BUILD / "libraries" / f"{source.stem}-{digest}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            fresh = Path(folder) / library.name  # so that no other process loads half a file
            subprocess.run([*command, "-o", fresh], check=True)
            fresh.replace(library)
    return ctypes.CDLL(str(library))
