"""An import that lacks a library, or the native core, says what to install."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("adapter", "library", "extra"),
    [("hf", "torch", "hf"), ("mlx_lm", "mlx_lm", "mlx"), ("trl", "trl", "trl")],
)
def test_the_extra_is_named(adapter, library, extra):
    code = f"import sys; sys.modules[{library!r}] = None; import tokensampler.{adapter}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    last = result.stderr.splitlines()[-1]
    assert last.startswith("ModuleNotFoundError") and f"'tokensampler[{extra}]'" in last


def test_a_clone_that_hides_the_installed_package_says_what_to_do(tmp_path):
    source = Path(__file__).resolve().parents[1] / "tokensampler"
    shutil.copytree(source, tmp_path / "tokensampler", ignore=shutil.ignore_patterns("*.so"))
    command = [sys.executable, "-S", "-c", "import tokensampler"]  # -S: no editable install
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    last = result.stderr.splitlines()[-1]
    assert last.startswith("ImportError") and "another folder" in last and "install -e ." in last
