"""An adapter whose library is missing says which extra to install."""

import subprocess
import sys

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
