"""A hook is any callable (tokens, scores) -> scores."""

import numpy as np
import pytest

import tokensampler as ts
from tests.sampler.frameworks import normal

INF = np.inf


class Spy:
    def __call__(self, tokens, scores):
        self.tokens, self.scores = tokens, scores
        return scores


def unchanged(tokens, scores):
    return scores


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
@pytest.mark.parametrize("before", [[], [ts.TopK(3)]], ids=["first", "later"])
def test_a_hook_gets_arrays_of_the_callers_framework(framework, dtype, before):
    spy = Spy()
    ts.Sampler(stages=[*before, spy])(framework.array([[1, 2, 3]], dtype), tokens=[[2, 0]])
    assert isinstance(spy.scores, framework.kind) and isinstance(spy.tokens, framework.kind)
    assert framework.dtype(spy.scores) == "float32"
    assert (spy.tokens.tolist(), spy.scores.tolist()) == ([[2, 0]], [[1, 2, 3]])


def test_without_a_history_a_hook_gets_none():
    spy = Spy()
    ts.Sampler(stages=[spy])(normal(3))
    assert spy.tokens is None


def test_a_hook_sees_what_earlier_stages_left(framework):
    spy = Spy()
    stages = [ts.LogitBias({0: 5}), ts.TopK(3), ts.Temperature(0.5), spy, ts.TopK(1)]
    assert ts.Sampler(stages=stages)(framework.array([0, 1, 2, 3])).item() == 0
    assert spy.scores.tolist() == [10, -INF, 4, 6]


def test_later_stages_see_what_a_hook_returns(framework):
    stages = [ts.TopK(3), lambda _, scores: -abs(scores), ts.TopK(2), ts.Temperature(0.5)]
    probs = ts.Sampler(stages=stages).probs(framework.array([0, 1, 2, 3]))
    np.testing.assert_allclose(probs, np.array([0, 1, np.exp(-2), 0]) / (1 + np.exp(-2)), 1e-6)


@pytest.mark.parametrize("place", range(5))
def test_a_hook_that_does_nothing_changes_no_token(framework, place):
    stages = [ts.TopK(40), ts.XTC(0.5, 0.05), ts.TopP(0.9), ts.Temperature(0.5)]
    scores = framework.array(normal(12, 300))
    hooked = ts.Sampler(stages=[*stages[:place], unchanged, *stages[place:]], seed=1)
    assert hooked(scores).tolist() == ts.Sampler(stages=stages, seed=1)(scores).tolist()


@pytest.mark.parametrize("before", [[], [ts.TopK(3)]], ids=["first", "later"])
def test_a_hook_may_write_to_what_it_is_given(framework, before):
    def writes(tokens, scores):
        scores[1], tokens[0] = 99, 2
        return scores

    scores, tokens = framework.array([3, 2, 1]), framework.array([1], "int64")
    stages = [*before, writes, ts.PresencePenalty(-200)]
    assert ts.Sampler(stages=stages)(scores, tokens=tokens).item() == 1
    assert (scores.tolist(), tokens.tolist()) == ([3, 2, 1], [1])


def test_a_tiny_temperature_before_a_hook_does_not_overflow(framework):
    sampler = ts.Sampler(stages=[ts.Temperature(1e-30), unchanged], on_invalid="raise")
    scores = framework.array([[1e25, 3e25, 2e25], [-3e25, -1e25, -2e25]])
    assert sampler(scores).tolist() == [1, 1]


def test_a_hook_cannot_bring_padding_back():
    sampler = ts.Sampler(stages=[lambda _, scores: np.arange(4) * 50], vocab_size=2)
    assert sampler(normal(4)) == 1


def test_faults_before_and_after_a_hook_are_both_flagged(framework):
    stages = [ts.TopK(2), lambda _, scores: scores + framework.array([[0, 0, 0], [INF, 0, 0]])]
    scores = framework.array([[1, np.nan, 0], [3, 2, 1]])
    status = ts.Sampler(stages=stages, on_invalid="ignore").draw(scores).status
    assert status.tolist() == [ts.Status.NAN, ts.Status.INFINITE]


@pytest.mark.parametrize(
    ("hook", "error", "message"),
    [
        (lambda _, scores: None, TypeError, "must return a .* array, but returned NoneType"),
        (lambda _, scores: scores[0], ValueError, r"shape \(2, 3\), but returned \(3,\)"),
        (lambda _, scores: 1 / 0, ZeroDivisionError, "division"),
    ],
)
def test_a_hook_that_goes_wrong(framework, hook, error, message):
    with pytest.raises(error, match=message):
        ts.Sampler(stages=[hook])(framework.array(normal(2, 3)))
