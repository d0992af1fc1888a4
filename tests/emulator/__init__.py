"""Runs GPU kernels without a GPU: the exact source that MLX or NVRTC would get, compiled as C++.

Threads are fibers in random order with real barriers, and group memory and outputs start as noise.
This does not test the vendors' compilers, their limits or their speed.
"""

import contextlib
import ctypes
import functools
import os
import platform
import sys
import threading
from unittest import mock

import pytest

from tests.emulator import build
from tests.emulator.device import Device
from tests.support.tools import missing
from tokensampler.backends.cuda import backend as cuda
from tokensampler.backends.cuda import compiler, driver
from tokensampler.backends.metal import device as metal

REQUIRE_METAL = "TOKENSAMPLER_REQUIRE_METAL"
REQUIRE_CUDA = "TOKENSAMPLER_REQUIRE_CUDA"

_for_good = contextlib.ExitStack()


@contextlib.contextmanager
def metal_device():
    """A Metal GPU: the real one if there is one, and otherwise the emulator, which it yields."""
    if metal.available():
        yield None
    elif os.environ.get(REQUIRE_METAL):
        pytest.fail(f"{REQUIRE_METAL} is set, but MLX finds no Metal device")
    else:
        with emulated_device() as device:
            yield device


@contextlib.contextmanager
def cuda_device():
    """The same for CUDA."""
    if not (reason := cuda.why_missing()):
        yield None
    elif os.environ.get(REQUIRE_CUDA):
        pytest.fail(f"{REQUIRE_CUDA} is set, but {reason}")
    else:
        with emulated_cuda() as device:
            yield device


def _device(package, mode, seed, rewrite):
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        pytest.skip("the emulator runs on Linux")
    try:
        __import__(package)
    except ImportError:
        missing(package)
    build.compiler_for(mode)
    return Device(mode, seed, rewrite)


@contextlib.contextmanager
def emulated_device(mode="plain", *, seed=0, rewrite=None):
    """Emulated Metal. Yields a device whose `dispatches` lists the kernels run so far.

    Args:
        mode: "plain", "count" (bytes read and the critical path), "address" (ASan and UBSan) or
            "thread" (TSan).
        seed: picks the schedules.
        rewrite: a function of the generated source, which plants a fault in it.

    Denormals are flushed. Whatever goes wrong in a kernel is a RuntimeError when its result is
    evaluated.
    """
    device = _device("mlx.core", mode, seed, rewrite)
    import mlx.core as mx

    from tests.emulator.metal_kernel import devices, metal_kernel

    with (
        mock.patch.object(mx.fast, "metal_kernel", metal_kernel),
        mock.patch.object(metal, "find", lambda: mx.cpu),
    ):
        devices.append(device)
        try:
            yield device
        finally:
            devices.pop()


def emulate_metal_for_good():
    """From now on this process and the Pythons that it starts have Metal, as a Mac's have."""
    if not metal.available():
        _for_good.enter_context(emulated_device())
        paths = [str(build.HERE / "startup"), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


@contextlib.contextmanager
def emulated_cuda(mode="plain", *, seed=0, rewrite=None):
    """The same for CUDA. Whatever goes wrong is a RuntimeError at the launch."""
    device = _device("torch", mode, seed, rewrite)
    import torch

    from tests.emulator.cuda_driver import Driver
    from tests.emulator.cuda_runtime import Runtime

    runtime = Runtime()
    stand_in = Driver(device, runtime)

    def launch(*arguments, launch=driver.launch):
        stand_in.argument_sizes = list(map(ctypes.sizeof, arguments[-1]))
        launch(*arguments)

    def run(thread, run=threading.Thread.run):
        with runtime:  # torch keeps its modes for each thread
            run(thread)

    with (
        mock.patch.object(threading.Thread, "run", run),
        mock.patch.multiple(torch.cuda, **runtime.functions),
        mock.patch.multiple(compiler, nvrtc=lambda: None, build=stand_in.build),
        mock.patch.multiple(driver, library=lambda: stand_in.library, launch=launch),
        mock.patch.object(cuda.CUDA, "_device", functools.cache(cuda.Device)),
        runtime,
    ):
        yield device
    assert not stand_in.contexts, "a context was left current"
