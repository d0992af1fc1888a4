"""ts.step gives each of several generations the token that it would get alone."""

import warnings

import numpy as np
import pytest

import tokensampler as ts
from tests.emulator import metal_device
from tests.generation.chains import CHAINS, PROMPT, V, expected, model, run, scores_for
from tokensampler import _core

MASK = np.random.default_rng(0).integers(0, 2**32, V // 32, np.uint32)


def scores_of(generations):
    return np.stack([scores_for(generation) for generation in generations])


def test_requests_of_every_kind_join_and_leave(framework):
    samplers = [ts.Sampler(stages=stages, seed=n) for n, stages in enumerate(CHAINS.values())]
    samplers += [samplers[3], samplers[3].replace(backend="reference", vocab_size=8)]
    generations = [sampler.start(PROMPT, stream=n) for n, sampler in enumerate(samplers)]
    rng = np.random.default_rng(0)
    for _ in range(20):
        rows = rng.permutation(len(generations))[: rng.integers(1, len(generations) + 1)]
        active, masks = [generations[i] for i in rows], [MASK if i % 2 else None for i in rows]
        tokens = ts.step(active, framework.array(scores_of(active)), mask=masks)
        assert framework.dtype(tokens) == framework.token_dtype
        assert tokens.tolist() == [generation.tokens[-1] for generation in active]
    for n, each in enumerate(generations):
        masks = [MASK] * each.position if n % 2 else None
        assert each.tokens == expected(each.sampler, each.position, masks=masks, stream=n) != []


def test_mixed_requests_take_one_native_call(monkeypatch):
    chains = [stages for name, stages in CHAINS.items() if name != "hook"]
    generations = [ts.Sampler(stages=stages, seed=1).start(PROMPT) for stages in chains]
    calls, native = [], _core.run
    monkeypatch.setattr(_core, "run", lambda *given: calls.append(1) or native(*given))
    ts.step(generations, scores_of(generations), mask=MASK)
    assert len(calls) == 1


def test_a_mask_for_each_row_as_one_array(framework):
    generations = [ts.Sampler(seed=1).start() for _ in range(3)]
    masks = framework.array([[1 << 4, 0], [0, 1], [1 << 9, 0]], "int32")
    assert ts.step(generations, framework.array(np.zeros((3, V))), mask=masks).tolist() == [
        4,
        32,
        9,
    ]


def test_no_requests(framework):
    assert tuple(ts.step([], framework.array(np.zeros((0, V)))).shape) == (0,)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda a, b: ts.step([a, b], np.zeros((3, V))), "a row for each of the 2 generations"),
        (lambda a, b: ts.step([a], np.zeros(V)), "a row for each of the 1 generations"),
        (lambda a, b: ts.step([a, a], np.zeros((2, V))), "each generation once"),
        (lambda a, b: ts.step([a, b.sampler], np.zeros((2, V))), "what Sampler.start gives"),
        (lambda a, b: ts.step(a, np.zeros((1, V))), "must be a list"),
        (
            lambda a, b: ts.step([a, b], np.zeros((2, V)), mask=[MASK] * 3),
            "each of 2, but is for 3",
        ),
        (lambda a, b: ts.step([a, b], np.zeros((2, V)), mask=np.ones(V, "i4")), "word for each"),
        (lambda a, b: ts.step([a, b], np.full((2, V), np.nan)), "row 1 of the scores has NaN"),
    ],
)
def test_what_is_refused_moves_no_generation(misuse, message):
    quiet = ts.Sampler(stages=CHAINS["mirostat"], seed=1, on_invalid="ignore")
    a, b = quiet.start(PROMPT), quiet.replace(on_invalid="raise").start(PROMPT)
    with pytest.raises((TypeError, ValueError), match=message):
        misuse(a, b)
    assert run(a, 3) == run(b, 3) == expected(quiet, 3)


def test_each_row_has_its_own_policy_for_bad_scores():
    policies = "ignore", "raise", "warn", "raise"
    generations = [ts.Sampler(on_invalid=policy, seed=0).start() for policy in policies]

    def step(*bad):
        scores = np.zeros((4, V))
        scores[bad, 0] = np.nan
        ts.step(generations, scores)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        step(0)
        with pytest.raises(ts.InvalidScoresError) as caught:
            step(0, 1, 2, 3)
    assert caught.value.rows == (1, 3)
    with pytest.warns(ts.InvalidScoresWarning, match="row 2") as seen:
        step(0, 2)
    assert seen[0].filename == __file__
    assert [generation.position for generation in generations] == [2] * 4


@pytest.mark.parametrize("name", ["plain", "penalties", "hook"])
@pytest.mark.parametrize("together", [False, True])
def test_on_metal_nothing_is_evaluated(name, together):
    mx = pytest.importorskip("mlx.core")
    from tokensampler.arrays.tracing import is_scheduled

    sampler = ts.Sampler(stages=CHAINS[name], seed=1)
    right = [expected(sampler, 5, stream=stream) for stream in range(2)]
    with metal_device():
        generations, given = [sampler.start(PROMPT, stream=stream) for stream in range(2)], []
        for position in 0, 1, 2, 3, 2, 3, 4:
            for generation in generations:
                generation.rewind(generation.position - position)
            given.append(mx.array(np.stack([model(PROMPT + ids[:position]) for ids in right])) * 1)
            if together:
                ts.step(generations, given[-1])
            else:
                for generation, row in zip(generations, given[-1], strict=True):
                    generation.step(row)
        assert not any(map(is_scheduled, given))
        assert [generation.tokens for generation in generations] == right


def test_lazy_tokens_do_not_pile_up():
    mx = pytest.importorskip("mlx.core")
    generation = ts.Sampler().start()
    for token in range(1000):
        generation.append(mx.array([token]))
    assert len(generation._track.text.pending) <= 128 and generation.tokens == list(range(1000))
