"""What is refused, and what on_invalid does about rows that are not finite."""

import warnings

import numpy as np
import pytest

import tokensampler as ts
from tests.sampler.frameworks import normal

INF, NAN = np.inf, np.nan
FAULTS = [
    ([1, NAN, 30, 0], 2, ts.Status.NAN, "NaN"),
    ([1, 2, INF, INF], 2, ts.Status.INFINITE, r"\+inf"),
    ([-INF] * 4, 0, ts.Status.EMPTY, "no token left"),
    ([NAN, -INF, NAN, NAN], 0, ts.Status.NAN | ts.Status.EMPTY, "NaN.*no token left"),
]
CLEAN = [0, 0, 0, 50]
each_fault = pytest.mark.parametrize(("row", "token", "status", "words"), FAULTS)
each_way = pytest.mark.parametrize(
    "use", [ts.Sampler.__call__, ts.Sampler.draw, ts.Sampler.probs], ids=["call", "draw", "probs"]
)


@each_fault
@each_way
def test_the_default_is_one_warning_that_points_at_the_caller(
    framework, use, row, token, status, words
):
    sampler = ts.Sampler(backend="cpu")  # Metal does not wait for the status, so it warns later
    use(sampler, framework.array(CLEAN))
    with pytest.warns(ts.InvalidScoresWarning, match=f"row 1 .*{words}") as caught:
        for _ in range(3):
            use(sampler, framework.array([CLEAN, row]))
    assert [warning.filename for warning in caught] == [__file__]


def test_each_sampler_warns_for_itself():
    with pytest.warns(ts.InvalidScoresWarning) as caught:
        for _ in range(2):
            assert ts.Sampler(seed=1)(np.float32([NAN, 0])) == 1
    assert len(caught) == 2


@each_fault
@each_way
def test_raise(framework, use, row, token, status, words):
    sampler = ts.Sampler(on_invalid="raise", seed=1)
    for scores in row, [row], [CLEAN, row]:
        with pytest.raises(ts.InvalidScoresError, match=words):
            use(sampler, framework.array(scores))
    assert sampler.position == 0
    assert sampler(framework.array([-INF, 0])).item() == 1


@each_fault
def test_ignore_still_flags_the_row(framework, row, token, status, words):
    sampler, scores = ts.Sampler(on_invalid="ignore"), framework.array([row, CLEAN])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert sampler(scores).tolist() == [token, 3]
        assert sampler.draw(scores).status.tolist() == [status, 0]
        assert sampler.draw(scores[0]).status.item() == status
        assert sampler.probs(scores)[0, token] == pytest.approx(1)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (dict(top_k=0.5), ValueError, "top_k .* 0.5"),
        (dict(temperature=-1), ValueError, "temperature .* -1"),
        (dict(temperature=NAN), ValueError, "temperature .* nan"),
        (dict(top_p=1.5), ValueError, "top_p .* 1.5"),
        (dict(top_p=0), ValueError, "top_p .*'off' to some .*'top token' to others"),
        (dict(xtc_probability=1, xtc_threshold=0), ValueError, "xtc_threshold .* 0"),
        (dict(top_k=[1, 2], top_p=[0.1, 0.2, 0.3]), ValueError, "same rows"),
        (dict(vocab_size=0), ValueError, "vocab_size .* 0"),
        (dict(seed=-1), ValueError, r"seed .* 2\^64 - 1.* -1"),
        (dict(seed=2**64), ValueError, "seed"),
        (dict(seed=1.5), TypeError, "seed .* 1.5"),
        (dict(seed="42"), TypeError, "seed .* '42'"),
        (dict(seed=True), TypeError, "seed .* True"),
        (dict(seed=[]), ValueError, "seed .* empty"),
        (dict(seed=[1, None]), TypeError, "seed"),
        (dict(seed=[[1], [2, 3]]), TypeError, "seed"),
        (dict(backend="gpu"), ValueError, "backend .*'cpu'.* 'gpu'"),
        (dict(on_invalid="error"), ValueError, "on_invalid .*'raise'.* 'error'"),
        (dict(stages=[ts.TopK(5)], top_p=0.9), ValueError, "stages=.*top_p"),
        (dict(stages=[ts.TopK]), TypeError, "stage"),
        (dict(stages=ts.TopK(5)), TypeError, "stages must be a list"),
        (dict(stages={ts.TopK(5), ts.TopP(0.5)}), TypeError, "stages must be a list"),
        (dict(stages="top_k"), TypeError, "stages must be a list .* 'top_k'"),
        (dict(logit_bias={1: np.float32(INF)}), ValueError, "logit_bias must hold finite"),
        (dict(temp=0.7), TypeError, "temp"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_bad_arguments_are_refused_when_the_sampler_is_made(arguments, error, message):
    with pytest.raises(error, match=message):
        ts.Sampler(**arguments)


def test_settings_are_keyword_only():
    with pytest.raises(TypeError, match="positional"):
        ts.Sampler(0.7)


@each_way
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (2**24,), (1000, 2**24)], ids=str)
def test_a_last_axis_that_is_empty_or_too_long(framework, use, shape):
    scores = framework.broadcast(framework.array(0), shape)
    with pytest.raises(ValueError, match=r"scores must have a last axis of 1 to 2\^24 - 1"):
        use(ts.Sampler(seed=1), scores)


@each_way
@pytest.mark.parametrize(
    "scores",
    [
        [1.0, 2.0],
        None,
        "abc",
        b"abcd",
        memoryview(np.zeros(3, np.float32)),
        np.array(["a"]),
        np.array([None]),
        np.zeros(2, "datetime64[s]"),
        np.ma.masked_array([1, 2], [0, 1], np.float32),
    ],
    ids=lambda scores: str(getattr(scores, "dtype", type(scores).__name__)),
)
def test_scores_of_a_wrong_type(use, scores):
    with pytest.raises(TypeError, match="scores must be"):
        use(ts.Sampler(seed=1), scores)


def test_complex_scores(framework):
    with pytest.raises(TypeError, match=r"scores must be .*complex64"):
        ts.Sampler(seed=1)(framework.array([1, 2], "complex64"))


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        (dict(position=-1), ValueError, "position .* -1"),
        (dict(position=2**64), ValueError, "position"),
        (dict(position=1.0), TypeError, "position .* 1.0"),
        (dict(position=True), TypeError, "position .* True"),
        (dict(position=None), TypeError, "position .* None"),
        (dict(position=[1, 2, 3]), ValueError, r"position has shape \(3,\)"),
        (dict(stream=2**32), ValueError, r"stream .* 2\^32 - 1"),
        (dict(stream=-1), ValueError, "stream .* -1"),
        (dict(seed=-1), ValueError, "seed .* -1"),
        (dict(seed=np.array([1, -1])), ValueError, "seed"),
        (dict(seed=np.ones(2)), TypeError, "seed"),
        (dict(seed=[[1, 2], [3, 4]]), ValueError, r"seed has shape \(2, 2\)"),
        (dict(tokens="abc"), TypeError, "tokens must be"),
        (dict(tokens=[0.5]), TypeError, "tokens must be"),
        (dict(tokens=3), TypeError, "tokens must be"),
        (dict(tokens=[1, [2]]), TypeError, "tokens must be"),
        (dict(tokens=[[[1], [2, 3]]]), TypeError, "tokens must be"),
        (dict(tokens=[[1], [2], [3]]), ValueError, "tokens must be for one row or for each"),
        (dict(mask=np.ones((2, 40), bool)), TypeError, "mask must be an int32 bitmask"),
        (dict(mask=np.ones((2, 40), np.int32)), ValueError, "mask .* a word for each token"),
        (dict(mask=np.ones((3, 2), np.int32)), ValueError, "mask must be for one row or for each"),
        (dict(last=True), ValueError, r"last=True .* \(2, 40\)"),
    ],
    ids=lambda value: " ".join(repr(value).split())[:30] if isinstance(value, dict) else "",
)
def test_bad_inputs_of_a_draw(inputs, error, message):
    with pytest.raises(error, match=message):
        ts.Sampler(seed=1, repetition_penalty=2 if "tokens" in inputs else 1).draw(
            normal(2, 40), **inputs
        )


@pytest.mark.parametrize("arguments", [dict(top_k=[1, 2, 3]), dict(seed=[1, 2, 3])], ids=str)
@pytest.mark.parametrize("rows", [(), (1,), (2,), (6,)], ids=str)
def test_values_for_another_number_of_rows(framework, arguments, rows):
    with pytest.raises(ValueError, match=r"\(3,\)"):
        ts.Sampler(**{"seed": 1, **arguments})(framework.array(normal(*rows, 5)))


@pytest.mark.parametrize("name", ["temperature", "top_p", "seed", "stages", "on_invalid"])
def test_assigning_a_setting_is_refused(name):
    with pytest.raises(AttributeError, match=f"{name} cannot be changed"):
        setattr(ts.Sampler(), name, 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [np.float16, np.float32, np.int8])
def test_a_bias_may_be_a_numpy_number(kind):
    assert ts.LogitBias({1: kind(2)}) == ts.LogitBias({1: 2})


def test_memory_of_other_rows_is_refused_with_the_cure():
    sampler = ts.Sampler(stages=[ts.Mirostat()])
    sampler(normal(3, 40))
    with pytest.raises(ValueError, match=r"memory of 3 rows, but the scores have 2: call reset"):
        sampler(normal(2, 40))
    sampler.reset()
    assert sampler(normal(2, 40)).shape == (2,)
