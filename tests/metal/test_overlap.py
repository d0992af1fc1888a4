"""A loop on Metal builds each step while the last one runs, and the watch on that can fail."""

import functools
import io
import os
import re
import subprocess
import sys

import numpy as np
import pytest

mx = pytest.importorskip("mlx.core")

import tokensampler as ts  # noqa: E402
from tests.emulator import build, emulated_device  # noqa: E402
from tests.emulator.overlap import watched  # noqa: E402
from tokensampler.arrays.tracing import is_scheduled  # noqa: E402
from tokensampler.cli.timing import made_up_tokenizer  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("gpu")]

SIZE, STEPS = 300, 8
THINK, FAVOURITE = SIZE - 3, 65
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


class EvenAfterOdd:
    """A user's own control, and its matcher."""

    finished = False

    def __init__(self, ids=()):
        self.ids = list(ids)

    def matcher(self, prompt):
        return EvenAfterOdd(prompt)

    def mask(self):
        return np.full(SIZE // 32 + 1, 0x5555_5555 if self.ids[-1] % 2 else -1, np.int32)

    def append(self, ids):
        self.ids += ids

    def rewind(self, count):
        del self.ids[len(self.ids) - count :]

    def copy(self):
        return EvenAfterOdd(self.ids)


@functools.cache
def requests():
    """For each kind of control, its stages and grammar. Each changes the tokens within STEPS."""
    pytest.importorskip("llguidance")
    from tokensampler.grammar import Grammar

    tokenizer = made_up_tokenizer(SIZE)
    return {
        "grammar": ([], Grammar.regex("[a-z]+", tokenizer)),
        "Thinking": ([ts.Thinking(tokenizer, budget=2, message="so")], None),
        "ThinkingBudget": ([ts.ThinkingBudget(3, start=[THINK], end=[9, THINK + 1])], None),
        "MinTokens": ([ts.MinTokens(6, [FAVOURITE])], None),
        "BannedPhrases": ([ts.BannedPhrases([tokenizer.decode([FAVOURITE])], tokenizer)], None),
        "RepetitionLimit": ([ts.RepetitionLimit(2, [SIZE - 1])], None),
        "a user's own": ([EvenAfterOdd()], None),
        "a penalty": ([ts.PresencePenalty(9)], None),
    }


def own_loop(names, backend, wait=lambda draw: None):
    """The tokens and log-probabilities of a batch with these requests, and the queue."""
    generations, draws, reports = [], [], []
    for row, (stages, grammar) in enumerate(requests().get(x, ([], None)) for x in names):
        chain = [ts.LogitBias({FAVOURITE: 9}), *stages, ts.TopK(20)]
        sampler = ts.Sampler(stages=chain, seed=row, backend=backend)
        generations.append(sampler.start([1, THINK], grammar=grammar))

    def pick(scores, _):
        draws.append(ts.draw_batch(generations, scores, logprobs=2))
        wait(draws[-1])
        mx.async_eval(draws[-1].token)
        for last in draws[-2:-1]:
            reports.append((last.errors, last.status.tolist(), last.top_tokens.tolist()))
            reports.append(np.round(last.logprob.tolist(), 5).tolist())
        return draws[-1].token

    tokens, queue = pipelined(pick, len(names))
    return (tokens, reports), queue


CONTROLS = ["grammar", "Thinking", "ThinkingBudget", "MinTokens", "BannedPhrases"]
CONTROLS += ["RepetitionLimit", "a user's own", "a penalty"]


@pytest.mark.parametrize("names", [*([name] for name in CONTROLS), CONTROLS], ids=", ".join)
def test_a_loop_on_draw_batch_never_stalls(names):
    found, queue = own_loop(names, "auto")
    assert queue.stalls() == [] and 0 < len(queue.waits()) <= STEPS - 3  # once a step
    assert found == own_loop(names, "cpu")[0] != own_loop(["none"] * len(names), "cpu")[0]


def test_controls_read_a_mask_of_mlx_without_a_stall():
    sampler = ts.Sampler(stages=[EvenAfterOdd()], seed=0)
    generations = [sampler.start([1], stream=row) for row in range(2)]
    mask = mx.array(np.full((2, SIZE // 32 + 1), 0x0F0F_0F0F, np.int32))
    tokens, queue = pipelined(lambda x, _: ts.draw_batch(generations, x, mask=mask).token, 2)
    assert queue.stalls() == [] and (np.array(tokens) % 8 < 4).all()


def test_that_loop_stalls_if_it_reads_the_errors_of_the_step_being_built():
    _, queue = own_loop(["grammar"], "auto", wait=lambda draw: draw.errors)
    assert [wait.passes for wait in queue.stalls()] == list(range(3, STEPS))


def test_a_budget_that_is_given_lazy_tokens_reads_them_behind_the_pass():
    def loop(backend):
        stages, ids = requests()["ThinkingBudget"][0], [mx.array([THINK], mx.int64)]
        sampler = ts.Sampler(stages=stages, seed=0, backend=backend)

        def pick(scores, previous):
            ids.append(previous)
            return sampler(scores, tokens=mx.concatenate(ids))

        return pipelined(pick)

    tokens, queue = loop("auto")
    assert queue.stalls() == [] and tokens == loop("cpu")[0] and [THINK + 1] in tokens


def mixed_chains(count):
    """As a server's requests differ."""
    for row in range(count):
        stages = [ts.LogitBias({row: 3.0})] * (row % 3 == 0)
        stages += [ts.RepetitionPenalty(1.3, 4 + 9 * row), ts.FrequencyPenalty(0.5)][: row % 3]
        stages += [ts.MinTokens(row, [4100, 7])] * (row % 5 == 0)
        stages += [ts.ThinkingBudget(1, start=[row], end=[4100, 3])] * (row % 11 == 0)
        stages += [ts.TopP(0.9)] * (row % 2) + [ts.MinP(0.02)] * (row % 4 == 2)
        stages += [ts.XTC(0.5, 0.01)] * (row % 7 == 0) + [ts.TopK(40)] * (row % 4 < 2)
        yield [*stages, ts.Temperature(row % 8 / 5)]


@pytest.mark.emulated
def test_32_mixed_requests_take_ten_dispatches_and_no_operation_for_each_row():
    scores = 2 * np.random.default_rng(0).standard_normal((3, 32, 4200), np.float32)
    masks = [np.full(130, 0x3333_3333, np.int32) if row % 6 == 0 else None for row in range(32)]

    def draws(backend):
        generations = [
            ts.Sampler(stages=stages, seed=row, backend=backend).start(range(row + 1))
            for row, stages in enumerate(mixed_chains(32))
        ]
        for step, table in enumerate(scores):
            draw = ts.draw_batch(generations, mx.array(table), mask=masks, logprobs=0)
            yield draw
            for generation, token in zip(generations, draw.token.tolist(), strict=True):
                generation.follow([token], start=step)  # a server has the last step's ids

    with emulated_device() as device:
        for ours, right in zip(draws("auto"), draws("cpu"), strict=True):
            device.dispatches.clear()
            graph = io.StringIO()
            mx.export_to_dot(graph, ours.token)
            assert ours.token.tolist() == right.token.tolist()
            kernels = " ".join(dispatch.kernel for dispatch in device.dispatches)
            assert kernels == "edit histogram cut weigh xtc kept cut weigh draw logprob"
            operations = re.findall(r'label ="(\w+)"', graph.getvalue())
            others = [name for name in operations if name != "EmulatedKernel"]
            assert set(others) <= {"Contiguous", "Reshape", "Depends"} and len(others) < 6
            assert is_scheduled(ours.status) and is_scheduled(ours.logprob)


@pytest.mark.skipif(sys.platform != "linux", reason="the emulator runs on Linux")
def test_a_program_that_a_test_starts_can_have_metal_too():
    code = (
        "import mlx.core as mx, tokensampler as ts\n"
        "print(ts.Sampler(temperature=0).backend_for(mx.zeros(9)).name)"
    )
    variables = os.environ | {"PYTHONPATH": str(build.HERE / "startup")}
    assert subprocess.check_output([sys.executable, "-c", code], env=variables) == b"metal\n"
