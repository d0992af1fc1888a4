"""Drafts: by the seed's own tokens, and by rejection sampling."""

import numpy as np
import pytest

import tokensampler as ts
from tests.generation.chains import CHAINS, PROMPT, V, expected, model, run
from tokensampler import _core
from tokensampler.testing.counts import LEVEL, p_value


def draft_model(tokens):
    return model(tokens) + np.random.default_rng(tokens).normal(0, 0.7, V).astype(np.float32)


def speculate(generation, length, array=np.array, by_rejection=False):
    """How many tokens each round gave, with drafts of 3."""
    rounds = []
    while generation.position < length:
        drafter, before, others = generation.fork(), PROMPT + generation.tokens, []
        for _ in range(3):
            others.append(draft_model(PROMPT + drafter.tokens))
            drafter.step(others[-1])
        draft = drafter.tokens[-3:]
        scores = array([model(before + draft[:i]) for i in range(4)])
        ids = generation.verify(draft, scores, draft_scores=array(others) if by_rejection else None)
        assert PROMPT + generation.tokens == before + ids and ids[:-1] == draft[: len(ids) - 1]
        rounds.append(len(ids))
    return rounds


@pytest.mark.parametrize("stages", CHAINS.values(), ids=CHAINS)
def test_a_draft_changes_no_token(framework, stages):
    sampler = ts.Sampler(stages=stages, seed=1)
    generation = sampler.start(PROMPT)
    rounds = speculate(generation, 40, framework.array)
    assert run(generation, 3) == expected(sampler, generation.position)
    assert len(set(rounds)) > 1


def test_it_is_one_native_call(monkeypatch):
    sampler = ts.Sampler(stages=CHAINS["mirostat"], seed=1)
    tokens, calls, native = expected(sampler, 5), [], _core.run
    monkeypatch.setattr(_core, "run", lambda *a, **k: calls.append(1) or native(*a, **k))
    scores = np.array([[model(PROMPT + tokens[:i]) for i in range(5)]])
    assert sampler.start(PROMPT).verify(np.array([tokens[:4]]), scores) == tokens
    assert len(calls) == 1


@pytest.mark.parametrize("index", [0, slice(1)])
def test_a_draft_as_the_list_of_what_step_gave(framework, index):
    generation = ts.Sampler(seed=1).start()
    drafter, scores = generation.fork(), framework.array(np.zeros((3, V)))
    draft = [drafter.step(scores[index]) for _ in range(2)]
    assert generation.verify(draft, scores)[:2] == drafter.tokens


def test_an_empty_draft_is_one_step():
    sampler = ts.Sampler(seed=1)
    assert sampler.start(PROMPT).verify([], model(PROMPT)[None]) == expected(sampler, 1)


def test_rejection_sampling_is_unbiased_though_the_draft_has_the_same_seed():
    p, q = np.array([0.4, 0.1, 0.25, 0.05, 0.2]), np.array([0.1, 0.45, 0.1, 0.3, 0.05])
    sampler, counts, accepted, runs = ts.Sampler(), np.zeros((2, 5), int), 0, 4000
    for seed in range(runs):
        generation = sampler.start(seed=seed)
        drafted = generation.fork().step(np.log(q))
        ids = generation.verify([drafted], np.log([p, p]), draft_scores=np.log([q]))
        accepted += len(ids) - 1
        for place, token in enumerate(ids):
            counts[place, token] += 1
    for row in counts:
        assert min(p_value(n, row.sum(), share) for n, share in zip(row, p, strict=True)) > LEVEL
    assert p_value(accepted, runs, np.minimum(p, q).sum()) > LEVEL


@pytest.mark.parametrize("name", ["plain", "penalties", "mirostat", "adaptive", "thinking"])
def test_rejection_sampling_follows_history_and_memory(name):
    sampler = ts.Sampler(stages=CHAINS[name], seed=2)
    generation = sampler.start(PROMPT)
    speculate(generation, 30, by_rejection=True)
    tokens = run(generation, 5)
    scores = np.array([model(PROMPT + tokens[:i]) for i in range(len(tokens))])
    scored = sampler.score(scores, tokens, prompt=PROMPT)
    assert np.isfinite(scored.logprob).all() and scored.drawn[-5:].tolist() == tokens[-5:]


def test_rejection_sampling_has_a_known_answer():
    generation = ts.Sampler(seed=3).start()
    for _ in range(12):
        drafted = generation.fork().step(np.float32([2, 1, 0, 0]))
        scores = np.float32([[0, 0, 1, 1]] * 2)
        generation.verify([drafted], scores, draft_scores=np.float32([[2, 1, 0, 0]]))
    assert generation.tokens == [2, 1, 1, 2, 3, 2, 1, 1, 3, 2, 0, 2, 3, 3, 3, 2, 1, 0, 0, 3]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 0], np.eye(2)), r"scores must have shape \[3, V\]"),
        (([0], np.eye(2), np.zeros((1, 3))), r"draft_scores must have shape \[1, 2\]"),
        (([-1], np.eye(2)), "draft_ids must hold token ids"),
        (([0], np.float32([[1, 0], [np.nan, 0]])), "NaN"),
        (([0, 0], np.eye(3), np.eye(3)[:2]), "cannot draw the draft's token 0 at position 1"),
    ],
)
def test_what_is_refused_changes_nothing(backend, arguments, message):
    generation = ts.Sampler(top_k=1, seed=1, on_invalid="raise", backend=backend).start()
    with pytest.raises(ValueError, match=message):
        generation.verify(*arguments[:2], draft_scores=(*arguments, None)[2])
    assert (generation.tokens, generation.position) == ([], 0)


@pytest.mark.parametrize("by_rejection", [False, True])
@pytest.mark.parametrize("stages", [[], [ts.RepetitionLimit(3, [0])]], ids=["plain", "control"])
def test_bad_scores_are_reported_under_their_own_row(stages, by_rejection):
    scores = np.float32([[0, 1], [1, np.nan], [0, 1]])
    others = np.nan_to_num(scores[:2]) if by_rejection else None
    generation = ts.Sampler(stages=[*stages, ts.TopK(1)], seed=1, on_invalid="raise").start()
    with pytest.raises(ts.InvalidScoresError, match="row 1 ") as caught:
        generation.verify([1, 0], scores, draft_scores=others)
    assert caught.value.rows == (1,)
