"""Dispatches, reads of the row and the critical path, as the emulator counts them."""

import numpy as np
import pytest

from benchmarks.real_rows import SMOLLM, XLMR, real_rows
from tests.conformance.subjects import on_gpu
from tests.emulator import emulated_device
from tests.gpu import faults
from tests.gpu.traffic import SETTINGS, flat_rows, traffic

pytestmark = pytest.mark.slow

CUTS = ["k=50", "T=0.7, k=50, p=0.9", "p=0.95", "T=1.5, p=0.95"]


@pytest.mark.parametrize(
    ("label", "dispatches", "reads"),
    [
        ("greedy", 2, 1),
        ("T=0.8", 3, 2.1),
        ("min_p=0.05", 4, 1.1),
        ("T=0.7, k=50, p=0.9", 4, 1.1),
        ("p=0.95", 5, 3),
    ],
)
def test_dispatches_and_reads(label, dispatches, reads):
    rows = np.random.default_rng(0).gumbel(0, 2, (2, 100_000)).astype(np.float32)
    found = traffic(SETTINGS[label], rows)
    assert (found.dispatches == dispatches).all()
    assert 1 <= found.reads.min() <= found.reads.max() <= reads


@pytest.mark.model
@pytest.mark.parametrize("model", [SMOLLM, XLMR])
@pytest.mark.parametrize("label", CUTS)
def test_the_critical_path_of_a_cut_on_real_rows(model, label):
    assert 0 < traffic(SETTINGS[label], real_rows(model)[::8]).cut_loads.max() <= 80


@pytest.mark.parametrize("kind", flat_rows())
@pytest.mark.parametrize("label", CUTS)
def test_the_critical_path_of_a_cut_on_flat_rows(kind, label):
    found = traffic(SETTINGS[label], flat_rows()[kind][:1])
    assert 0 < found.cut_loads.max() <= 400 and found.reads.max() <= 3.2


def test_top_p_reads_no_score_after_top_k():
    row = flat_rows()["N(0, 1)"][:1]
    alone, both = (traffic({"top_k": 50, **more}, row) for more in ({}, {"top_p": 1 - 1e-9}))
    assert both.reads == alone.reads


@pytest.mark.parametrize(
    ("condition", "loads"),
    [("true", 32), ("place.lane == 40", 32), ("place.lane % 32 == i", 32), ("i < 3", 3)],
)
def test_lanes_in_lockstep_wait_for_one_another(condition, loads):
    """In the third case each lane makes one load, but no two of them at the same time."""
    extra = f"for (ts::u32 i = 0; i < 32; ++i) if ({condition}) scratch[place.lane] = program[0];\n"
    counts = []
    for text in "", extra + "ts::sync_group();\n":
        fault = faults.plant("ts::write_survey(", text + "ts::write_survey(")
        with emulated_device("count", rewrite=fault) as device:
            on_gpu("metal").run([], np.zeros(5000, np.float32))
        counts.append((device.dispatches[0].loads, device.dispatches[0].barriers))
    assert np.subtract(counts[1], counts[0]).tolist() == [loads, 1]
