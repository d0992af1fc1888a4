"""What a user's type checker makes of the public signatures."""

import inspect
import re
import subprocess
import sys

import pytest

import tokensampler as ts
from tests.support.tools import missing

pytestmark = pytest.mark.slow

PROGRAM = """
import mlx.core as mx
import numpy as np
import tokensampler as ts

stages: list[ts.Stage | ts.Hook] = [ts.TopK([1, None]), lambda tokens, scores: scores]
sampler = ts.Sampler(stages=stages, seed=[1, 2])
generation = sampler.start([1, 2], seed=3)
reveal_type(sampler(np.zeros(3, np.float32), tokens=np.arange(3)))
reveal_type(generation.step(mx.zeros(3)))
reveal_type(ts.step([generation], mx.zeros((1, 3))))
reveal_type(sampler.draw(mx.zeros(3), position=mx.array(1)).token)
reveal_type(sampler.backend_for(np.zeros(3)).name)
sampler([0.5, 0.5])
ts.Sampler(top_k=object())
"""
# torch has to be known, or its type would match any array; reading all of it takes a minute.
TORCH = """
class Tensor:
    def to(self) -> None: ...
"""


def test_tokens_are_typed_as_the_scores_and_mistakes_are_found(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "torch.pyi").write_text(TORCH)
    (tmp_path / "transformers.pyi").write_text("class GenerationConfig: ...")
    (tmp_path / "tokensampler").symlink_to(ts.__path__[0])
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "program.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    if "No module named mypy" in done.stderr:
        missing("mypy")
    revealed = re.findall(r'Revealed type is "(?:\w+\.)*(\w+)', done.stdout)
    assert revealed == ["ndarray", "array", "array", "array", "str"], done.stdout
    assert set(re.findall(r"program.py:(\d+): error", done.stdout)) == {"14", "15"}, done.stdout


@pytest.mark.parametrize("owner", [ts.Sampler, ts.Generation])
def test_no_public_parameter_is_any(owner):
    for name, method in inspect.getmembers(owner, inspect.isfunction):
        if not name.startswith("_") or name in ("__init__", "__call__"):
            kinds = {
                p.name: str(p.annotation) for p in inspect.signature(method).parameters.values()
            }
            assert "typing.Any" not in kinds.values(), (name, kinds)
