"""The package installs and runs outside the checkout, from a wheel, an sdist and a git URL."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tools import missing, need

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[1]
KERNELS = "backends/gpu/kernels"
USE = f"""
import pathlib, sys, numpy as np, tokensampler as ts
home = pathlib.Path(ts.__file__).parent
assert home.is_relative_to(sys.prefix) and (home / "py.typed").exists()
scores = np.sin(np.arange(70_000.0))
ours, oracle = (ts.Sampler(top_p=0.9, seed=1, backend=b)(scores) for b in ("cpu", "reference"))
assert ours == oracle
print(*sorted(path.name for path in (home / "{KERNELS}").iterdir()))
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["*.whl", "*.tar.gz", "git"])
def test_an_installed_package_is_whole(source, request, tmp_path):
    if source == "git":
        need("git")
        requirement = f"git+{ROOT.as_uri()}" if (ROOT / ".git").exists() else missing("a clone")
    else:
        (requirement,) = request.getfixturevalue("built").glob(source)
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    programs = tmp_path / "venv" / "bin"
    run(programs / "pip", "install", requirement, cwd=tmp_path)

    kernels = sorted(path.name for path in (ROOT / "tokensampler" / KERNELS).iterdir())
    assert run(programs / "python", "-c", USE, cwd=tmp_path).split() == kernels
    assert "cpu" in run(programs / "tokensampler", "check", cwd=tmp_path)
