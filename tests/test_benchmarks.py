"""The benchmarks run, and their contestants do the work that they are timed for."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tokensampler as ts
from benchmarks import contestants, llama_cpp, max_pass, sections
from benchmarks.contestants import PEERS
from benchmarks.inputs import SETTINGS, Feed
from benchmarks.numpy_sampler import NumpySampler
from benchmarks.options import Options
from benchmarks.sections import SECTIONS, Section
from benchmarks.timing import race
from tests.support.tools import missing, need

pytestmark = pytest.mark.slow
FOLDER = Path(sections.__file__).parent


def run(*arguments, **environment):
    need("c++")
    command = [sys.executable, "-m", "benchmarks", "--quick", *arguments]
    return subprocess.run(
        command, cwd=FOLDER.parent, env=os.environ | environment, capture_output=True, text=True
    )


@pytest.mark.model
def test_a_quick_run_prints_every_section_of_the_page():
    done = run()
    assert done.returncode == 0, done.stderr
    head, *printed = done.stdout.split("\n## ")
    assert head.startswith("# Benchmark results\n")
    assert [text.partition("\n")[0] for text in printed] == [x.title for x in SECTIONS.values()]
    assert all("\n| --- |" in text for text in printed)


@pytest.mark.model
def test_without_llama_cpp_it_says_so_and_runs_the_rest(tmp_path):
    done = run("peers", LLAMA_CPP_PREFIX=str(tmp_path))
    assert done.returncode == 0, done.stderr
    assert "llama.cpp is not in" in done.stdout
    assert "| µs | NumPy | mlx-lm | transformers |" in done.stdout


@pytest.mark.model
def test_a_section_that_fails_is_marked_and_the_next_still_runs():
    done = run("limit", "gpu", CXX="false")  # the max pass cannot be compiled
    _, first, second = done.stdout.split("\n## ")
    assert done.returncode == 1
    assert "failed" in first
    assert "failed" not in second and "\n| --- |" in second


def test_a_part_that_fails_leaves_the_next_to_run(monkeypatch):
    ran = []
    for name, main in ("first", lambda _: 1 / 0), ("second", ran.append):
        monkeypatch.setitem(sys.modules, f"benchmarks.{name}", SimpleNamespace(main=main))
    for package in ts, torch:
        monkeypatch.setattr(package, "set_num_threads", lambda _: None)
    with pytest.raises(SystemExit) as ended:
        sections.run(Section("A title", ["first", "second"]), Options())
    assert (ended.value.code, ran) == (1, [Options()])


def test_the_benchmarks_import_nothing_from_the_tests():
    texts = {path.name: path.read_text(encoding="utf-8") for path in FOLDER.glob("*.py")}
    assert not [name for name, text in texts.items() if re.search(r"(from|import) tests\b", text)]


def test_contestants_take_turns_on_the_same_inputs():
    calls = []

    def contestant(name):
        return lambda index: lambda: calls.append(f"{name}{index}")

    race({name: contestant(name) for name in "ab"}, 3, turn=2)
    assert " ".join(calls) == "a2 a0 a1 b2 b0 b1 a1 a2 b1 b2"


@pytest.mark.parametrize("size", [1, 31, 64, 65, 333])
def test_the_max_pass_reads_every_score(size):
    need("c++")
    for scores in np.eye(size, dtype=np.float32) - 2:
        assert max_pass.native(scores)() == -1


def assert_follows(tokens, probs):
    counts = np.bincount(tokens, minlength=len(probs))
    expected = len(tokens) * probs
    assert not counts[probs == 0].any()
    assert np.all(abs(counts - expected) <= 5 * np.sqrt(expected) + 3)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", PEERS)
def test_a_peer_draws_from_the_setting_that_it_is_timed_on(name, setting):
    if name == "llama.cpp" and not llama_cpp.available():
        missing("llama.cpp")
    if name == "mlx-lm":
        pytest.importorskip("mlx.core").random.seed(0)
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    row = rng.permutation(-1.5 * np.log(np.arange(1, 2200, dtype=np.float32)))
    stages = SETTINGS[setting]
    if name == "mlx-lm":  # whose order is top-p, top-k, temperature
        stages = stages[::-1]
    prepare = contestants.peer(name, Feed(row[None]), stages)
    tokens = [prepare(i)().item() for i in range(500)]
    assert_follows(tokens, ts.Sampler(stages=stages).probs(row))


def test_the_numpy_peer_keeps_exactly_k_of_tied_scores():
    scores = np.tile(np.float32([0, 0, 1, 0, 0]), (2000, 1))
    assert_follows(NumpySampler(top_k=3)(scores), ts.Sampler(top_k=3).probs(scores[0]))
