"""Runs Metal kernels without a GPU: the exact source that MLX generates, compiled as C++.

Threads are fibers in random order with real barriers, denormals are flushed, and threadgroup
memory and outputs start as noise. This does not test Apple's compiler, its limits or its speed.
"""

import contextlib
import os
import platform
import sys
from unittest import mock

import pytest

from tests.emulator import build
from tests.support.tools import missing
from tokensampler.backends.metal import device as gpu

REQUIRE_METAL = "TOKENSAMPLER_REQUIRE_METAL"


@contextlib.contextmanager
def metal_device():
    """A Metal GPU: the real one if there is one, and otherwise the emulator."""
    if gpu.available():
        yield
    elif os.environ.get(REQUIRE_METAL):
        pytest.fail(f"{REQUIRE_METAL} is set, but MLX finds no Metal device")
    else:
        with emulated_device():
            yield


@contextlib.contextmanager
def emulated_device(mode="plain", *, seed=0, rewrite=None):
    """The emulator. Yields a device whose `dispatches` lists the kernels run so far.

    Args:
        mode: "plain", "count" (bytes read), "address" (ASan and UBSan) or "thread" (TSan).
        seed: picks the schedules.
        rewrite: a function of the generated source, which plants a fault in it.

    Whatever goes wrong in a kernel is a RuntimeError when its result is evaluated.
    """
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        pytest.skip("the Metal emulator runs on Linux")
    try:
        import mlx.core as mx
    except ImportError:
        missing("mlx")
    from tests.emulator import device

    build.compiler_for(mode)
    with (
        mock.patch.object(mx.fast, "metal_kernel", device.metal_kernel),
        mock.patch.object(gpu, "find", lambda: mx.cpu),
    ):
        device.devices.append(device.Device(mode, seed, rewrite))
        try:
            yield device.devices[-1]
        finally:
            device.devices.pop()
