import numpy as np
import pytest

import tokensampler as ts

CONVERTERS = {
    "numpy": lambda: np.asarray,
    "torch": lambda: pytest.importorskip("torch").tensor,
    "mlx": lambda: pytest.importorskip("mlx.core").array,
}


@pytest.fixture(params=CONVERTERS)
def array(request):
    """Turns a NumPy array into one of each framework."""
    return CONVERTERS[request.param]()


@pytest.fixture(params=[(), (2,), (2, 3)], ids=["rank1", "rank2", "rank3"])
def check(request, array):
    """Asserts that stages turn a row of scores into shares, on each framework and rank.

    `expected` need not add up to 1. Both `probs` and the tokens drawn are held to it.
    """
    rows = request.param

    def check(stages, scores, expected, tokens=None):
        original = np.tile(np.array(scores, np.float32), (*rows, 1))
        scores, expected = array(original.copy()), np.array(expected) / np.sum(expected)
        tokens = None if tokens is None else array(np.array(tokens, np.int32))
        for backend in "reference", "auto":
            sampler = ts.Sampler(stages=stages, seed=1, backend=backend)
            probs = sampler.probs(scores, tokens=tokens)
            np.testing.assert_allclose(probs, np.tile(expected, (*rows, 1)), rtol=1e-4)
            for seed in range(4):
                drawn = np.asarray(sampler.draw(scores, seed=seed, tokens=tokens).token)
                assert drawn.shape == rows and expected[drawn].all()
        np.testing.assert_array_equal(np.asarray(scores), original)

    return check
