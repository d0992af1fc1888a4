"""Scores of every framework, dtype, rank and stride give the reference's tokens."""

import subprocess
import sys

import numpy as np
import pytest

import tokensampler as ts
from tests.sampler.frameworks import MLX, Torch, normal

DTYPES = "float32 float16 bfloat16 float64 int8 uint8 int16 uint16 int32 int64 bool".split()  # noqa: SIM905
SETTINGS = [{}, dict(temperature=0), dict(temperature=1.3, top_k=50, top_p=0.9, min_p=0.01)]


def assert_as_the_reference(framework, scores, **inputs):
    """Calls, draws and probs equal the reference's on a plain float32 copy of the scores."""
    before = framework.values(scores).reshape(scores.shape)
    plain = before.astype(np.float32)
    if inputs.get("last"):
        plain = plain[..., -1, :]
    for settings in SETTINGS:
        oracle = ts.Sampler(seed=42, backend="reference", **settings)
        sampler = ts.Sampler(seed=42, **settings)
        for position in range(3):
            expected = oracle(plain)
            drawn = sampler.draw(scores, position=position, **inputs)
            for token in sampler(scores, **inputs), drawn.token:
                assert isinstance(token, framework.kind)
                assert framework.dtype(token) == framework.token_dtype
                assert tuple(token.shape) == plain.shape[:-1]
                assert token.tolist() == expected.tolist()
            assert isinstance(drawn.status, framework.kind)
            assert framework.dtype(drawn.status) == "uint8"
            assert drawn.status.tolist() == np.zeros_like(expected).tolist()
        probs = sampler.probs(scores, **inputs)
        assert (type(probs), probs.dtype, probs.shape) == (np.ndarray, np.float64, plain.shape)
        np.testing.assert_array_equal(probs, oracle.probs(plain))
    np.testing.assert_array_equal(framework.values(scores).reshape(scores.shape), before)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [(), (1,), (3,)], ids=str)
def test_dtypes(framework, dtype, rows):
    values = normal(*rows, 300)
    if "float" not in dtype:
        values = np.abs(values).astype(np.int32) % (2 if dtype == "bool" else 100)
    assert_as_the_reference(framework, framework.array(values, dtype))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "shape", [(1,), (1, 1, 9), (2, 3, 130), (2, 1, 2, 2, 5), (0, 4), (2, 0, 4)]
)
def test_ranks(framework, dtype, shape):
    assert_as_the_reference(framework, framework.array(normal(*shape), dtype))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
@pytest.mark.parametrize(
    "view",
    ["sliced", "stepped", "one_stepped_row", "transposed", "reversed", "same_row", "same_score"],
)
def test_strides(framework, dtype, view):
    if view == "reversed" and isinstance(framework, Torch):
        pytest.skip("torch has no negative strides")
    whole = framework.array(normal(6, 400), dtype)
    make = {
        "sliced": lambda: whole[1:4, 3:-2],
        "stepped": lambda: whole[::2, 1::3],
        "one_stepped_row": lambda: whole[2, 1::2],
        "transposed": lambda: whole.reshape(400, 6).T,
        "reversed": lambda: whole[::-1, ::-1],
        "same_row": lambda: framework.broadcast(whole[1], (4, 400)),
        "same_score": lambda: framework.broadcast(whole[:, :1], (6, 150)),
    }[view]
    if isinstance(framework, MLX):  # MLX cannot slice float64 on a GPU
        with framework.module.stream(framework.module.cpu):
            scores = make()
    else:
        scores = make()
    assert_as_the_reference(framework, scores)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(1, 1, 50), (1, 4, 50), (2, 3, 50), (2, 2, 3, 50)], ids=str)
def test_last_takes_the_last_position(framework, dtype, shape):
    assert_as_the_reference(framework, framework.array(normal(*shape), dtype), last=True)


def unaligned(scores):
    return np.frombuffer(b"\0" + scores.tobytes(), scores.dtype, offset=1).reshape(scores.shape)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize(
    "change",
    [
        unaligned,
        np.matrix,
        lambda scores: scores.astype(scores.dtype.newbyteorder()),
        lambda scores: scores.astype(np.longdouble),
    ],
    ids=["read_only_and_unaligned", "matrix", "byte_swapped", "long_double"],
)
def test_unusual_numpy_arrays(change):
    scores = normal(3, 200)
    expected = ts.Sampler(top_p=0.9, seed=1, backend="reference")(scores).tolist()
    for backend in "auto", "reference":
        assert ts.Sampler(top_p=0.9, seed=1, backend=backend)(change(scores)).tolist() == expected


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_torch_tensors_in_and_out_of_autograd(dtype):
    framework = Torch()
    torch, scores = framework.module, framework.array(normal(2, 100), dtype)
    assert_as_the_reference(framework, torch.nn.Parameter(scores))
    assert_as_the_reference(framework, torch.nn.Parameter(scores) * 2)
    with torch.inference_mode():
        assert_as_the_reference(framework, scores * 2)


def test_a_torch_tensor_on_a_gpu_is_read_back():
    torch = Torch().module
    if not (torch.cuda.is_available() or torch.backends.mps.is_available()):
        pytest.skip("needs a GPU that torch can use")
    scores = torch.tensor(normal(2, 100), device="cuda" if torch.cuda.is_available() else "mps")
    assert_as_the_reference(Torch(), scores)
    assert ts.Sampler()(scores).device == scores.device


def test_an_mlx_array_that_is_not_yet_evaluated():
    mx, scores = MLX().module, normal(2, 100)
    token = ts.Sampler(seed=1)(mx.array(scores) * 2)
    assert token.tolist() == ts.Sampler(seed=1)(scores * 2).tolist()


def test_one_sampler_serves_any_framework_shape_and_dtype_in_turn():
    inputs = [
        normal(500),
        Torch().array(normal(2, 70), "bfloat16"),
        MLX().array(normal(1, 9000), "float16"),
        normal(2, 2, 3),
        normal(500).astype(np.float64),
    ]
    sampler, oracle = (
        ts.Sampler(top_p=0.9, seed=3, backend=name) for name in ("auto", "reference")
    )
    for scores in inputs * 2:
        assert sampler(scores).tolist() == oracle(scores).tolist()


def test_results_are_not_overwritten_by_later_calls(framework):
    sampler, scores = ts.Sampler(seed=1), framework.array(np.zeros((2, 1000)))
    tokens = [sampler(scores) for _ in range(4)]
    draws = [sampler.draw(scores, position=position) for position in range(4)]
    assert [t.tolist() for t in tokens] == [draw.token.tolist() for draw in draws]
    assert len({str(token.tolist()) for token in tokens}) == 4


def test_the_largest_vocabulary():
    """Its weights add up to nearly 2^64."""
    scores = np.zeros(2**24 - 1, np.float16)
    sampler = ts.Sampler(seed=8)
    assert sampler.draw(scores, logprobs=0).logprob == pytest.approx(-np.log(len(scores)))
    assert sampler(scores) == ts.Sampler(seed=8, backend="reference")(scores)
    scores[-1] = 60
    assert ts.Sampler(top_p=0.9)(scores) == len(scores) - 1


def test_numpys_error_settings_are_not_tripped():
    scores = np.array(
        [[1e300, -1e300, 1e-300, 0], [-3e38, 3e38, 1e-44, -np.inf], [0, -1e-44, -90, 1]]
    )
    settings = dict(temperature=0.7, top_p=0.99, typical_p=0.99, top_n_sigma=9, eta_cutoff=1e-9)
    for backend in "auto", "reference":
        with np.errstate(all="raise"):
            sampler = ts.Sampler(backend=backend, on_invalid="ignore", **settings)
            assert sampler.draw(scores, logprobs=4).token.tolist()[:2] == [0, 1]


@pytest.mark.parametrize("settings", [*SETTINGS, dict(top_k=3), dict(top_p=0.1)], ids=str)
def test_a_thread_that_flushes_subnormals_draws_the_same_tokens(settings):
    torch = Torch().module
    scores = (np.random.default_rng(0).integers(-999, 999, (16, 700)) * 2.0**-149).astype("f4")
    sampler = ts.Sampler(seed=1, **settings)
    expected = sampler.draw(scores).token.tolist()
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush subnormals")
    try:
        assert sampler.draw(scores).token.tolist() == expected
    finally:
        torch.set_flush_denormal(False)


def test_sampling_numpy_scores_imports_no_framework():
    code = (
        "import sys, numpy, tokensampler\n"
        "tokensampler.Sampler(top_p=0.9)(numpy.zeros(5))\n"
        "print(sorted({'torch', 'mlx', 'mlx_lm', 'transformers'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
