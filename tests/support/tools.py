"""Programs that some tests need. Without one a test skips, except in CI, where it fails."""

import os
import shutil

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
