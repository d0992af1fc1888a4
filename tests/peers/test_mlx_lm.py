import inspect

import numpy as np
import pytest

import tokensampler as ts
from tests.peers.compare import assert_same, likely_history, softmax, with_ties

mx = pytest.importorskip("mlx.core")
sample_utils = pytest.importorskip("mlx_lm.sample_utils")

from tokensampler.mlx_lm import make_sampler  # noqa: E402

SETTINGS = [
    dict(temp=0.7),
    dict(temp=1.0, top_k=20),
    dict(temp=1.0, top_p=0.8),
    dict(temp=1.0, min_p=0.05),
    dict(temp=1.0, min_p=0.5, min_tokens_to_keep=4),
    dict(temp=1.0, xtc_probability=1.0),
    dict(temp=1.0, xtc_probability=1.0, xtc_threshold=0.02),
    dict(temp=1.5, top_p=0.9, top_k=10),
    dict(temp=0.6, top_p=0.3, top_k=2, min_tokens_to_keep=5),
    dict(temp=1.3, top_p=0.9, min_p=0.01, top_k=5, xtc_probability=1.0, xtc_threshold=0.05),
]


@pytest.fixture
def theirs(monkeypatch):
    """The distribution that mlx-lm's sampler hands to its random draw."""
    monkeypatch.setattr(sample_utils, "categorical_sampling", lambda x, temp: np.array(x) / temp)
    return lambda scores, **settings: softmax(sample_utils.make_sampler(**settings)(scores))


def logprobs(rows):
    """What mlx-lm's loops give a sampler."""
    scores = mx.array(rows)
    return scores - mx.logsumexp(scores, axis=-1, keepdims=True)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_make_sampler(settings, rows, theirs):
    scores = logprobs(rows)
    ours = make_sampler(**settings).probs(scores)
    assert_same(ours, theirs(scores, **settings), rows)


@pytest.mark.parametrize(
    "settings",
    [dict(top_p=0.8), dict(xtc_probability=1.0, xtc_threshold=0.02), dict(min_p=0.05)],
    ids=str,
)
def test_make_sampler_keeps_the_same_ties(settings, rows, theirs):
    scores = logprobs(with_ties(rows))
    ours = make_sampler(temp=1.0, **settings).probs(scores)
    assert_same(ours, theirs(scores, temp=1.0, **settings), rows)


def test_xtc_special_tokens(rows, theirs):
    scores, special = logprobs(rows), rows[::2].argmax(axis=-1).tolist()
    settings = dict(temp=1.0, xtc_probability=1.0, xtc_threshold=0.02, xtc_special_tokens=special)
    assert_same(make_sampler(**settings).probs(scores), theirs(scores, **settings), rows)


def test_greedy_is_the_default_and_takes_the_same_tie(rows):
    scores = logprobs(rows).astype(mx.bfloat16)
    scores[:, 7] = scores.max(axis=-1)
    assert make_sampler()(scores).tolist() == sample_utils.make_sampler()(scores).tolist()


def test_order_and_edits(rows, theirs):
    bias = {int(token): -1.5 for token in rows[::2].argmax(axis=-1)}
    penalties = dict(repetition_penalty=1.2, presence_penalty=0.4, frequency_penalty=0.15)
    cuts = dict(top_p=0.9, min_p=0.01, top_k=5, xtc_probability=1.0, xtc_threshold=0.15)
    history, edited = likely_history(rows), []
    for row, tokens in zip(rows, history, strict=True):
        scores = mx.array(row[None])
        for processor in sample_utils.make_logits_processors(bias, **penalties):
            scores = processor(mx.array(tokens), scores)
        edited.append(np.array(scores)[0])
    sampler = ts.Sampler(
        order="mlx-lm", temperature=1.3, logit_bias=bias, penalty_window=20, **penalties, **cuts
    )
    expected = theirs(logprobs(np.array(edited)), temp=1.3, **cuts)
    assert_same(sampler.probs(rows, tokens=history), expected, rows)


def test_signature():
    def outline(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters]

    positional = [each for each in outline(make_sampler) if each[1].name != "KEYWORD_ONLY"]
    assert positional == outline(sample_utils.make_sampler)


@pytest.mark.parametrize(
    "off",
    [
        *(dict(top_p=p) for p in (-1.0, 0.0, 1.0, 1.5)),
        *(dict(top_k=k) for k in (0, -1, -5)),
        dict(min_p=0.0, min_tokens_to_keep=0),
        dict(xtc_probability=0.0, xtc_threshold=0.0),
        dict(xtc_threshold=2.0, xtc_special_tokens=[3, [1]]),  # as mlx-lm 0.31's server nests
        dict(min_tokens_to_keep=0.5),
    ],
    ids=str,
)
def test_off_values(off, theirs):
    scores = mx.log(mx.array([[0.4, 0.3, 0.2, 0.1]]))
    np.testing.assert_allclose(theirs(scores, temp=1.0, **off), [[0.4, 0.3, 0.2, 0.1]], rtol=1e-6)
    assert make_sampler(temp=1.0, **off).stages == ()


def test_an_xtc_threshold_of_0_leaves_the_least_likely_token(theirs):
    scores = mx.log(mx.array([[0.9, 1e-12, 0.0, 0.1]]))
    settings = dict(temp=1.0, xtc_probability=1.0, xtc_threshold=0.0)
    assert make_sampler(**settings).probs(scores).tolist() == [[0, 1, 0, 0]]
    assert theirs(scores, **settings).tolist() == [[0, 1, 0, 0]]


def test_temperature_0_overrides_xtc():
    assert make_sampler(xtc_probability=1.0)(mx.log(mx.array([[0.4, 0.3, 0.2, 0.1]]))).item() == 0


def test_mx_random_seed_repeats_the_tokens():
    sampler, scores = make_sampler(temp=1.0), mx.zeros((1, 1000))

    def tokens(seed):
        mx.random.seed(seed)
        return [sampler(scores).item() for _ in range(5)]

    assert tokens(1) == tokens(1) != tokens(2)
    assert len(set(tokens(1))) > 1


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        (dict(temp=-1.0), "temperature"),
        (dict(temp=1.0, top_p=float("nan")), "top_p"),
        (dict(temp=1.0, top_k="5"), "top_k"),
        (dict(temp=1.0, min_p=-0.1), "min_p"),
        (dict(temp=1.0, xtc_probability=0.5, xtc_threshold=-0.1), "xtc_threshold"),
    ],
)
def test_bad_settings_are_refused_at_once(settings, name):
    with pytest.raises((TypeError, ValueError), match=name):
        make_sampler(**settings)
