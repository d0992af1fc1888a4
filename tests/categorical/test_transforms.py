"""Under MLX's transformations, arrays cannot be read back, and the results must not change."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tokensampler as ts
from tests.categorical.paths import (
    assert_same,
    expected_cdf,
    expected_draws,
    expected_search,
    hard_rows,
    hard_searches,
    logits_of,
    words_of,
)
from tests.support.tools import need

pytestmark = pytest.mark.slow

mx = pytest.importorskip("mlx.core")

AXES = [(0, 0), (0, None), (None, 0)]
COUNT = 33


def draw(logits, key):
    return ts.categorical(logits, num_samples=COUNT, key=key)


def looped(function, axes):
    """What mx.vmap must equal: a direct call for each index."""

    def call(*arrays):
        (length,) = {
            x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None
        }
        slices = (
            [
                x if axis is None else x.moveaxis(axis, 0)[i]
                for x, axis in zip(arrays, axes, strict=True)
            ]
            for i in range(length)
        )
        return mx.stack([function(*arguments) for arguments in slices])

    return call


def inputs(function, first_rows, second_rows):
    logits = mx.array(logits_of((*first_rows, 2, 50)))
    if function is draw:
        return logits, mx.array(words_of((*second_rows, 2), np.uint32))
    return ts.fixed_point_cdf(logits), mx.array(words_of((*second_rows, COUNT)))


@pytest.fixture(params=["compile", "export", "export of compile", "compile of import"])
def transform(request, tmp_path):
    def through_a_file(function):
        def call(*arrays):
            path = str(tmp_path / "function.mlxfn")
            exported = mx.compile(function) if request.param == "export of compile" else function
            mx.export_function(path, exported, *map(mx.zeros_like, arrays))
            imported = mx.import_function(path)
            if request.param == "compile of import":
                return mx.compile(lambda *inner: imported(*inner))(*arrays)[0]
            return imported(*arrays)[0]

        return call

    return mx.compile if request.param == "compile" else through_a_file


def test_cdf(transform):
    rows = hard_rows(3000)
    assert_same(transform(ts.fixed_point_cdf)(mx.array(rows)), expected_cdf(rows))


def test_cdf_where_the_compiler_fuses_multiply_and_add(tmp_path):
    """As it does on arm64 and on a GPU. On x86-64, MLX builds for processors that cannot."""
    if sys.platform != "linux" or " fma " not in Path("/proc/cpuinfo").read_text():
        pytest.skip("for x86-64 Linux with FMA")
    compiler = tmp_path / "g++"
    compiler.write_text(f'#!/bin/sh\nexec {need("g++")} -mfma -ffp-contract=fast "$@"\n')
    compiler.chmod(0o755)
    script = """
import mlx.core as mx, numpy as np, tokensampler as ts
rows = mx.random.normal((3, 1000), key=mx.random.key(0))
fused = mx.compile(lambda x: x * x + x)(rows)
assert not np.array_equal(fused, rows * rows + rows), "nothing was fused"
assert np.array_equal(mx.compile(ts.fixed_point_cdf)(rows), ts.fixed_point_cdf(rows))
"""
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TMPDIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=os.environ | environment, check=True)


@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
def test_search(transform, dtype):
    cdf, bits = hard_searches(100, 120, dtype)
    found = transform(ts.categorical_search)(mx.array(cdf), mx.array(bits))
    assert_same(found, expected_search(cdf, bits))


def test_categorical(transform):
    rows, function = hard_rows(100), transform(draw)
    for seed in 1, 2**64 - 1:
        draws = function(mx.array(rows), mx.random.key(seed))
        assert_same(draws, expected_draws(rows, seed, COUNT))


def test_a_mapped_function_exports(tmp_path):
    arrays, path = inputs(draw, (3,), (3,)), str(tmp_path / "function.mlxfn")
    mx.export_function(path, mx.vmap(draw), *arrays)
    assert_same(mx.import_function(path)(*arrays)[0], looped(draw, (0, 0))(*arrays))


@pytest.mark.parametrize("function", [ts.categorical_search, draw])
@pytest.mark.parametrize("axes", AXES)
@pytest.mark.parametrize("compiled", ["not", "outside", "inside"])
def test_vmap(function, axes, compiled):
    arrays = inputs(function, *(() if axis is None else (3,) for axis in axes))
    mapped = mx.vmap(mx.compile(function) if compiled == "inside" else function, axes)
    mapped = mx.compile(mapped) if compiled == "outside" else mapped
    assert_same(mapped(*arrays), looped(function, axes)(*arrays))


@pytest.mark.parametrize("function", [ts.categorical_search, draw])
@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(AXES, AXES)))
def test_nested_vmap(function, outer, inner):
    rows = [(3,) * (a == 0) + (4,) * (b == 0) for a, b in zip(outer, inner, strict=True)]
    arrays, mapped = inputs(function, *rows), mx.vmap(mx.vmap(function, inner), outer)
    expected = looped(looped(function, inner), outer)(*arrays)
    assert_same(mapped(*arrays), expected)
    if function is ts.categorical_search or outer == inner[::-1]:  # compiling is slow on a CPU
        assert_same(mx.compile(mapped)(*arrays), expected)


@pytest.mark.parametrize("function", [ts.categorical_search, draw])
@pytest.mark.parametrize("axes", [(1, 0), (2, 1), (0, 1), (2, None), (None, 1)])
def test_vmap_over_other_axes(function, axes):
    arrays = inputs(function, *(() if axis is None else (3,) for axis in axes))
    arrays = [x.moveaxis(0, axis) if axis else x for x, axis in zip(arrays, axes, strict=True)]
    assert_same(mx.vmap(function, axes)(*arrays), looped(function, axes)(*arrays))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_cdf_under_nested_vmap(axis):
    logits = logits_of((3, 4, 50))
    mapped = mx.vmap(mx.vmap(ts.fixed_point_cdf), axis)
    for function in mapped, mx.compile(mapped):
        assert_same(function(mx.array(logits)), expected_cdf(np.moveaxis(logits, axis, 0)))


def test_arrays_that_a_mapped_function_captures():
    cdf, bits = inputs(ts.categorical_search, (), (3,))
    found = mx.vmap(lambda words: ts.categorical_search(cdf, words))(bits)
    assert_same(found, looped(ts.categorical_search, (None, 0))(cdf, bits))
    logits, keys = inputs(draw, (), (3,))
    assert_same(mx.vmap(lambda key: draw(logits, key))(keys), looped(draw, (None, 0))(logits, keys))


def test_the_global_generator_advances_under_compile():
    logits = mx.array(logits_of((2, 50)))

    def unseeded(logits):
        return draw(logits, None)

    runs = []
    for function in unseeded, mx.compile(unseeded, inputs=mx.random.state, outputs=mx.random.state):
        mx.random.seed(3)
        runs.append([function(logits).tolist() for _ in range(2)])
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1]


def test_under_grad_the_draws_are_constants():
    logits = logits_of(5)
    gradient = mx.grad(lambda x: x[ts.categorical(x, num_samples=COUNT, seed=1)].sum())
    counts = np.bincount(expected_draws(logits, 1, COUNT), minlength=5)
    assert gradient(mx.array(logits)).tolist() == counts.tolist()


def test_a_traced_seed_is_refused():
    with pytest.raises(TypeError, match="pass a key"):
        mx.vmap(lambda seed: ts.categorical(mx.zeros(3), seed=seed))(mx.arange(2))
