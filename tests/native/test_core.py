"""What the conformance suite cannot see of the native core."""

import multiprocessing
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import tokensampler as ts
from tests.conformance.harness import Subject, on_host
from tests.native import BUILDS, runner
from tests.native.builds import HERE, program
from tokensampler.backends import HostBackend

CHAIN = [ts.Temperature(0.9), ts.TopK(2000), ts.TopP(0.9), ts.MinP(0.001)]
BATCH = np.random.default_rng(0).normal(0, 3, (48, 70_000)).astype(np.float32)


@pytest.fixture
def threads():
    before = ts.get_num_threads()
    yield ts.set_num_threads
    ts.set_num_threads(before)


def batch_tokens():
    return ts.Sampler(stages=CHAIN, seed=5)(BATCH).tolist()


@pytest.mark.parametrize("build", BUILDS)
def test_the_estimate_of_a_block_keeps_within_its_bound(build):
    check = str(HERE / "estimate_check.cpp")
    output = subprocess.check_output(program(build, None, kernels=[check]))
    rough, close = map(float, output.split())
    assert 0.5 < rough <= 1 and 0.5 < close <= 1


@pytest.mark.parametrize("build", ["races", "no-avx"])
def test_threads_do_not_race_and_old_processors_meet_no_avx(build):
    subject = Subject(build, on_host(HostBackend(runner(build))))
    assert subject.run(CHAIN, BATCH, seed=5).token.tolist() == batch_tokens()
    history = list(range(0, 900, 3)) * 2
    edits = [ts.FrequencyPenalty(0.5), ts.DRY(0.8), ts.Typical(0.9), ts.TopH(0.8), ts.Mirostat()]
    subject.check(edits, BATCH[:2, :5000].astype(np.float16), tokens=history)


def test_tokens_do_not_depend_on_the_thread_count(threads):
    expected = ts.Sampler(stages=CHAIN, seed=5, backend="reference")(BATCH).tolist()
    for count in 1, 2, 7:
        threads(count)
        assert ts.get_num_threads() == count
        assert batch_tokens() == expected


@pytest.mark.parametrize("count", [0, -1, 1025, 1.5, "2", True, None])
def test_a_bad_thread_count_is_refused(count):
    with pytest.raises((TypeError, ValueError), match="count must be a whole number from 1"):
        ts.set_num_threads(count)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_samples_large_batches(threads):
    threads(2)
    expected = batch_tokens()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(batch_tokens).get(timeout=120) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.parametrize(("rows", "starts_threads"), [(1, False), (4, True)])
def test_only_a_batch_starts_threads_and_the_gil_is_free_meanwhile(threads, rows, starts_threads):
    threads(2)
    scores = np.zeros((rows, 3_000_000), np.float32)
    sampler, done, seen = ts.Sampler(top_p=0.9, seed=1), threading.Event(), set()

    def watch():
        while not done.is_set():
            seen.update(os.listdir("/proc/self/task"))

    watcher = threading.Thread(target=watch)
    watcher.start()
    before = set(os.listdir("/proc/self/task"))
    for _ in range(20):
        sampler(scores)
    done.set()
    watcher.join()
    assert bool(seen - before) == starts_threads


def test_flushing_subnormals_elsewhere_changes_nothing():
    torch = pytest.importorskip("torch")

    scores = np.array([1, 3, 2], np.int32).view(np.float32)
    assert torch.set_flush_denormal(True)
    try:
        token = ts.Sampler(temperature=0)(scores)
        still_flushing = scores[1] * np.float32(1) == scores[0] * np.float32(1)
    finally:
        torch.set_flush_denormal(False)
    assert token == 1
    assert still_flushing
