"""The benchmarks run, and their contestants do the work that they are timed for."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import tokensampler as ts
from benchmarks import contestants, llama_cpp, max_pass
from benchmarks.__main__ import SECTIONS
from benchmarks.headline import CHART
from benchmarks.inputs import SETTINGS, Feed
from benchmarks.numpy_sampler import NumpySampler
from benchmarks.options import PEERS
from benchmarks.timing import Timing, race
from tests.support.tools import missing, need

pytestmark = pytest.mark.slow


def run(*arguments, **environment):
    need("c++")
    command = [sys.executable, "-m", "benchmarks", "--quick", *arguments]
    done = subprocess.run(
        command, cwd=CHART.parents[1], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.model
def test_a_quick_run_prints_every_section_and_leaves_the_chart():
    before = CHART.exists() and CHART.read_bytes()
    sections = run().split("\n## ")[1:]
    assert len(sections) == len(SECTIONS)
    assert all("\n| --- |" in section for section in sections)
    assert (CHART.exists() and CHART.read_bytes()) == before


@pytest.mark.model
def test_without_llama_cpp_it_says_so_and_runs_the_rest(tmp_path):
    output = run("headline", "--peers=llama.cpp,NumPy", LLAMA_CPP_PREFIX=str(tmp_path))
    assert "llama.cpp is not in" in output
    assert "| max pass, NumPy | NumPy |" in output


def test_the_chart_names_every_contestant(tmp_path):
    from benchmarks import chart

    names = contestants.OURS, max_pass.NATIVE, max_pass.NUMPY, *PEERS
    timings = {name: Timing(*[1e-5 * 3**i] * 3) for i, name in enumerate(names)}
    chart.draw({"greedy": timings}, "a caption", tmp_path / "chart.svg")
    text = (tmp_path / "chart.svg").read_text(encoding="utf-8")
    assert all(f">{name}" in text for name in (contestants.OURS, "one max pass", *PEERS))


def test_contestants_take_turns_on_the_same_inputs():
    calls = []

    def contestant(name):
        return lambda index: lambda: calls.append(f"{name}{index}")

    race({name: contestant(name) for name in "ab"}, 3, turn=2)
    assert " ".join(calls) == "a2 a0 a1 b2 b0 b1 a1 a2 b1 b2"


@pytest.mark.parametrize("size", [1, 31, 64, 65, 333])
@pytest.mark.parametrize("two_threads", [False, True])
def test_the_max_pass_reads_every_score(size, two_threads):
    need("c++")
    for scores in np.eye(size, dtype=np.float32) - 2:
        assert max_pass.native(scores, two_threads)() == -1


def test_16_bit_feeds_hold_the_rounded_rows():
    rows = np.random.default_rng(0).standard_normal((3, 10), np.float32)
    expected = torch.tensor(rows[[2, 0]]).bfloat16()
    bits, widened = Feed(rows, batch=2).rounded(torch.bfloat16)
    assert contestants.from_torch(bits, expected.equal, torch.bfloat16)(1)()
    assert contestants.from_torch(widened, expected.float().equal)(1)()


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
