"""A sampler as a Python object: its settings, its repr, pickling and threads."""

import copy
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tokensampler as ts
from tests.sampler.frameworks import normal


def halve(tokens, scores):
    return scores / 2


MAKERS = {
    "plain": lambda: ts.Sampler(seed=0),
    "keywords": lambda: ts.Sampler(temperature=0.7, top_k=50, top_p=0.9, min_p=0.05, seed=42),
    "for_each_row": lambda: ts.Sampler(temperature=[1, 2], top_k=[None, 9], seed=[1, 2**64 - 1]),
    "options": lambda: ts.Sampler(seed=1, vocab_size=90, backend="reference", on_invalid="raise"),
    "memory": lambda: ts.Sampler(stages=[ts.Mirostat(3, 1)], seed=1),
    "hook": lambda: ts.Sampler(stages=[ts.TopK(40), halve, ts.TopP(0.9)], seed=1),
}
each_sampler = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def run(sampler, calls=6):
    return [sampler(normal(2, 100)).tolist() for _ in range(calls)]


@pytest.mark.parametrize(
    "off",
    [dict(top_k=0), dict(top_k=-1), dict(top_k=None), dict(top_p=1), dict(min_p=0)],
    ids=str,
)
def test_values_that_mean_off(off):
    np.testing.assert_array_equal(
        ts.Sampler(**off).probs(normal(99)), ts.Sampler().probs(normal(99))
    )


def test_temperature_0_is_greedy(framework):
    scores = normal(20, 300)
    assert ts.Sampler(temperature=0)(framework.array(scores)).tolist() == scores.argmax(-1).tolist()


def test_each_row_is_sampled_as_if_alone_with_its_settings(framework):
    each = dict(temperature=[0, 0.5, 2], top_k=[0, 5, None], top_p=[1, None, 0.6], seed=[4, 5, 6])
    each["vocab_size"], scores = [10, 200, 150], normal(3, 200)
    together = ts.Sampler(**each)
    alone = [ts.Sampler(**{name: each[name][row] for name in each}) for row in range(3)]
    for _ in range(5):
        expected = [sampler(row) for sampler, row in zip(alone, scores, strict=True)]
        assert together(framework.array(scores)).tolist() == expected


def test_it_prints_its_chain_in_order():
    assert repr(MAKERS["keywords"]()) == (
        "Sampler(stages=[Temperature(0.7), TopK(50), TopP(0.9), MinP(0.05)], seed=42)"
    )


@pytest.mark.parametrize("name", [name for name in MAKERS if name != "hook"])
def test_its_repr_makes_it_again(name):
    assert run(eval(repr(MAKERS[name]()), vars(ts).copy())) == run(MAKERS[name]())


def test_it_is_never_falsy():
    """mlx-lm silently replaces a falsy sampler with greedy."""
    assert ts.Sampler()


@each_sampler
@pytest.mark.parametrize(
    "duplicate",
    [lambda sampler: pickle.loads(pickle.dumps(sampler)), copy.copy, copy.deepcopy],
    ids=["pickle", "copy", "deepcopy"],
)
def test_a_copy_goes_on_from_the_same_place_by_itself(make, duplicate):
    sampler = make()
    start = run(sampler, 3)
    twin = duplicate(sampler)
    assert (repr(twin), twin.position) == (repr(sampler), 3)
    assert run(twin) == run(sampler)
    twin.reset()
    assert (run(twin, 3), sampler.position) == (start, 9)


def test_a_pickle_holds_no_array_of_a_framework(framework):
    sampler = ts.Sampler(temperature=framework.array([1, 2]), seed=framework.array([1, 2], "int32"))
    sampler(framework.array(normal(2, 9)))
    assert not [name for name in (b"numpy", b"torch", b"mlx") if name in pickle.dumps(sampler)]


@pytest.fixture
def threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(4) as pool:
        yield pool
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("stages", [[ts.TopP(0.9)], [ts.Mirostat(7)]], ids=["plain", "memory"])
def test_threads_that_share_a_sampler_use_each_position_once(framework, threads, stages):
    shared, single = (ts.Sampler(stages=stages, seed=1) for _ in range(2))
    scores = normal(20_000)
    tokens = threads.map(lambda _: shared(framework.array(scores)).item(), range(120))
    assert sorted(tokens) == sorted(single(scores) for _ in range(120))
    assert shared.position == 120


def test_draws_from_many_threads_do_not_disturb_each_other(threads):
    sampler = ts.Sampler(repetition_penalty=1.5, top_p=0.9, seed=1)
    scores = [normal(2, 3000 * (1 + job % 7), seed=job) for job in range(60)]

    def work(job):
        return sampler.draw(scores[job], position=job, tokens=range(job)).token.tolist()

    assert list(threads.map(work, range(60))) == [work(job) for job in range(60)]


def test_threads_that_share_a_sampler_warn_once(threads):
    sampler, scores = ts.Sampler(seed=1), np.float32([np.nan, 0])
    with pytest.warns(ts.InvalidScoresWarning) as caught:
        assert set(threads.map(lambda _: sampler(scores), range(200))) == {1}
    assert len(caught) == 1


@pytest.mark.parametrize("use", [ts.Sampler.__call__, ts.Sampler.draw], ids=["call", "draw"])
def test_the_native_call_releases_the_gil(use):
    """With switching on a timer turned off, the other thread runs only if a call lets it."""
    sampler, scores = ts.Sampler(top_p=0.9, seed=1), normal(1_000_000)
    use(sampler, scores)
    gate, ran = threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(gate.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        other.start()
        gate.set()
        for _ in range(2000):
            if not ran:
                use(sampler, scores)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_the_options_can_be_read():
    sampler = ts.Sampler(vocab_size=9, backend="cpu", on_invalid="raise")
    assert (sampler.vocab_size, sampler.backend, sampler.on_invalid) == (9, "cpu", "raise")
    assert (ts.Sampler().vocab_size, ts.Sampler().backend) == (None, "auto")
