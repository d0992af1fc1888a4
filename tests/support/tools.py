"""Programs that some tests need. If one is missing or broken a test skips, but in CI it fails."""

import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

CLANG = ("clang++-19", "clang++-20", "clang++-18", "clang++")


def missing(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def need(*names):
    """The path of the first of these programs that is installed."""
    for name in names:
        if path := shutil.which(name):
            return path
    return missing(" or ".join(names))


def need_working(compiler, *flags, launcher=()):
    """Check that a small program, built with this compiler and these flags, can run.

    Clang may be installed without its sanitizers' runtime, or a cross compiler without a library.
    """
    if problem := _problem((compiler, *flags), tuple(launcher)):
        missing(f"{' '.join((compiler, *flags))} to build a program that runs: {problem}")


@functools.cache
def _problem(compiler, launcher):
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "probe.cpp"), Path(folder, "probe")
        source.write_text("#include <new>\nint main() { delete new int; }\n")
        for command in [*compiler, source, "-o", program], [*launcher, program]:
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                return done.stderr.strip().partition("\n")[0] or f"exit status {done.returncode}"
    return None
