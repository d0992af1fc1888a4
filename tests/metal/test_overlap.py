"""A loop on Metal builds each step while the last one runs, and the watch on that can fail."""

import os
import subprocess
import sys

import numpy as np
import pytest

mx = pytest.importorskip("mlx.core")

import tokensampler as ts  # noqa: E402
from tests.emulator import build  # noqa: E402
from tests.emulator.overlap import watched  # noqa: E402

pytestmark = pytest.mark.usefixtures("gpu")

SIZE, STEPS = 300, 8
TABLE = 2 * np.random.default_rng(0).standard_normal((SIZE, SIZE), np.float32)


def pipelined(pick, rows=1):
    """The tokens of a loop as mlx-lm writes it, [steps, rows], and the queue that watched it."""
    table, written = mx.array(TABLE), []
    with watched() as queue:
        tokens = mx.arange(rows)
        for _ in range(STEPS):
            previous, tokens = tokens, pick(queue.forward(table[tokens]), tokens)
            mx.async_eval(tokens)
            written.append(previous.tolist())
    return written[1:], queue


def test_a_plain_sampler_waits_once_a_step_and_never_stalls():
    sampler = ts.Sampler(top_k=20, seed=0)
    _, queue = pipelined(lambda scores, _: sampler(scores))
    assert [wait.passes for wait in queue.waits()] == list(range(3, STEPS))
    assert queue.stalls() == []


READBACKS = {
    "eval": lambda scores, previous: mx.eval(scores),
    "item": lambda scores, previous: scores.max().item(),
    "bool": lambda scores, previous: bool(scores.any()),
    "numpy": lambda scores, previous: np.asarray(scores),
    "synchronize": lambda scores, previous: (mx.async_eval(scores), mx.synchronize()),
    "before the pass is queued": lambda scores, previous: previous.tolist(),
    "a slice, queued behind the pass": lambda scores, previous: (
        mx.async_eval(scores),
        previous[0].item(),
    ),
}


@pytest.mark.parametrize("name", READBACKS)
def test_a_planted_readback_stalls_every_step(name):
    sampler = ts.Sampler(top_k=20, seed=0)

    def pick(scores, previous):
        READBACKS[name](scores, previous)
        return sampler(scores)

    _, queue = pipelined(pick)
    assert [wait.passes for wait in queue.stalls()] == list(range(3, STEPS))


def test_the_previous_token_can_be_read_once_the_pass_is_queued():
    def pick(scores, previous):
        mx.async_eval(scores)
        return (scores.argmax(-1) + previous.item()) % SIZE

    assert pipelined(pick)[1].stalls() == []


@pytest.mark.skipif(sys.platform != "linux", reason="the emulator runs on Linux")
def test_a_program_that_a_test_starts_can_have_metal_too():
    code = (
        "import mlx.core as mx, tokensampler as ts\n"
        "print(ts.Sampler(temperature=0).backend_for(mx.zeros(9)).name)"
    )
    variables = os.environ | {"PYTHONPATH": str(build.HERE / "startup")}
    assert subprocess.check_output([sys.executable, "-c", code], env=variables) == b"metal\n"
