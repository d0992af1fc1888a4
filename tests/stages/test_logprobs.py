import numpy as np
import pytest

import tokensampler as ts

SCORES = np.log(np.float32([0.1, 0.4, 0.2, 0.3]))


@pytest.mark.parametrize("rows", [(), (5,), (5, 3)])
def test_they_are_of_the_distribution_that_was_sampled(array, rows):
    scores = array(np.tile(SCORES, (*rows, 1)))
    sampler = ts.Sampler(temperature=0.5, top_k=3, seed=1)
    draw, expected = sampler.draw(scores, logprobs=2), np.array([0, 16, 4, 9]) / 29
    assert draw.token.tolist() == sampler.draw(scores).token.tolist()
    assert type(draw.top_logprobs) is type(draw.top_tokens) is type(scores)
    np.testing.assert_allclose(np.exp(draw.logprob.tolist()), expected[draw.token.tolist(),], 1e-5)
    assert draw.top_tokens.tolist() == np.tile([1, 3], (*rows, 1)).tolist()
    top = np.exp(draw.top_logprobs.tolist())
    np.testing.assert_allclose(top, np.tile(expected[[1, 3]], (*rows, 1)), 1e-5)


def test_the_list_is_padded_when_few_can_be_drawn():
    draw = ts.Sampler(top_k=2, seed=1).draw(SCORES, logprobs=6)
    assert draw.top_tokens.tolist() == [1, 3, -1, -1, -1, -1]
    np.testing.assert_allclose(np.exp(draw.top_logprobs), [4 / 7, 3 / 7, 0, 0, 0, 0], 1e-5)


def test_zero_gives_only_the_chosen_token():
    draw = ts.Sampler(temperature=0).draw(SCORES, logprobs=0)
    assert (draw.token, draw.logprob, draw.top_tokens.shape) == (1, 0, (0,))


def test_they_follow_a_stage_that_reorders_tokens():
    sampler = ts.Sampler(stages=[ts.AdaptiveP(0.1)], seed=1)
    draw = sampler.draw(SCORES, logprobs=4)
    assert draw.top_tokens.tolist() == [0, 2, 3, 1]
    np.testing.assert_allclose(np.exp(draw.top_logprobs), sampler.probs(SCORES)[[0, 2, 3, 1]], 1e-5)


def test_they_are_not_made_unless_asked_for():
    draw = ts.Sampler(seed=1).draw(SCORES)
    assert draw.logprob is draw.top_tokens is draw.top_logprobs is None


@pytest.mark.parametrize("count", [-1, 1.5, True, "5", [1, 2], 1 << 24])
def test_a_bad_count_is_refused(count):
    with pytest.raises((TypeError, ValueError), match="logprobs must"):
        ts.Sampler(seed=1).draw(SCORES, logprobs=count)
