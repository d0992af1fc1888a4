import functools
import itertools
import math
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tokensampler as ts
from tests.categorical.paths import (
    assert_same,
    expected_cdf,
    expected_draws,
    hard_rows,
    logits_of,
    runner,
)
from tokensampler.reference import cdf as reference


@pytest.mark.parametrize(("size", "count"), [(1, 3), (5, 1), (129, 257), (1000, 1024), (3000, 8)])
@pytest.mark.parametrize("seed", [0, 2**64 - 3])
def test_equals_the_reference(run, size, count, seed):
    rows = hard_rows(size)
    draws = run(ts.categorical, rows, num_samples=count, seed=seed)
    assert_same(draws, expected_draws(rows, seed, count))


def test_is_the_search_of_the_cdf_by_64_bit_words():
    logits = logits_of((2, 50))
    words = np.stack([reference.words(9, row, 99) for row in range(2)])
    found = ts.categorical_search(ts.fixed_point_cdf(logits), words)
    assert_same(ts.categorical(logits, num_samples=99, seed=9), found)


def test_every_form_takes_a_rows_first_draws(run):
    logits = logits_of((2, 1, 3, 40))
    draws = expected_draws(logits, 5, 20)
    assert_same(run(ts.categorical, logits, seed=5), draws[..., 0])
    assert_same(run(ts.categorical, logits, num_samples=7, seed=5), draws[..., :7])
    spread = draws.reshape(2, 3, 4, 5).transpose(2, 0, 3, 1)
    assert_same(run(ts.categorical, logits, shape=(4, 2, 5, 3), seed=5), spread)


@pytest.mark.parametrize("axis", [0, 1, -2, -1])
def test_any_axis(run, axis):
    logits = logits_of((4, 131, 3))
    draws = run(ts.categorical, logits, axis=axis, num_samples=9, seed=2)
    assert_same(draws, expected_draws(np.moveaxis(logits, axis, -1), 2, 9))


def outcome(function, *arguments, **keywords):
    try:
        result = function(*arguments, **keywords)
    except (IndexError, TypeError, ValueError) as error:
        return type(error)
    return tuple(result.shape), str(result.dtype).rpartition(".")[2]


def test_shapes_and_errors_are_those_of_mlx(run, mx):
    shapes = [(), (3,), [2, 3], (5, 2, 3), (2, 1), (2, 6), (0, 2, 3), (0,), (-1, 2, 3), 5, (1.5,)]
    counts = [0, 1, 5, -1, 1.5, np.int64(3), 2**31]
    arguments = [{}, {"shape": (2, 3), "num_samples": 5}, {"axis": None}, {"axis": 1.0}]
    arguments += [{"shape": shape} for shape in shapes] + [{"num_samples": n} for n in counts]
    sizes = [(), (4,), (1, 4), (4, 1), (2, 3, 4), (2, 1, 4), (0,), (2, 0), (0, 4)]
    for size, axis in itertools.product(sizes, [-1, 0, 1, 3, -4]):
        logits = np.zeros(size, np.float32)
        is_valid = -len(size) <= axis < len(size) and size[axis] > 0
        for given in arguments if is_valid else [{}]:  # of two faults, either may be named
            keywords = {"axis": axis, **given}
            theirs = outcome(mx.random.categorical, mx.array(logits), **keywords)
            assert outcome(run, ts.categorical, logits, **keywords) == theirs, (size, keywords)


def test_arguments_come_in_mlxs_order(mx):
    logits, key = mx.array(logits_of((5, 3))), mx.random.key(4)
    assert_same(ts.categorical(logits, 0, None, 6, key), expected_draws(np.array(logits).T, 4, 6))
    assert ts.categorical(logits, 0, (2, 3), None, key).shape == (2, 3)


@pytest.mark.parametrize(
    "dtype", ["float16", "float64", ">f4", "int8", "uint16", "int32", "int64", "uint64", "bool"]
)
def test_numpy_dtypes(dtype):
    logits = np.abs(logits_of((2, 300))).astype(dtype)
    assert_same(ts.fixed_point_cdf(logits), expected_cdf(logits))
    assert_same(ts.categorical(logits, num_samples=50, seed=1), expected_draws(logits, 1, 50))


@pytest.mark.parametrize(
    "name", ["float16", "bfloat16", "float64", "uint8", "int32", "int64", "bool"]
)
def test_torch_dtypes(name):
    torch = pytest.importorskip("torch")
    logits = torch.tensor(np.abs(logits_of((300, 2)))).to(getattr(torch, name)).T
    logits.requires_grad_(logits.is_floating_point())
    values = logits.detach().float().numpy()
    assert_same(ts.fixed_point_cdf(logits), expected_cdf(values))
    assert_same(ts.categorical(logits, num_samples=50, seed=1), expected_draws(values, 1, 50))


@pytest.mark.parametrize(
    "name", ["float16", "bfloat16", "float64", "uint16", "int32", "int64", "bool_"]
)
def test_mlx_dtypes(mx, name):
    source = mx.array(np.abs(logits_of((300, 2)))).T[:, ::-1]
    logits = source.astype(getattr(mx, name), stream=mx.cpu)
    values = np.array(logits.astype(mx.float32, stream=mx.cpu))
    for function in ts.fixed_point_cdf, mx.vmap(ts.fixed_point_cdf):
        assert_same(function(logits), expected_cdf(values))
    assert_same(ts.categorical(logits, num_samples=50, seed=1), expected_draws(values, 1, 50))


@pytest.mark.parametrize("name", ["numpy", "torch", "mlx", "traced"])
@pytest.mark.parametrize("axis", [-1, 0])
def test_float64_logits_with_a_large_offset(name, axis):
    rows = np.array([0, 0.7, 1.9]) + np.array([[-1e9], [0], [1e12]])
    logits = np.moveaxis(rows, -1, axis)

    def call(function, **keywords):
        bound = functools.partial(function, axis=axis, **keywords)
        if name in ("numpy", "torch"):
            return runner(name)(bound, logits)
        mx = pytest.importorskip("mlx.core")
        with mx.stream(mx.cpu):  # no GPU has float64
            array = mx.array(logits, mx.float64)
            return np.array(mx.vmap(bound)(array[None])[0] if name == "traced" else bound(array))

    expected = np.tile([0.103, 0.208, 0.689], (3, 1))
    cdf = call(ts.fixed_point_cdf)
    assert np.diff(cdf, prepend=np.uint64(0)) / cdf[:, -1:] == pytest.approx(expected, abs=5e-4)
    draws = call(ts.categorical, num_samples=100_000, seed=0)
    assert (draws[..., None] == np.arange(3)).mean(axis=1) == pytest.approx(expected, abs=6e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_any_strides_and_the_logits_stay_as_they_are(dtype):
    base = logits_of((4, 6, 600)).astype(dtype)
    base[0, 0, 0] = np.nan
    unaligned = np.frombuffer(b"." + base.tobytes(), dtype, offset=1).reshape(base.shape)
    before = base.tobytes()
    for logits in (
        base,
        base[::2, ::-1, ::-3],
        base.T,
        np.broadcast_to(base[0, 0], (2, 600)),
        unaligned,
    ):
        assert_same(ts.categorical(logits, num_samples=9, seed=3), expected_draws(logits, 3, 9))
    assert base.tobytes() == before


def test_a_key_is_its_seed(run, mx):
    logits, seed = logits_of((2, 100)), 2**63 + 2**31 + 7
    key = mx.random.key(seed)
    for keywords in {"key": key}, {"key": np.array(key)}, {"seed": np.uint64(seed)}:
        draws = run(ts.categorical, logits, num_samples=30, **keywords)
        assert_same(draws, expected_draws(logits, seed, 30))


def test_rows_and_seeds_differ():
    draws = [ts.categorical(np.zeros((3, 2**16)), num_samples=4, seed=s) for s in (0, 1, 2**32)]
    assert len(np.unique(draws)) == 36


@pytest.mark.parametrize("module", ["numpy", "torch", "mlx.core"])
def test_without_a_seed_the_frameworks_generator_decides(module):
    framework = pytest.importorskip(module)
    reseed = framework.manual_seed if module == "torch" else framework.random.seed
    runs = []
    for _ in range(2):
        reseed(7)
        runs.append(
            [ts.categorical(framework.zeros(999), num_samples=9).tolist() for _ in range(2)]
        )
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1]


def test_threads_agree():
    logits = logits_of((3, 2000))
    with ThreadPoolExecutor(4) as pool:
        results = list(
            pool.map(lambda s: ts.categorical(logits, num_samples=999, seed=s), range(8))
        )
    for seed, draws in enumerate(results):
        assert_same(draws, expected_draws(logits, seed, 999))


def test_memory_grows_with_n_plus_m():
    logits = np.zeros((2, 10**6), np.float32)
    tracemalloc.start()
    try:
        draws = ts.categorical(logits, num_samples=10**6, seed=0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert draws.nbytes < peak < 20 * math.prod(draws.shape)
    assert_same(draws[:, :1000], expected_draws(logits, 0, 1000))


KEY = np.array([0, 1], np.uint32)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"axis": 2}, IndexError, r"axis .* shape \(2, 3\), but is 2"),
        ({"shape": (3,)}, ValueError, r"shape must be .* but is \(3,\)"),
        ({"shape": (2,), "num_samples": 1}, ValueError, "shape or num_samples, not both"),
        ({"num_samples": -1}, ValueError, "num_samples must be .* but is -1"),
        ({"num_samples": 1e3}, TypeError, "num_samples must be an integer, but is 1000.0"),
        ({"key": KEY, "seed": 1}, ValueError, "key or seed, not both"),
        ({"key": KEY.astype(np.int32)}, ValueError, "key must be two uint32 values"),
        ({"key": KEY[None]}, ValueError, "key must be two uint32 values"),
        ({"key": 3}, TypeError, "key must be a NumPy, torch or MLX array"),
        ({"seed": -1}, ValueError, "seed must be an integer from 0 to 2.64 - 1, but is -1"),
        ({"seed": 2**64}, ValueError, "seed must be"),
        ({"seed": 1.0}, TypeError, "seed must be"),
        ({"seed": True}, TypeError, "seed must be"),
        ({"seed": KEY}, TypeError, "seed must be"),
    ],
)
def test_bad_arguments(run, keywords, error, message):
    with pytest.raises(error, match=message):
        run(ts.categorical, logits_of((2, 3)), **keywords)


@pytest.mark.parametrize("function", [ts.categorical, ts.fixed_point_cdf])
def test_bad_logits(run, function):
    with pytest.raises(TypeError, match="complex64"):
        run(function, np.zeros(3, np.complex64))
    with pytest.raises(TypeError, match="logits must be a NumPy, torch or MLX array"):
        function([1.0, 2.0])
    with pytest.raises(ValueError, match=r"1 to 2\^31 - 1 categories"):
        function(np.broadcast_to(np.float64(0), 2**31))
