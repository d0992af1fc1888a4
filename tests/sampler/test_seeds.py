"""Seeds, streams and positions."""

import warnings

import numpy as np
import pytest

import tokensampler as ts
from tests.conformance import known_answers
from tokensampler.reference.draw import draw
from tokensampler.reference.philox import Key

SIZE = 4096


def equal(*rows):
    return np.zeros((*rows, SIZE), np.float32)


def token_of(seed, stream, position):
    return draw(np.full(SIZE, 2**40, np.uint64), Key(seed, stream, position))


@pytest.mark.parametrize("dtype", known_answers.ROWS)
def test_calls_give_the_committed_tokens(framework, dtype):
    scores = framework.array(known_answers.values_of(dtype), dtype)
    sampler = ts.Sampler(temperature=0.7, top_k=50, top_p=0.9, min_p=0.05, seed=42)
    expected = known_answers.committed()[f"model_card {dtype}"]["tokens"][:4]
    assert [sampler(scores).item() for _ in range(4)] == expected


def test_each_call_is_the_next_position_and_reset_starts_over():
    sampler = ts.Sampler(seed=5)
    expected = [token_of(5, 0, position) for position in range(4)]
    for _ in range(2):
        assert sampler.position == 0
        assert [sampler(equal()) for _ in range(4)] == expected
        assert sampler.position == 4
        sampler.reset()


def test_draw_and_probs_leave_the_sampler_alone():
    sampler = ts.Sampler(seed=5)
    sampler(equal())
    assert sampler.draw(equal(), position=17).token == token_of(5, 0, 17)
    assert sampler.draw(equal(), seed=6, stream=2).token == token_of(6, 2, 0)
    sampler.probs(equal())
    assert (sampler.seed, sampler(equal())) == (5, token_of(5, 0, 1))


@pytest.mark.parametrize("seed", [0, 2**32, 2**63, 2**64 - 1, np.uint64(2**64 - 1), np.int8(3)])
def test_seeds_and_positions_of_any_size(seed):
    assert ts.Sampler(seed=seed)(equal()) == token_of(int(seed), 0, 0)
    assert ts.Sampler(seed=1).draw(equal(), seed=seed).token == token_of(int(seed), 0, 0)
    assert ts.Sampler(seed=1).draw(equal(), position=seed).token == token_of(1, 0, int(seed))


@pytest.mark.parametrize(
    ("rows", "given", "keys"),
    [
        ((3,), {}, [(7, 0, 0), (7, 1, 0), (7, 2, 0)]),
        ((2, 2), {}, [(7, 0, 0), (7, 1, 0), (7, 2, 0), (7, 3, 0)]),
        ((2,), dict(seed=[9]), [(9, 0, 0), (9, 1, 0)]),
        ((), dict(seed=[9]), [(9, 0, 0)]),
        ((2,), dict(seed=[1, 2**64 - 1]), [(1, 0, 0), (2**64 - 1, 0, 0)]),
        ((3,), dict(position=[5, 6, 7]), [(7, 0, 5), (7, 0, 6), (7, 0, 7)]),
        ((2,), dict(position=range(2), seed=(3, 4)), [(3, 0, 0), (4, 0, 1)]),
        ((2, 2), dict(position=[5, 6]), [(7, 0, 5), (7, 0, 6), (7, 1, 5), (7, 1, 6)]),
        ((2, 2), dict(seed=[[1], [2]]), [(1, 0, 0), (1, 1, 0), (2, 0, 0), (2, 1, 0)]),
        (
            (2, 2),
            dict(seed=[[1], [2]], position=[5, 6]),
            [(1, 0, 5), (1, 0, 6), (2, 0, 5), (2, 0, 6)],
        ),
        ((2,), dict(stream=4), [(7, 4, 0), (7, 4, 0)]),
        ((2,), dict(stream=0), [(7, 0, 0), (7, 0, 0)]),
        ((2,), dict(stream=[2**32 - 1, 0], position=3), [(7, 2**32 - 1, 3), (7, 0, 3)]),
    ],
    ids=str,
)
def test_the_key_of_each_row(framework, rows, given, keys):
    tokens = ts.Sampler(seed=7).draw(framework.array(equal(*rows)), **given).token
    assert np.ravel(tokens.tolist()).tolist() == [token_of(*key) for key in keys]


def test_keys_can_be_arrays_of_the_framework(framework):
    seed, stream, position = (framework.array(x, "int32") for x in ([1, 2], [3, 4], 5))
    scores = framework.array(equal(2))
    tokens = ts.Sampler().draw(scores, seed=seed, stream=stream, position=position).token
    assert tokens.tolist() == [token_of(1, 3, 5), token_of(2, 4, 5)]
    assert ts.Sampler(seed=seed)(scores).tolist() == [token_of(1, 0, 0), token_of(2, 0, 0)]


def test_a_sampler_keeps_its_own_copy_of_seeds_and_settings():
    seeds, temperatures = np.array([1, 2]), np.array([1.0, 1.0])
    sampler = ts.Sampler(seed=seeds, temperature=temperatures, top_k=[0, SIZE])
    seeds[:], temperatures[:] = 9, 0
    sampler.seed[0] = 9
    assert sampler(equal(2)).tolist() == [token_of(1, 0, 0), token_of(2, 0, 0)]


def test_a_seed_is_the_same_with_last(framework):
    tokens = ts.Sampler(seed=[1, 2])(framework.array(equal(2, 3)), last=True)
    assert tokens.tolist() == [token_of(1, 0, 0), token_of(2, 0, 0)]


def test_without_a_seed_the_frameworks_generator_decides(framework):
    sampler, scores = ts.Sampler(), framework.array(equal(2))

    def run(seed, sample=sampler):
        framework.seed(seed)
        return [sample(scores).tolist() for _ in range(4)]

    first = run(1)
    assert len(set(np.ravel(first))) > 6, "rows and calls are independent"
    assert run(1) == first != run(2)
    assert run(1, ts.Sampler(backend="reference")) == first
    assert run(1, lambda scores: sampler.draw(scores).token) == first


def test_a_seeded_sampler_and_probs_leave_the_frameworks_generator_alone(framework):
    scores = framework.array(equal(4))
    framework.seed(1)
    expected = ts.Sampler()(scores).tolist()
    framework.seed(1)
    ts.Sampler(seed=0)(scores), ts.Sampler().draw(scores, seed=0), ts.Sampler().probs(scores)
    assert ts.Sampler()(scores).tolist() == expected


@pytest.mark.parametrize("stream", [[[0], [1]], 1])
def test_positions_that_share_their_random_numbers_are_warned_of(framework, stream):
    sampler, scores = ts.Sampler(seed=7), framework.array(equal(2, 3))
    with pytest.warns(UserWarning, match=r"3 positions .* position=first \+ np.arange\(3\)"):
        tokens = sampler.draw(scores, stream=stream, position=5).token
    assert tokens.tolist()[1] == [token_of(7, 1, 5)] * 3
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for cure in {"position": 5 + np.arange(3)}, {"seed": [[1, 2, 3]]}:
            sampler.draw(scores, stream=stream, **cure)
        sampler.draw(scores, stream=1, position=5, last=True)
