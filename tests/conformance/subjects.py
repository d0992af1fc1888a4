"""The back ends under test. A new one is added here and inherits the whole suite."""

import contextlib
import dataclasses
from unittest import mock

import numpy as np

from tests import native
from tests.conformance.harness import TOKEN_ONLY, Subject, on_host
from tests.emulator import cuda_device, metal_device
from tokensampler import backends
from tokensampler.arrays import framework_of, to_numpy
from tokensampler.backends.gpu.backend import lack
from tokensampler.backends.gpu.call import GpuCall
from tokensampler.backends.request import Request

GPUS = {"metal": metal_device, "cuda": cuda_device}
NAMES = ["cpu", *GPUS, *native.BUILDS]
REFERENCE = Subject("reference", on_host(backends.REFERENCE), slow=True)


def to_gpu(name, values):
    """A NumPy array on Metal or CUDA. uint16 stands for bfloat16."""
    values = np.array(values, order="C")
    if name == "metal":
        import mlx.core as mx

        array = mx.array(values)
        return array.view(mx.bfloat16) if values.dtype == np.uint16 else array
    import torch

    tensor = torch.from_numpy(values).cuda()
    return tensor.view(torch.bfloat16) if values.dtype == np.uint16 else tensor


@dataclasses.dataclass
class OnGpu:
    """Runs a plan on a GPU, and asserts that a kernel ran.

    What the kernels lack goes to the CPU, as for a user. That proves nothing about the GPU, so
    conftest.py counts a test that had nothing else as skipped.
    """

    name: str
    emulator: object  # None on a real GPU
    lacking: set = dataclasses.field(default_factory=set)
    has_run: bool = False

    def __call__(self, plan, scores, inputs, want):
        backend = backends.GPUS[self.name]
        if lacking := lack([plan], Request(scores, None, **inputs), want):
            self.lacking.add(lacking)
            return on_host(backends.CPU)(plan, scores, inputs, want)
        before = self.emulator and len(self.emulator.dispatches)
        with mock.patch.object(GpuCall, "run", autospec=True, side_effect=GpuCall.run) as run:
            outcome = self._run(backend, plan, scores, inputs, want)
        if scores.size:
            assert run.called and (not self.emulator or len(self.emulator.dispatches) > before)
            self.has_run = True
        return outcome

    def _run(self, backend, plan, scores, inputs, want):
        """Tokens alone come from scores on the GPU, as in a loop. The rest come from the host."""
        if want != TOKEN_ONLY:
            return on_host(backend)(plan, scores, inputs, want)
        array = to_gpu(self.name, scores)
        outcome = backend.run(plan, Request(array, framework_of(array), **inputs), want)
        outcome.token = to_numpy(outcome.token).astype(np.int64)
        outcome.status = to_numpy(outcome.status)
        return outcome


def on_gpu(name, emulator=None):
    return Subject(name, OnGpu(name, emulator), slow=True)


@contextlib.contextmanager
def start(name):
    if name == "reference":
        yield REFERENCE
    elif name == "cpu":
        yield Subject(name, on_host(backends.CPU))
    elif name in GPUS:
        with GPUS[name]() as emulator:
            yield on_gpu(name, emulator)
    else:
        build = backends.HostBackend(native.runner(name))
        yield Subject(name, on_host(build), slow=name.startswith("neon"))
