"""The kernels under each check of the emulator, and a planted fault to show that it can fail."""

import pytest

from tests.emulator import cuda_device
from tests.gpu import faults, workloads
from tokensampler import backends
from tokensampler.backends.gpu import parity, sequence

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("mode", ["address", "thread"])
def test_sanitizers(name, emulated, mode):
    with emulated(mode):
        workloads.everything(name)
        if mode == "address":
            workloads.cuts(name, "bfloat16")


@pytest.mark.parametrize(
    ("mode", "old", "new", "complaint"),
    [
        ("thread", "sync_group();\nif (search.bin", "if (search.bin", "data race"),
        ("plain", "notes = group_max(", "notes = group.lane ? 0 : group_max(", "divergent"),
        ("address", "id >= scores.size", "id > scores.size", "heap-buffer-overflow"),
        ("address", "u64(high) << 32", "high << (low & 0 | 32)", "shift exponent 32"),
        ("plain", "leading_zeros(u32(value))", "simd_sum(u64(value))", "simd_sum"),
        ("plain", "ts::u64 scratch[", "ts::u64 scratch[4096 + ", "32 KB"),
    ],
)
def test_the_emulator_can_fail(name, emulated, mode, old, new, complaint):
    with (
        emulated(mode, rewrite=faults.plant(old, new)),
        pytest.raises(RuntimeError, match=complaint),
    ):
        workloads.cuts(name)


def test_a_wild_address_is_reported(name, emulated):
    """Without this barrier, a stale mark makes a thread read an amount that is not there."""
    fault = faults.plant("sync_group();\nif (edit.kind", "if (edit.kind")
    with emulated(rewrite=fault), pytest.raises(RuntimeError, match="illegal address"):
        workloads.edits(name)


@pytest.mark.parametrize("seed", range(1, 9))
def test_any_schedule_gives_the_same(name, emulated, seed):
    with emulated(seed=seed):
        workloads.cuts(name)
        workloads.edits(name)


@pytest.mark.parametrize("schedule", parity.SCHEDULES)
def test_another_tile_size_gives_the_same(monkeypatch, schedule):
    """With 256 scores a tile, these rows also have more tiles than a group has lanes."""
    monkeypatch.setattr(sequence, "TILE_BITS", 8)
    with cuda_device():
        assert parity.compare(backends.CUDA, parity.SCHEDULES[schedule], "float32") is None
