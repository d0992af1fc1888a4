"""Any CPU array with DLPack or `__array__` is taken, and gives what NumPy's would."""

import numpy as np
import pytest

import tokensampler as ts
from tests.sampler.frameworks import normal


class OnlyDLPack:
    def __init__(self, values):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


class OnlyArray:
    def __init__(self, values):
        self._values = values

    def __array__(self, dtype=None, copy=None):
        return self._values


def in_jax(values):
    jax = pytest.importorskip("jax")
    return jax.device_put(values, jax.devices("cpu")[0])


def sampler(*stages):
    return ts.Sampler(stages=[*stages, ts.TopP(0.9)], seed=3)


CALLS = {
    "call": lambda make, x: sampler()(make(x)),
    "last": lambda make, x: sampler()(make(x[None]), last=True),
    "hook": lambda make, x: sampler(lambda _, scores: -scores)(make(x), tokens=[1]),
    "memory": lambda make, x: ts.Sampler(stages=[ts.Mirostat(3, 0.1)], seed=3)(make(x)),
    "draw": lambda make, x: sampler().draw(make(x), position=2, logprobs=2).top_logprobs,
    "score": lambda make, x: sampler().score(make(x), x.argmax(-1)).logprob,
    "kept_mask": lambda make, x: sampler().kept_mask(make(x)),
    "step": lambda make, x: sampler().start([1]).step(make(x[0])),
    "steps": lambda make, x: ts.step([sampler().start([1]) for _ in x], make(x)),
    "verify": lambda make, x: np.array(sampler().start([1]).verify([1, 2], make(x))),
    "categorical": lambda make, x: ts.categorical(make(x), seed=1),
    "cdf": lambda make, x: ts.fixed_point_cdf(make(x)),
}


@pytest.mark.parametrize("make", [OnlyDLPack, OnlyArray, in_jax])
@pytest.mark.parametrize("name", CALLS)
def test_results_are_numpys(name, make):
    scores = normal(3, 500)
    ours, expected = CALLS[name](make, scores), CALLS[name](np.asarray, scores)
    assert type(ours) is type(expected)
    np.testing.assert_array_equal(ours, expected, strict=True)


def test_jax_gives_bfloat16_scores_a_history_and_a_mask():
    scores = normal(8, 500).astype(pytest.importorskip("ml_dtypes").bfloat16)
    history, mask = np.arange(200, dtype=np.int32), np.full(16, 0x1111_1111, np.int32)
    ours, expected = (
        sampler(ts.RepetitionPenalty(9))(make(scores), tokens=make(history), mask=make(mask))
        for make in (in_jax, np.asarray)
    )
    np.testing.assert_array_equal(ours, expected, strict=True)
