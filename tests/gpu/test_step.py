"""Generations on a GPU, one at a time and together."""

import warnings

import numpy as np
import pytest

import tokensampler as ts
from tests.conformance.rows import bitmask
from tests.conformance.subjects import to_gpu

pytestmark = pytest.mark.slow

SCORES = 2 * np.random.default_rng(0).standard_normal((5, 5, 4200), np.float32)
PROMPT = [int(np.argmax(row)) for row in SCORES.reshape(-1, 4200)]
PLAIN = [
    [ts.Temperature(0)],
    [ts.Temperature(0.7), ts.TopK(50), ts.TopP(0.9)],
    [ts.TopP(0.95)],
    [ts.LogitBias({7: 9}), ts.MinP(0.1)],
    [],
]
MIXED = [
    [ts.RepetitionPenalty(2, window=20), ts.Temperature(0)],
    [ts.TopK(50), ts.XTC(0.5, 0.02), ts.Temperature(0.7)],
    [ts.TopP(0.5), ts.PresencePenalty(-9, penalize_prompt=False), ts.TopK(3)],
    [ts.NoRepeatNGram(1), ts.MinTokens(3, PROMPT), ts.TopK(2)],
    [ts.ThinkingBudget(2, start=PROMPT[-2:], end=[4100, 9])],
]


def run(chains, backend, place, masks=None):
    generations = [
        ts.Sampler(stages=stages, seed=i, backend=backend).start(PROMPT[i:], stream=i)
        for i, stages in enumerate(chains)
    ]
    masks = masks and [None if mask is None else place(mask) for mask in masks]
    return [ts.step(generations, place(scores), mask=masks).tolist() for scores in SCORES]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("chains", [PLAIN, MIXED], ids=["plain", "mixed"])
def test_rows_get_the_cpus_tokens(gpu, chains, masked):
    allowed = np.random.default_rng(1).random(4200) < 0.3
    masks = [None, bitmask(allowed), None, bitmask(allowed[:999]), None] if masked else None
    found = run(chains, gpu.name, lambda values: to_gpu(gpu.name, values), masks)
    assert found == run(chains, "cpu", np.asarray, masks)


@pytest.mark.parametrize(
    ("chains", "kernels"),
    [
        (PLAIN, "edit histogram cut weigh draw"),
        (MIXED, "recall edit histogram cut weigh xtc kept edit cut weigh draw"),
    ],
    ids=["plain", "mixed"],
)
def test_mixed_requests_make_one_set_of_dispatches(name, emulated, chains, kernels):
    with emulated() as device:
        generations = [ts.Sampler(stages=stages, backend=name).start(PROMPT) for stages in chains]
        for scores in SCORES[:2]:
            device.dispatches.clear()
            ts.step(generations, to_gpu(name, scores)).tolist()
        assert [x.kernel for x in device.dispatches if x.kernel != "deliver"] == kernels.split()


@pytest.mark.parametrize("together", [False, True])
def test_min_tokens_stays_on_the_gpu(name, emulated, together):
    stages = [ts.LogitBias({3: 50}), ts.MinTokens(2, [3]), ts.TopK(5)]
    with emulated() as device:
        generation, seen = ts.Sampler(stages=stages, seed=0, backend=name).start(), []
        for scores in SCORES[0, :4, None]:
            device.dispatches.clear()
            scores = to_gpu(name, scores)
            token = ts.step([generation], scores) if together else generation.step(scores)
            seen.append((token.item() == 3, bool(device.dispatches)))
    assert seen == [(False, True)] * 2 + [(True, True)] * 2


def test_each_row_has_its_own_policy_for_bad_scores(gpu):
    def steps(policies, bad_row):
        generations = [ts.Sampler(backend=gpu.name, on_invalid=x).start() for x in policies]
        scores = SCORES[0, :2].copy()
        scores[bad_row, 5] = np.nan
        for _ in range(3):
            ts.step(generations, to_gpu(gpu.name, scores)).tolist()

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        steps(["ignore", "warn"], 0)
        steps(["ignore", "raise"], 0)
    with pytest.warns(ts.InvalidScoresWarning, match="earlier call, row 1 .* NaN"):
        steps(["warn", "warn"], 1)
    with pytest.raises(ts.InvalidScoresError, match="row 1"):
        steps(["warn", "raise"], 1)


def test_a_generation_keeps_its_own_copy_of_lazy_ids(gpu):
    generation = ts.Sampler(temperature=0, backend=gpu.name).start()
    scores, given = to_gpu(gpu.name, SCORES[0, :1]), to_gpu(gpu.name, np.array([9]))
    generation.append(given)
    for ids in given, generation.step(scores), ts.step([generation], scores):
        ids[0] = 7
    assert generation.tokens == [9, PROMPT[0], PROMPT[0]]


def test_a_minimum_of_no_tokens_can_be_called_again(gpu):
    sampler = ts.Sampler(stages=[ts.MinTokens(0, [3]), ts.Temperature(0)], backend=gpu.name)
    assert [sampler(to_gpu(gpu.name, SCORES[0, 0])).item() for _ in range(3)] == PROMPT[:1] * 3


def test_what_is_no_id_or_no_mask_is_refused():
    generation = ts.Sampler().start()
    with pytest.raises(TypeError, match="ids must be"):
        generation.append(None)
    with pytest.raises(TypeError, match="mask must be an int32 array"):
        ts.step([generation], SCORES[0, :1], mask=[[-1, -1]])
