"""First use compiles and checks what a chain needs, and a fault there keeps it off the GPU."""

import warnings

import numpy as np
import pytest

import tokensampler as ts
from tests.conformance.subjects import to_gpu
from tests.gpu import faults
from tokensampler import backends
from tokensampler.backends.gpu import kernel, parity, program
from tokensampler.operations import Kind, Op

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unchecked")]

SCORES = np.random.default_rng(0).standard_normal((3, 5000), np.float32)
BFLOAT16 = (SCORES.view(np.uint32) >> 16).astype(np.uint16)
THOUGHT = ts.ThinkingBudget(0, start=[1], end=[5])


def hook(tokens, scores):
    return scores


def variants(device):
    found = {dispatch.source.name for dispatch in device.dispatches} - {"deliver"}
    device.dispatches.clear()
    return found


@pytest.mark.parametrize(
    ("stages", "count"),
    [
        ([ts.Temperature(0)], 2),
        ([ts.Temperature(0.7)], 3),
        ([ts.TopK(50), ts.TopP(0.9)], 4),
        ([ts.TopP(0.9)], 5),
        ([ts.RepetitionPenalty(1.2), ts.TopK(50)], 5),
        ([ts.LogitBias({3: 1}), ts.Temperature(0)], 2),
        ([ts.XTC(0.5), ts.TopK(9)], 7),
        ([ts.TopK(9), hook], 6),
        ([ts.MinTokens(3, [1]), THOUGHT, ts.Temperature(0)], 2),
    ],
)
def test_first_use_runs_only_the_variants_that_the_chain_needs(name, emulated, stages, count):
    with emulated() as device:
        sampler, scores = ts.Sampler(stages=stages, backend=name), to_gpu(name, BFLOAT16)
        sampler(scores, tokens=[1, 2]).tolist()
        checked = variants(device)
        sampler(scores, tokens=[1, 2]).tolist()
        assert len(device.dispatches) < 12  # so nothing was checked again
        assert variants(device) == checked and len(checked) == count


@pytest.mark.parametrize(
    ("fault", "stages", "inputs"),
    [
        (faults.DROPPED_CARRY, [ts.TopP(0.9)], {}),
        (faults.DROPPED_CARRY, [ts.TopK(9)], {}),
        (faults.FUSED_MULTIPLY_ADD, [], {}),
        (("u16(start)", "u16(start & ~1u)"), [ts.TopP(0.9)], {}),
        (("length - allowed + 1", "length - allowed + 2"), [ts.DRY(1)], {}),
        (("same == context", "same <= context"), [ts.BannedSequences([[1, 2]])], {}),
        (("== n - 1", ">= n"), [ts.NoRepeatNGram(2)], {}),
        (("words[2] != 0", "false"), [ts.PresencePenalty(1, penalize_prompt=False)], {}),
        (("EDITS_HAVE_MASK] == 0", "EDITS_HAVE_MASK] != 2"), [], {"mask": np.int32([-1])}),
        ((" + round_up)", ")"), [ts.Temperature(2), hook], {}),
        (("mass, -WEIGHT_BITS", "mass, 1 - WEIGHT_BITS"), [ts.XTC(1)], {}),
        (("NUMBER_LN_2]", "NUMBER_LOG2_SLACK]"), [], {"logprobs": 0}),
        (("ended ? 0 :", "false ? 0 :"), [ts.TopK(3), ts.LogitBias({1: 1})], {}),
        (("generated >= edit.length", "generated > edit.length"), [ts.MinTokens(3, [1])], {}),
        (("!is_listed(ends.values,", "1 | is_listed(ends.values,"), [ts.MinTokens(3, [1])], {}),
        (("u32(token) ? 0u", "u32(token) ? own[step]"), [THOUGHT], {}),
    ],
)
def test_each_part_is_checked_before_its_first_use(name, emulated, fault, stages, inputs):
    with emulated(rewrite=faults.plant(*fault)):
        scores = to_gpu(name, SCORES)
        assert (
            ts.Sampler(temperature=0, backend=name)(scores).tolist() == SCORES.argmax(-1).tolist()
        )
        with pytest.raises(RuntimeError, match="self-check: wrong"):
            ts.Sampler(stages=stages, backend=name).draw(scores, tokens=[1], **inputs)


def test_each_dtype_is_checked_by_itself(name, emulated):
    with emulated(rewrite=faults.plant("magnitude << 13) +", "magnitude << 12) +")):
        sampler = ts.Sampler(seed=0, backend=name)
        sampler(to_gpu(name, SCORES))
        with pytest.raises(RuntimeError, match="float16"):
            sampler(to_gpu(name, SCORES.astype(np.float16)))


def test_the_whole_check_is_quiet_and_launches_every_kernel(name, emulated):
    with emulated() as device, warnings.catch_warnings(), np.errstate(all="raise"):
        warnings.simplefilter("error")
        for schedule in parity.SCHEDULES.values():
            assert parity.compare(backends.GPUS[name], schedule, "bfloat16") is None
    kernels = {x.name for x in vars(kernel).values() if isinstance(x, kernel.Kernel)}
    assert {dispatch.kernel for dispatch in device.dispatches} >= kernels


def test_the_kernels_table_of_operations_agrees_with_the_main_one():
    """A program reads settings by place, so those that it follows must be the first ones."""
    for op, names in program.SETTINGS.items():
        assert op.settings[: len(names.split())] == names.split() and op.kind != Kind.MEMORY
    unfollowed = {
        x for op, names in program.SETTINGS.items() for x in op.settings if x not in names
    }
    assert unfollowed == {"normalized"}
    assert not [op for op in Op if op.kind == Kind.EDIT and op not in program.SETTINGS]


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        RuntimeError("[malloc] Unable to allocate 2240032 bytes."),
        RuntimeError("[metal::malloc] Resource limit (499000) exceeded."),
        RuntimeError("[METAL] Command buffer execution failed: Insufficient Memory"),
        RuntimeError("cuModuleLoadData failed with CUDA_ERROR_OUT_OF_MEMORY"),
        RuntimeError("CUDA error: out of memory"),
    ],
    ids=repr,
)
def test_a_lack_of_memory_is_not_held_against_the_kernels(error):
    def check():
        raise error

    checks, features = backends.CUDA.selfcheck, frozenset(["a kernel"])
    with pytest.raises(type(error)):
        checks.failure(features, check)
    assert checks.failure(features, lambda: None) is None
