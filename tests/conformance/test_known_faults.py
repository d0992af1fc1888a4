"""Faults that people have hit in other samplers, each with its right answer."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tokensampler as ts
from tests.conformance import rows
from tokensampler.plan import Status, Want

INF, NAN = np.inf, np.nan
QWEN = 151_936


def row(*scores, dtype="float32"):
    return rows.stored_as(dtype, np.array(scores, np.float32))


def many_draws(backend, stages, scores, count, **inputs):
    """The tokens of one row on `count` streams."""
    repeated = np.broadcast_to(scores, (count, *scores.shape))
    return backend.run(stages, repeated, **inputs).token.ravel()


@pytest.mark.parametrize(
    ("token", "stages"),
    [
        (QWEN - 1, []),
        *[(token, [ts.TopK(40), ts.TopP(0.9)]) for token in (65_535, 65_536, 140_001)],
    ],
)
@pytest.mark.parametrize("rest", [-INF, -40])
def test_ids_above_16_bits_are_drawn(any_backend, token, stages, rest):
    scores = np.full((1, 1, QWEN), rest, np.float32)
    scores[..., token] = 0
    count = 6 if any_backend.slow else 40
    assert set(many_draws(any_backend, stages, scores, count)) == {token}


@pytest.mark.parametrize("head", [0, 70_000, QWEN - 1])
def test_a_long_light_tail_keeps_its_share(any_backend, head):
    scores = np.full(QWEN, -17, np.float32)
    scores[head] = 0
    outcome = any_backend.run([], scores, Want(mass=True, weights=True))
    tail = (QWEN - 1) * math.exp(-17)
    share = 1 - outcome.weights[head] / outcome.mass
    assert share == pytest.approx(tail / (1 + tail), rel=1e-4)
    assert round(100 * share, 3) == 0.625


@pytest.mark.parametrize("temperature", [1e-5, 1e-30, 1e-40])
def test_a_tiny_temperature_does_not_overflow(any_backend, temperature):
    scores = row(10, 12, 11, 9, dtype="float16")
    assert any_backend.kept([ts.Temperature(temperature)], scores) == [1]
    assert set(many_draws(any_backend, [ts.Temperature(temperature)], scores, 20)) == {1}


def test_a_forcing_bias_does_not_overflow(any_backend):
    stages = [ts.LogitBias({2: 1e9}), ts.Temperature(0.7)]
    assert set(many_draws(any_backend, stages, row(1, 2, 0, 0, dtype="float16"), 20)) == {2}
    assert set(many_draws(any_backend, [], row(1, 2, INF, 0, dtype="float16"), 20)) == {2}


def test_the_first_infinity_wins(any_backend):
    outcome = any_backend.run([ts.TopP(0.9)], row(1, NAN, INF, INF))
    assert (outcome.token, outcome.status) == (2, Status.NAN | Status.INFINITE)


def test_one_nan_harms_no_other_score_and_no_other_row(any_backend):
    clean = row(1, 1, 1, 1)
    for seed in range(8):
        outcome = any_backend.run([], np.stack([row(1, NAN, 30, 0), clean]), seed=[9, seed])
        assert outcome.token.tolist() == [2, any_backend.run([], clean, seed=seed).token]
        assert outcome.status.tolist() == [Status.NAN, Status.OK]


def test_everything_masked_gives_token_0_and_a_flag(any_backend):
    outcome = any_backend.run([ts.TopK(2)], row(-INF, -INF, -INF, -INF))
    assert (outcome.token, outcome.status) == (0, Status.EMPTY)


def test_a_tiny_top_p_keeps_the_top_token(any_backend):
    scores = rows.stored_as("bfloat16", rows.log_of([0.1, 0.2, 0.6, 0.1]))
    assert any_backend.kept([ts.TopP(1e-3)], scores) == [2]
    assert set(many_draws(any_backend, [ts.TopP(1e-3)], scores, 20)) == {2}


@pytest.mark.parametrize(
    ("probabilities", "stage", "kept"),
    [
        ([0.125, 0.5, 0.25, 0.125], ts.TopP(0.75), [1, 2]),
        ([0.1] * 10, ts.TopP(0.1), [0]),
        ([0.1] * 10, ts.TopP(0.3), [0, 1, 2]),
        ([0.4, 0.3, 0.2, 0.1], ts.TopP(0.7), [0, 1]),
        ([0.4, 0.3, 0.2, 0.1], ts.MinP(0.5), [0, 1, 2]),
        ([0.4, 0.3, 0.2, 0.1], ts.MinP(0.75), [0, 1]),
    ],
)
def test_a_threshold_met_on_paper_is_met(any_backend, probabilities, stage, kept):
    assert any_backend.kept([stage], rows.log_of(probabilities)) == kept
    assert set(many_draws(any_backend, [stage], rows.log_of(probabilities), 60)) == set(kept)


def test_ties_do_not_defeat_top_k(any_backend):
    assert set(many_draws(any_backend, [ts.TopK(1)], row(1, 5, 5, 5, 0), 20)) == {1}
    assert any_backend.kept([ts.TopK(2)], row(-1, -0.0, 0.0, -0.0, 0.0)) == [1, 2]


@pytest.mark.parametrize("k", [4, 50, np.int64(50)], ids=repr)
def test_top_k_beyond_the_vocabulary_cuts_nothing(any_backend, k):
    assert any_backend.kept([ts.TopK(k)], row(1, 2, 3, 0)) == [0, 1, 2, 3]


def test_a_seed_works_in_any_thread(any_backend):
    def tokens():
        return many_draws(any_backend, [], np.zeros(1000, np.float32), 8, seed=7).tolist()

    with ThreadPoolExecutor(1) as worker:
        assert worker.submit(tokens).result() == tokens()
    assert len(set(tokens())) > 1


def test_a_token_does_not_depend_on_batch_mates(any_backend):
    def tokens(*seeds):
        return any_backend.run([], np.zeros((len(seeds), 1000), np.float32), seed=seeds).token

    assert tokens(7)[0] == tokens(1, 7)[1] == tokens(2, 7, 3)[1] != tokens(8)[0]


@pytest.mark.parametrize("nothing", [-INF, -28.5])
def test_a_weight_of_zero_is_never_drawn(any_backend, nothing):
    count = 2_000_000 if any_backend.name == "cpu" else 200
    assert (many_draws(any_backend, [], row(nothing, 0), count) == 1).all()
    assert (many_draws(any_backend, [], row(0, nothing), count // 10) == 0).all()


def test_padding_ids_are_not_drawn(any_backend):
    scores = row(0, 0, 0, 0, 0, 0, 3, 3)
    outcome = any_backend.run([], scores, Want(mass=True, weights=True), vocab_size=6)
    assert (outcome.weights / outcome.mass).tolist() == [1 / 6] * 6 + [0, 0]
    assert set(many_draws(any_backend, [], scores, 60, vocab_size=6)) == set(range(6))


def test_a_penalty_on_rank_3_hits_the_last_axis(any_backend):
    scores = row(4, 2, 1)[None, None]
    outcome = any_backend.run([ts.RepetitionPenalty(2)], scores, Want(scores=True), tokens=[0])
    assert outcome.scores.tolist() == [[[2, 2, 1]]]


def test_a_floor_among_weightless_tokens_keeps_the_nearest(any_backend):
    """The temperature comes last, and gives weight to tokens that had none when they were cut."""
    settings = {"typical_p": 0.7, "min_tokens_to_keep": 2, "temperature": 30}
    stages = ts.Sampler(order="llama.cpp", **settings).stages
    assert any_backend.kept(stages, row(-90, -80, -30, 0)) == [2, 3]
