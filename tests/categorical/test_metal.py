"""What is particular to the kernel. test_search.py runs it beside the other paths."""

import numpy as np
import pytest

import tokensampler as ts
from tests.categorical.paths import assert_same, expected_search, hard_searches, runner
from tests.emulator import emulated_device, metal_device
from tokensampler.backends.metal import search

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unchecked")]


def search_workload():
    """Launch both variants, with inputs below and above MLX's fewest elements."""
    for dtype in np.uint32, np.uint64:
        for rows, size, count in (slice(4, 5), 1, 1), (slice(None), 37, 29):
            cdf, bits = (table[rows] for table in hard_searches(size, count, dtype))
            assert_same(runner("mlx")(search.search, cdf, bits), expected_search(cdf, bits))


def test_the_kernel_passes_its_self_check():
    with metal_device():
        assert [search.check(word_type) for word_type in search.WORD_TYPES] == [None, None]
        assert search.is_usable("uint64")


def test_a_grid_smaller_than_the_table(monkeypatch):
    monkeypatch.setattr(search, "MOST_GROUPS", 2)
    with metal_device():
        search_workload()


def test_the_kernel_is_checked_once_and_its_result_is_lazy(mx):
    cdf, bits = hard_searches(9, 9, np.uint64)
    with emulated_device() as device:
        results = [ts.categorical_search(mx.array(cdf), mx.array(bits)) for _ in range(2)]
        assert len(device.dispatches) == 1
        mx.eval(results)
        assert len(device.dispatches) == 3


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("<= target", "< target"),
        ("mulhi64(word, total)", "wide_product(high_half(word), high_half(total))"),
        (" + high_half(low)", ""),
        ("total == 0 ? 0 : first", "first"),
        ("const u64 total", "no such type total"),
    ],
)
def test_a_faulty_kernel_gives_way_to_the_cpu(right, wrong):
    def rewrite(text):
        assert right in text
        return text.replace(right, wrong)

    cdf, bits = hard_searches(37, 100, np.uint64)
    with emulated_device(rewrite=rewrite), pytest.warns(RuntimeWarning, match="self-check") as seen:
        found = runner("mlx")(ts.categorical_search, cdf, bits)
    assert "AssertionError" not in str(seen[0].message)
    assert_same(found, expected_search(cdf, bits))


def test_transformations_work_beside_a_gpu(mx, tmp_path):
    cdf, bits = hard_searches(9, 9, np.uint64)
    arrays, path = (mx.array(cdf), mx.array(bits)), str(tmp_path / "search.mlxfn")
    with metal_device():
        mx.export_function(path, ts.categorical_search, *arrays)
        assert_same(mx.import_function(path)(*arrays)[0], expected_search(cdf, bits))
        assert_same(mx.vmap(ts.categorical_search)(*arrays), expected_search(cdf, bits))
