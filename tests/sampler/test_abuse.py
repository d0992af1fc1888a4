"""Forks, interrupts, offsets and outsize inputs."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import tracemalloc
import warnings

import numpy as np
import pytest

import tokensampler as ts
from tests.sampler.frameworks import normal
from tokensampler.backends import cpu

RIGHT = [0.103, 0.208, 0.689]


@pytest.mark.parametrize("offset", [-1e9, 1e7, -3e5, 1e13])
@pytest.mark.parametrize("stages", [[], [lambda tokens, scores: scores]], ids=["", "hook"])
def test_float64_with_an_offset_keeps_its_differences(framework, offset, stages):
    rows = np.array([[0, 0.7, 1.9, -np.inf]] * 2) + np.array([[offset], [0]])
    scores = framework.module.array(rows, framework.module.float64) if _is_mlx(framework) else None
    scores = framework.array(rows, "float64") if scores is None else scores
    probs = ts.Sampler(stages=stages).probs(scores)
    np.testing.assert_allclose(probs[:, :3], [RIGHT] * 2, atol=1e-3)


def _is_mlx(framework):
    return framework.module.__name__ == "mlx.core"


@pytest.mark.parametrize(
    "row",
    [
        normal(500).astype(np.float64) * np.pi + 9000,
        np.array([0, 64, 0, 128]) + 2.0**29,  # large, but float32 holds it
        np.array([1e9 + 0.3, 0, 0.7, 1.9]),  # only one score is near the top
        np.array([0.1, np.inf, np.nan, 0.3]),
    ],
    ids=["moderate", "exact", "alone", "invalid"],
)
def test_other_float64_rows_are_cast_as_they_are(row):
    seen = []
    sampler = ts.Sampler(stages=[lambda _, x: seen.append(x) or x], on_invalid="ignore")
    sampler(row)
    assert seen[0].tobytes() == row.astype(np.float32).tobytes()


@pytest.mark.parametrize("name", ["seed", "stream"])
def test_a_flat_key_that_fits_two_axes_is_warned_of(name):
    sampler, scores = ts.Sampler(seed=0), normal(2, 2, 99)
    with pytest.warns(UserWarning, match=r"\[\[1\], \[2\]\]") as caught:
        tokens = sampler.draw(scores, **{name: [1, 2]}).token
    assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert tokens.tolist() == sampler.draw(scores, **{name: [[1, 2]]}).token.tolist()
        sampler.draw(scores, position=[1, 2])
        sampler.draw(normal(3, 2, 99), **{name: [1, 2]})


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("settings", [{}, {"presence_penalty": 9, "penalty_window": 64}], ids=str)
def test_only_the_end_of_a_long_list_is_read(backend, settings):
    sampler, scores = ts.Sampler(seed=0, backend=backend, **settings), normal(99)
    tokens = [i % 90 for i in range(300_000)]
    right = sampler.draw(scores, tokens=np.array(tokens[-64:])).token
    tracemalloc.start()
    assert sampler.draw(scores, tokens=tokens).token == right
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(tokens)


def test_padding_at_the_end_of_a_list_takes_no_place_in_the_window():
    sampler = ts.Sampler(presence_penalty=99, penalty_window=2)
    for own in sampler, sampler.replace(backend="reference"):
        assert own.probs(np.zeros(3), tokens=[2, 0, np.int64(1), -1, -1]).tolist() == [0, 0, 1]


def test_explain_runs_each_stage_a_bounded_number_of_times(monkeypatch):
    steps, native_plan = [], cpu.native_plan
    sampler = ts.Sampler(stages=[ts.Temperature(1.01), ts.LogitBias({1: 0.1})] * 50, seed=0)
    monkeypatch.setattr(cpu, "native_plan", lambda p: steps.extend(p.steps) or native_plan(p))
    explanation = sampler.explain(normal(99))
    assert len(explanation.stages) == 101 and 100 <= len(steps) <= 400
    probs = sampler.probs(normal(99))
    assert all(each.after == probs[each.token] for each in explanation.candidates)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_while_a_thread_holds_the_samplers_lock():
    inside, leave, parent = threading.Event(), threading.Event(), os.getpid()

    def wait(tokens, scores):
        if os.getpid() == parent:
            inside.set()
            leave.wait()
        return scores

    sampler = ts.Sampler(stages=[wait, ts.Mirostat()], seed=0)
    thread = threading.Thread(target=sampler, args=[normal(99)])
    thread.start()
    inside.wait()
    child = multiprocessing.get_context("fork").Process(target=sampler, args=[normal(99)])
    child.start()
    child.join(60)
    child.kill()
    leave.set()
    thread.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("threads", [1, 2])
def test_a_batch_of_hours_heeds_an_interrupt(threads):
    class Interrupt(BaseException):
        pass

    def interrupt(*_):
        raise Interrupt

    sampler, before = ts.Sampler(typical_p=0.9, seed=0), ts.get_num_threads()
    scores = np.broadcast_to(normal(200_000), (10**7, 200_000))
    handler = signal.signal(signal.SIGALRM, interrupt)
    ts.set_num_threads(threads)
    try:
        with pytest.raises(Interrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            sampler(scores)
    finally:
        ts.set_num_threads(before)
        signal.signal(signal.SIGALRM, handler)
    assert sampler.position == 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads resident memory from /proc")
def test_the_memory_of_an_outsize_row_is_given_back():
    code = """
import numpy as np, tokensampler as ts
resident = lambda: int(open("/proc/self/statm").read().split()[1]) * 4096
scores = np.random.default_rng(0).standard_normal(2**24 - 1, np.float32)
before = resident()
ts.Sampler(typical_p=0.9, repetition_penalty=0.9, seed=0)(scores, tokens=[1, 2])
print(resident() - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", code])) < 20e6


def test_the_seed_from_mlx_is_the_one_that_its_own_operations_give():
    mx = pytest.importorskip("mlx.core")
    like = mx.zeros(1)
    for seed in 0, 1, 2**32 + 5, 2**64 - 1:
        mx.random.seed(seed)
        halves = [mx.random.randint(0, 2**31 - 1, (2,)) for _ in range(50)]
        right = [high << 32 | low for low, high in mx.stack(halves).tolist()], mx.random.uniform()
        mx.random.seed(seed)
        assert ([ts.fresh_seed(like) for _ in range(50)], mx.random.uniform()) == right
