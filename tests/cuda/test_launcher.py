"""Faults planted in the launcher, which the emulator or the self-check has to catch."""

import ctypes
import types

import numpy as np
import pytest

import tokensampler as ts
from tests.conformance.subjects import to_gpu
from tests.emulator import build, emulated_cuda
from tests.support.tools import missing
from tokensampler.backends.cuda import compiler, driver, launcher

pytestmark = [pytest.mark.slow, pytest.mark.emulated, pytest.mark.usefixtures("unchecked")]

SCORES = np.random.default_rng(0).standard_normal((3, 100), np.float32)


def draw():
    return ts.Sampler(top_p=0.9, seed=1, backend="cuda")(to_gpu("cuda", SCORES)).tolist()


def test_with_no_fault_it_passes():
    with emulated_cuda():
        assert draw() == ts.Sampler(top_p=0.9, seed=1)(SCORES).tolist()


def swapped(first, second):
    def change(grid, stream, arguments):
        arguments[first], arguments[second] = arguments[second], arguments[first]
        return grid, stream, arguments

    return change


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (swapped(2, 3), "illegal address|wrong"),
        (swapped(-1, -2), "illegal address|wrong"),
        (lambda grid, stream, arguments: (grid[::-1], stream, arguments), "illegal address|wrong"),
        (lambda grid, stream, arguments: (grid, stream + 8, arguments), "another stream"),
    ],
    ids=["two buffers", "rows and width", "the grid's axes", "the stream"],
)
def test_swapped_arguments(change, complaint):
    with emulated_cuda("address"), pytest.MonkeyPatch.context() as patch:

        def launch(function, grid, threads, stream, arguments, launch=driver.launch):
            if len(arguments) > 3:  # not the delivery of a table
                grid, stream, arguments = change(grid, stream, list(arguments))
            launch(function, grid, threads, stream, arguments)

        patch.setattr(driver, "launch", launch)
        with pytest.raises(
            RuntimeError, match=f"(?s)self-check.*({complaint}|Sanitizer|runtime error)"
        ):
            draw()


@pytest.mark.parametrize("narrowed", ["c_int64", "c_void_p"])
def test_a_32_bit_size_or_address(monkeypatch, narrowed):
    faulty = types.SimpleNamespace(**vars(ctypes) | {narrowed: ctypes.c_int32})
    monkeypatch.setattr(launcher, "ctypes", faulty)
    with emulated_cuda(), pytest.raises(RuntimeError, match=r"self-check.*arguments of \[.*4"):
        draw()


def test_fusing_on(monkeypatch):
    if not build.CAN_FUSE:
        missing("a CPU with fused multiply-add")
    monkeypatch.setattr(compiler, "OPTIONS", [x for x in compiler.OPTIONS if "fmad" not in x])
    with emulated_cuda(), pytest.raises(RuntimeError, match=r"self-check: wrong.*mass"):
        draw()


def test_more_rows_than_a_grid_has_in_y():
    """The emulated driver refuses such a grid. To run so many groups would take it long."""
    with emulated_cuda() as device:
        sampler = ts.Sampler(temperature=0, backend="cuda")
        sampler(SCORES)
        with device.stubbed():
            assert sampler(np.zeros((66_000, 2), np.float32)).shape == (66_000,)
