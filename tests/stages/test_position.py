"""A call that raises uses up neither its position nor a stage's memory."""

import numpy as np
import pytest

import tokensampler as ts

SCORES = np.zeros(1000, np.float32)


@pytest.mark.parametrize("stages", [[], [ts.PresencePenalty(1)], [ts.Mirostat(8)]], ids=str)
@pytest.mark.parametrize(
    "bad",
    [
        dict(scores=[1.0, 2.0]),
        dict(scores=SCORES.astype(np.complex64)),
        dict(scores=np.full(4, np.nan, np.float32)),
        dict(tokens=[0.5]),
        dict(mask=np.ones(1000, bool)),
        dict(last=True),
    ],
    ids=["list", "complex", "nan", "tokens", "mask", "last"],
)
def test_a_retry_gives_the_token_that_was_due(stages, bad):
    sampler, twin = (ts.Sampler(stages=stages, seed=1, on_invalid="raise") for _ in range(2))
    good = dict(scores=SCORES, tokens=[3])
    assert sampler(**good) == twin(**good)
    with pytest.raises((TypeError, ValueError)):
        sampler(**good | bad)
    assert sampler.position == 1
    assert sampler(**good) == twin(**good)


def test_a_call_on_nan_alone_keeps_its_position():
    sampler = ts.Sampler(seed=1, on_invalid="raise")
    with pytest.raises(ts.InvalidScoresError):
        sampler(np.full(4, np.nan, np.float32))
    assert sampler.position == 0
