"""Strides, ranks and the tables that give each row its own inputs."""

import numpy as np
import pytest

import tokensampler as ts
from tests.conformance import chains, rows
from tests.conformance.harness import TOKEN_ONLY
from tokensampler.plan import Want


def fenced(scores, start, pitch):
    """The scores as a view whose rows are `pitch` apart, with +inf all around them."""
    dtype = "bfloat16" if scores.dtype == np.uint16 else scores.dtype
    whole = rows.stored_as(dtype, np.full((len(scores), pitch), np.inf))
    view = whole[:, start : start + scores.shape[1]]
    view[...] = scores
    return view


def unaligned(scores):
    view = np.zeros(scores.nbytes + 1, np.uint8)[1:].view(scores.dtype).reshape(scores.shape)
    view[...] = scores
    return view


def in_records(scores):
    """A stride that is no multiple of the item size."""
    view = np.zeros(scores.shape, [("score", scores.dtype), ("flag", np.uint8)])["score"]
    view[...] = scores
    return view


LAYOUTS = {
    "reversed_ids": lambda x: x[:, ::-1],
    "reversed_rows": lambda x: x[::-1],
    "every_third": lambda x: x[::2, 1::3],
    "column_major": np.asfortranarray,
    "one_row_for_all": lambda x: np.broadcast_to(x[0], x.shape),
    "one_score_for_all": lambda x: np.broadcast_to(x[:, :1], x.shape),
    "fenced": lambda x: fenced(x, 1, x.shape[1] + 6),
    "overlapping": lambda x: np.lib.stride_tricks.sliding_window_view(x[0], x.shape[1] - 3),
    "unaligned": unaligned,
    "in_records": in_records,
    "swapped_leading_axes": lambda x: x.reshape(2, 3, -1).swapaxes(0, 1),
    "last_position": lambda x: x.reshape(3, 2, -1)[:, -1],
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("dtype", rows.DTYPES)
def test_strides(backend, layout, dtype):
    scores = layout(rows.make(["peaked", "flat", "ties"] * 2, 777, dtype))
    for chain in "greedy", "top_p", "model_card":
        wants = [TOKEN_ONLY, Want(mass=True, weights=True)]
        backend.check(chains.COMMON[chain], scores, wants=wants, draws=0)
    backend.check(
        [ts.RepetitionPenalty(2), ts.Temperature(2)], scores, tokens=np.arange(99), draws=0
    )


@pytest.mark.parametrize(
    "shape", [(), (1,), (1, 1), (2, 3), (2, 1, 3), (1, 2, 1, 2, 1, 1, 2), (70,)]
)
def test_ranks(backend, shape):
    scores = np.random.default_rng(0).normal(0, 2, (*shape, 200)).astype(np.float32)
    backend.check(chains.COMMON["model_card"], scores, draws=2)
    backend.check([ts.Mirostat()], scores, draws=0)


@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 3)])
def test_no_rows(backend, shape):
    backend.check(chains.COMMON["model_card"], np.zeros((*shape, 5), np.float32), draws=0)


@pytest.mark.parametrize("each", [(), (2,), (2, 3), (1, 3)], ids=str)
def test_inputs_for_all_for_each_sequence_and_for_each_position(backend, each):
    rng = np.random.default_rng(0)
    scores = rng.normal(0, 2, (2, 3, 64)).astype(np.float32)
    stages = [ts.FrequencyPenalty(rng.random(each)), ts.TopK(rng.integers(1, 30, each))]
    tokens = rng.integers(0, 64, (*each, 40))
    mask = rows.bitmask(rng.random((*each, 64)) < 0.5)
    backend.check(stages, scores, tokens=tokens, mask=mask, seed=[[1], [2]], position=[5, 6, 7])
    backend.check(stages[1:], scores, mask=mask)
    backend.check([ts.Mirostat()], scores, state=np.asarray(rng.uniform(2, 9, each)))


def test_every_bit_of_the_key_counts(backend):
    bits = [1 << n for n in range(64)]
    keys = {
        "seed": [0, *bits, *[0] * 96, 2**64 - 1],
        "position": [*[0] * 65, *bits, *[0] * 32, 2**64 - 1],
        "stream": [*[0] * 129, *bits[:32], 2**32 - 1],
    }
    scores = np.zeros((162, 2048), np.float32)
    backend.check([], scores, wants=[TOKEN_ONLY], draws=0, **keys)
    tokens = backend.run([], scores, **keys).token
    assert tokens[0] not in tokens[1:]


def test_a_large_batch_of_unlike_rows(backend):
    """Large enough to be shared between threads, each of which reuses its scratch memory."""
    kinds = ["peaked", "flat", "one_left", "equal", "ascending"] * 8
    scores = rows.make(kinds, 33_000)
    scores[7], scores[13, 5], scores[21, -1] = -np.inf, np.nan, np.inf
    stages = [
        ts.RepetitionPenalty([1, 1.3] * 20),
        ts.TopK([0, 50, 0, 2000] * 10),
        ts.TopP([0.9, 1, 0.5, 1, 1, 1, 0.99, 0.3] * 5),
    ]
    backend.check(stages, scores, tokens=rows.history_for(scores), draws=0)
