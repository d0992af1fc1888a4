"""A Generation equals draws with the same position, history and state."""

import copy
import pickle
import threading

import numpy as np
import pytest

import tokensampler as ts
from tests.generation.chains import CHAINS, PROMPT, V, expected, model, oracle, run, scores_for
from tokensampler.arrays import NUMPY

MASKS = list(np.random.default_rng(0).integers(0, 2**32, (24, V // 32), np.uint32))
each_chain = pytest.mark.parametrize("stages", CHAINS.values(), ids=CHAINS)


@each_chain
@pytest.mark.parametrize("masks", [None, MASKS], ids=["", "masked"])
@pytest.mark.parametrize("batched", [False, True])
def test_steps_equal_draws(framework, stages, masks, batched):
    sampler = ts.Sampler(stages=stages, seed=1)
    generation, tokens = sampler.start(framework.array([PROMPT], "int32"), stream=3), []
    for position in range(24):
        row = model(PROMPT + tokens)
        scores = framework.array([row] if batched else row)
        token = generation.step(scores, mask=masks and masks[position])
        assert isinstance(token, framework.kind) and tuple(token.shape) == (1,) * batched
        assert framework.dtype(token) == framework.token_dtype
        tokens.append(token.item())
    assert tokens == generation.tokens == expected(sampler, 24, masks=masks, stream=3)
    assert (generation.position, generation.seed, sampler.position) == (24, 1, 0)


@each_chain
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_draw_and_explain_are_the_same_step(stages, backend):
    sampler = ts.Sampler(stages=stages, seed=2, backend=backend)
    drawing, explaining = sampler.start(PROMPT), sampler.start(PROMPT)
    for right in oracle(sampler, 8):
        scores = scores_for(drawing)
        draw = drawing.draw(scores, logprobs=2, probs=True, model_logprob=True)
        assert (draw.token, draw.logprob, draw.state) == (right.token, right.logprob, right.state)
        assert draw.top_tokens.tolist() == right.top_tokens.tolist()
        assert np.log(draw.probs[draw.token]) == pytest.approx(draw.logprob, abs=1e-6)
        plain = scores[draw.token] - np.logaddexp.reduce(scores.astype(np.float64))
        assert draw.model_logprob == pytest.approx(plain, abs=1e-5)
        assert explaining.explain(scores).token == right.token
    assert drawing.tokens == explaining.tokens


@each_chain
def test_any_walk_of_steps_appends_rewinds_and_copies_equals_draws(stages):
    """The native history's counts and indexes against the reference, which has none."""
    rng, sampler = np.random.default_rng(0), ts.Sampler(stages=stages, seed=3)
    reference = sampler.replace(backend="reference")
    generation, tokens, states = sampler.start(PROMPT), [], [None]
    for action in rng.choice(["step", "append", "rewind", "copy"], 300, p=[0.6, 0.2, 0.15, 0.05]):
        if action == "step":
            scores = model(PROMPT + tokens)
            state = states[-1]
            draw = reference.draw(scores, position=len(tokens), tokens=PROMPT + tokens, state=state)
            assert generation.step(scores) == draw.token
            tokens, states = [*tokens, int(draw.token)], [*states, draw.state]
        elif action == "append" and (tokens or not _has_memory(sampler)):
            ids = rng.integers(0, 10, rng.integers(5)).tolist()
            generation.append(ids)
            tokens, states = tokens + ids, states + states[-1:] * len(ids)
        elif action == "rewind":
            count = min(rng.choice([0, 1, 2, 3, 30]), len(tokens))
            generation.rewind(count)
            tokens, states = tokens[: len(tokens) - count], states[: len(states) - count]
        elif action == "copy":
            generation = pickle.loads(pickle.dumps(generation.fork()))
        assert generation.tokens == tokens


def _has_memory(sampler):
    return isinstance(sampler.stages[-1], ts.Mirostat | ts.AdaptiveP)


@each_chain
def test_forks_go_their_own_way(stages):
    sampler = ts.Sampler(stages=stages, seed=4)
    generation = sampler.start(PROMPT)
    run(generation, 5)
    same, other = copy.copy(generation), generation.fork(stream=1)
    assert run(same, 15) == expected(sampler, 20) and generation.position == 5
    assert (run(other, 15) == run(generation, 15)) == (ts.Temperature(0) in stages)
    other.rewind(20)
    assert run(other, 20) == expected(sampler, 20, stream=1)


@each_chain
def test_resuming_from_ids(stages):
    sampler = ts.Sampler(stages=stages, seed=5)
    tokens = expected(sampler, 16)
    if _has_memory(sampler):
        with pytest.raises(ValueError, match="cannot resume from generated= alone"):
            sampler.start(PROMPT, generated=tokens[:7])
    else:
        assert run(sampler.start(PROMPT, generated=tokens[:7]), 9) == tokens


def test_an_unseeded_generation_shows_the_seed_that_it_took(framework):
    def generate():
        generation = ts.Sampler().start()
        assert generation.seed is None
        for _ in range(9):
            generation.step(framework.array(np.zeros(V)))
        return generation

    framework.seed(1)
    first, second = generate(), generate()
    framework.seed(1)
    assert generate().tokens == first.tokens != second.tokens
    again = ts.Sampler().draw(np.zeros((9, V)), seed=first.seed, position=range(9))
    assert again.token.tolist() == first.tokens


def test_forks_made_before_the_first_step_share_the_seed_that_one_takes():
    generation = ts.Sampler().start(PROMPT)
    forks = generation.fork(), generation.fork(seed=1)
    assert run(forks[0], 9) == run(generation, 9) != run(forks[1], 9)


def test_forks_that_take_their_first_steps_at_once_agree_on_the_seed(monkeypatch):
    generation = ts.Sampler().start(PROMPT)
    fork = generation.fork()

    def overtaken():  # as by another thread
        monkeypatch.setattr(NUMPY, "fresh_seed", lambda: 1)
        run(fork, 1)
        return 2

    monkeypatch.setattr(NUMPY, "fresh_seed", overtaken)
    assert run(generation, 9) == run(fork, 8) == expected(ts.Sampler(seed=1), 9)


def test_append_takes_an_id_a_list_or_an_array(framework):
    generation = ts.Sampler().start()
    arrays = [framework.array(ids, "int32") for ids in (4, [5, 6], [[7]], range(8, 40))]
    for ids in 1, np.int64(2), [3], (), *arrays:
        generation.append(ids)
    assert generation.tokens == list(range(1, 40)) and generation.position == 39


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda g: g.rewind(4), "can take back the 3 tokens after the prompt, but count is 4"),
        (lambda g: g.rewind(-1), "count must be a whole number"),
        (lambda g: g.append([1, -1]), "ids must hold token ids from 0"),
        (lambda g: g.append("a"), "ids must be a collection of token ids"),
        (lambda g: g.append(True), "ids must hold integer token ids"),
        (lambda g: g.step(np.zeros((2, V))), r"\[V\] or \[1, V\].*tokensampler.step"),
        (lambda g: g.step([0.0, 1.0]), "scores must be a NumPy, torch or MLX array"),
        (lambda g: g.step(np.full(V, np.nan)), "NaN"),
        (lambda g: g.step(np.zeros(V), mask=np.ones(V, bool)), "mask must be an int32 bitmask"),
        (lambda g: g.draw(np.zeros(V), logprobs=-1), "logprobs must be"),
        (lambda g: g.fork(stream=[1, 2]), "stream must be one integer"),
    ],
)
def test_what_is_refused_changes_nothing(misuse, message):
    sampler = ts.Sampler(stages=CHAINS["mirostat"], seed=6, on_invalid="raise")
    generation = sampler.start(PROMPT)
    run(generation, 3)
    with pytest.raises((TypeError, ValueError), match=message):
        misuse(generation)
    assert run(generation, 3) == expected(sampler, 6)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (lambda: ts.Sampler().start("text"), "prompt must be a collection of token ids"),
        (lambda: ts.Sampler().start(seed=-1), "seed must be an integer"),
        (lambda: ts.Sampler(seed=[1, 2]).start(), "seed must be one integer"),
        (lambda: ts.Sampler(top_k=[1, 2]).start(), r"sampler.split\(rows\)"),
        (lambda: ts.Sampler().start(grammar="[a-z]+"), "grammar must be a Grammar"),
        (lambda: ts.Sampler().start([1], by_prompt=True), "needs a seed"),
    ],
)
def test_a_bad_start(start, message):
    with pytest.raises((TypeError, ValueError), match=message):
        start()


class Counting:
    """A hook with state, which favours the number of its earlier calls."""

    calls = 0

    def for_request(self):
        return Counting()

    def __call__(self, tokens, scores):
        scores[..., self.calls] = 99
        self.calls += 1
        return scores


def test_each_generation_has_its_own_copy_of_a_hook_with_state():
    sampler = ts.Sampler(stages=[Counting()])
    first = sampler.start(PROMPT)
    assert run(first.fork(), 3) == run(first, 3) == run(sampler.start(PROMPT), 3) == [0, 1, 2]
    for duplicate in ts.Generation.fork, pickle.dumps:
        with pytest.raises(ValueError, match="keeps state of its own"):
            duplicate(first)


def test_a_second_thread_is_refused_and_not_let_into_the_history():
    generation = ts.Sampler(repetition_penalty=1.1, typical_p=0.99, seed=0).start(PROMPT)
    scores, errors = np.random.default_rng(0).normal(size=10**6).astype(np.float32), []

    def work():
        while not errors:
            try:
                generation.step(scores)
            except RuntimeError as error:
                errors.append(error)

    threads = [threading.Thread(target=work) for _ in range(2)]
    for act in threading.Thread.start, threading.Thread.join:
        list(map(act, threads))
    assert "two calls are using it at once" in str(errors[0])


def test_replace():
    sampler = ts.Sampler(temperature=0.7, top_k=5, order="mlx-lm", seed=1, vocab_size=9)
    sampler(np.zeros(V))
    for own in sampler, pickle.loads(pickle.dumps(sampler)):
        changed = own.replace(top_p=0.9, temperature=None, seed=3)
        right = ts.Sampler(top_p=0.9, top_k=5, order="mlx-lm", seed=3, vocab_size=9)
        assert (repr(changed), changed.position, own.seed) == (repr(right), 0, 1)
    listed = sampler.replace(stages=[ts.MinP(0.1)], seed=None)
    assert repr(listed) == "Sampler(stages=[MinP(0.1)], vocab_size=9)"
    with pytest.raises(ValueError, match="top_p cannot be given"):
        listed.replace(top_p=0.5)
    with pytest.raises(TypeError, match="temp"):
        sampler.replace(temp=1)


def test_replace_is_not_moved_by_later_changes_to_the_arguments():
    bias, banned = {1: 2.0}, iter([3])
    sampler = ts.Sampler(logit_bias=bias, banned_tokens=banned, allowed_tokens={0: 1}.values())
    bias[2] = 5.0
    assert pickle.loads(pickle.dumps(sampler)).replace(seed=1).stages == sampler.stages


def test_split():
    sampler = ts.Sampler(temperature=[0.5, 2], top_k=[7], vocab_size=[90, 80], seed=[3, 4])
    scores = np.stack([model([1]), model([2])])
    alone = [own.start().step(row) for own, row in zip(sampler.split(2), scores, strict=True)]
    assert alone == sampler(scores).tolist()
    with pytest.raises(ValueError, match="each of 3 rows"):
        sampler.split(3)
    with pytest.raises(ValueError, match="settings for 2 rows, but there are 3"):
        sampler.replace(seed=1).split(3)


def test_by_prompt_follows_the_prompt_and_how_often_it_was_seen():
    def texts(sampler, prompts):
        return [run(sampler.start(prompt, by_prompt=True), 12) for prompt in prompts]

    sampler = ts.Sampler(seed=7)
    a0, b0, a1 = texts(sampler, [[1], [2], [1]])
    assert len({str(text) for text in (a0, b0, a1)}) == 3
    assert texts(ts.Sampler(seed=7), [[2], [1], [1]]) == [b0, a0, a1]
    replay = sampler.start([1], by_prompt=True, stream=1)
    assert run(replay, 12) == a1 == run(sampler.start([1], seed=replay.seed, stream=1), 12)
    assert replay.seed == 7026320614825720818  # a known answer
    assert run(sampler.start([1], by_prompt=True, stream=1, generated=a1[:5]), 7)[-7:] == a1[5:]
    with pytest.raises(ValueError, match="generated= needs stream="):
        sampler.start([1], by_prompt=True, generated=a1[:5])
    assert texts(pickle.loads(pickle.dumps(sampler)), [[1]]) == texts(sampler, [[1]]) != [a1]
    sampler.reset()
    assert texts(sampler, [[1]]) == [a0]
