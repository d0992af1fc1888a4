"""Generation.follow keeps what a text has in common with the new one."""

import copy
import pickle

import numpy as np
import pytest

import tokensampler as ts
from tests.generation.chains import CHAINS, PROMPT, Refusing, V, run

FORMS = {
    "list": list,
    "tuple": tuple,
    "int32": lambda ids: np.array(ids, np.int32),
    "batch of one": lambda ids: np.array([ids], np.int64),
    "strided": lambda ids: np.repeat(np.array(ids, np.int64), 2)[::2],
    "scalars": lambda ids: list(map(np.int64, ids)),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("name", ["penalties", "n-grams", "mirostat"])
def test_it_is_a_rewind_to_the_common_prefix_and_an_append(name, form):
    rng = np.random.default_rng(0)
    followed = ts.Sampler(stages=CHAINS[name], seed=1).start(PROMPT)
    by_hand = followed.fork()
    for _ in range(20):
        text = run(by_hand, 3)
        assert run(followed, 3) == text
        kept = rng.integers(len(text) + 1)
        start, new = int(rng.integers(kept + 1)), [V - 1, 3][: rng.integers(3)]
        followed.follow(form([*text[start:kept], *new]), start=start)
        kept += text[kept : kept + 1] == new[:1] != []  # the first new id may be the old one
        by_hand.rewind(len(text) - kept)
        by_hand.append(followed.tokens[kept:])
        assert followed.tokens[-2:] == by_hand.tokens[-2:] and followed.position == by_hand.position


def test_ids_of_any_framework(framework):
    generation = ts.Sampler().start(PROMPT, generated=[1, 2, 3])
    generation.follow(framework.array([1, 2, 4, 5], "int32"))
    assert (generation.prompt, generation.tokens) == (PROMPT, [1, 2, 4, 5])


def test_a_constraint_sees_only_what_changed():
    grammar = Refusing([1, 2, 3])
    generation = ts.Sampler().start(generated=[1] * 500, grammar=grammar)
    grammar.calls.clear()
    generation.follow([1] * 500)
    generation.follow([1] * 498 + [2, 3, 3])
    assert [call for call in grammar.calls if call] == [2, [2, 3, 3]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ids": [9]}, "not 9"),
        ({"ids": [-1]}, "from 0 to 2\\^24"),
        ({"ids": [1.0]}, "integer token ids"),
        ({"ids": [True]}, "integer token ids"),
        ({"ids": np.ones(2)}, "integer token ids"),
        ({"ids": "text"}, "collection of token ids"),
        ({"ids": None}, "is None"),
        ({"ids": [1], "start": 5}, "at most the position, 4, but is 5"),
        ({"ids": [1], "start": -1}, "start must be a whole number"),
    ],
)
def test_what_is_refused_changes_nothing(arguments, message):
    sampler = ts.Sampler(stages=CHAINS["mirostat"], seed=1)
    generation = sampler.start(PROMPT, grammar=Refusing(range(9), refused=[9]))
    run(generation, 4)
    untouched = generation.fork()
    with pytest.raises((TypeError, ValueError), match=message):
        generation.follow(**arguments)
    assert run(generation, 6) == run(untouched, 6)


@pytest.mark.parametrize("store", [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy])
def test_a_stored_generation_keeps_the_seed_that_its_fork_took(store):
    generation = ts.Sampler().start(PROMPT)
    fork = generation.fork()
    first, second = store([generation, fork])
    assert run(fork, 5) == run(store(generation), 5)
    assert run(first, 5) == run(second, 5)
