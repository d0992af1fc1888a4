"""Every script in examples/ and every python block of the manual runs as written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tools import missing

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = sorted((ROOT / "examples").glob("*.py"))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
LOADS_A_MODEL = re.compile(r"from_pretrained\(|\bload\(|pipeline\(|SmolLM2")
EXTRAS = "mlx|mlx_lm|torch|transformers|openai|llguidance|trl|lm_eval|datasets|accelerate"
LACKS_AN_EXTRA = re.compile(f"No module named '({EXTRAS})'")


def blocks_as_script(page):
    """The page's blocks in order, each on the lines that it has there, for tracebacks."""
    lines = [""] * (page.count("\n") + 1)
    for block in BLOCK.finditer(page):
        first = page.count("\n", 0, block.start(2))
        for number, line in enumerate(block[2].splitlines(), first):
            lines[number] = line.removeprefix(block[1])
    return "\n".join(lines)


def case(path):
    text = path.read_text(encoding="utf-8")
    code = text if path.suffix == ".py" else blocks_as_script(text)
    marks = [pytest.mark.model] if LOADS_A_MODEL.search(code) else []
    return pytest.param(path, code, id=path.relative_to(ROOT).as_posix(), marks=marks)


CASES = [each for each in map(case, SCRIPTS + PAGES) if each.values[1].strip()]


@pytest.mark.parametrize(("path", "code"), CASES)
def test_it_runs(path, code, tmp_path):
    if path.suffix != ".py":
        path = tmp_path / f"{path.name}.py"
        path.write_text(code, encoding="utf-8")
    environment = {**os.environ, "PYTHONIOENCODING": "utf-8", "MPLBACKEND": "agg"}
    environment["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that it makes
    result = subprocess.run(
        [sys.executable, path],
        cwd=tmp_path,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=900,
    )
    if result.returncode and (extra := LACKS_AN_EXTRA.search(result.stderr)):
        missing(extra[1])
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]


def test_only_python_blocks_are_taken():
    page = "Text\n```python\na = 1\n```\n```py\nno\n```\n- item\n  ```python\n  b = a\n  ```\n"
    assert blocks_as_script(page).split("\n") == ["", "", "a = 1", *[""] * 6, "b = a", "", ""]
