import pickle

import numpy as np
import pytest
from mlx_lm.tokenizer_utils import TokenizerWrapper

from tests.grammar.texts import PERSON, allowed
from tests.support.tiny_models import EOS
from tokensampler.grammar import Grammar

START, END = 257, 258
X, Y = b"xy"


def after(grammar, tokens, prompt=()):
    matcher = grammar.matcher(prompt)
    matcher.append(list(tokens))
    return matcher


def test_only_a_complete_text_ends_and_then_only_end_tokens_follow(tokenizer):
    grammar = Grammar.regex("xy*", tokenizer)
    assert allowed(grammar.matcher()) == [X]
    assert allowed(after(grammar, [X])) == [Y, EOS]
    assert not after(grammar, [X, Y]).finished
    for tokens in [X, EOS], [X, EOS, EOS]:
        assert after(grammar, tokens).finished
        assert allowed(after(grammar, tokens)) == [EOS]


@pytest.mark.parametrize("ids", [[X], [EOS], [Y, X], [Y, Y, EOS, Y], [Y, 10**6], [-1]])
def test_a_token_that_is_not_allowed_changes_nothing(tokenizer, ids):
    matcher = after(Grammar.regex("xyy", tokenizer), [X])
    with pytest.raises(ValueError, match=f"does not allow token {ids[-1]} .* after 'x"):
        matcher.append(ids)
    assert allowed(matcher) == [Y]
    matcher.append([Y, Y, EOS])
    assert matcher.finished


def test_a_dead_end_names_the_cause_and_can_be_left(tokenizer):
    matcher = after(Grammar.lark('start: "x" loop | "y"\nloop: loop "z"', tokenizer), [X])
    with pytest.raises(ValueError, match="cannot go on after 'x': it allows no token"):
        matcher.mask()
    with pytest.raises(ValueError, match="count must be from 0 to 1"):
        matcher.rewind(2)
    matcher.rewind(1)
    assert allowed(matcher) == [X, Y]


@pytest.mark.parametrize("wrap", [lambda tokenizer: tokenizer, TokenizerWrapper])
def test_the_grammar_starts_after_the_thinking(thinker, wrap):
    grammar = Grammar.regex("x", wrap(thinker), thinking=True)
    free = [token for token in range(len(thinker)) if token != EOS]
    assert grammar.thinking == ((START,), (END,))
    for prompt in [], [START, Y, END, Y]:
        assert allowed(grammar.matcher(prompt)) == [X, START]
        assert allowed(after(grammar, [START, Y], prompt)) == free
        assert allowed(after(grammar, [START, Y, END], prompt)) == [X]
        assert after(grammar, [X, EOS], prompt).finished
    assert allowed(grammar.matcher([START, END, START, Y])) == free
    assert allowed(after(grammar, [END], [START])) == [X]
    states = [after(grammar, [START, Y, END, X][:n]).is_thinking for n in range(5)]
    assert states == [False, True, True, False, False]
    with pytest.raises(ValueError, match="does not allow"):
        after(grammar, [START, EOS])


def test_markers_of_several_tokens(tokenizer):
    grammar = Grammar.regex("x", tokenizer, thinking=("<t>", list(b"</t>")))
    assert allowed(after(grammar, b"<")) == list(b"t")
    assert len(allowed(after(grammar, b"<t>x</</t"))) == 256
    assert allowed(after(grammar, b"<t>x</</t>")) == [X]
    assert allowed(after(grammar, b"</t>", list(b"a<t>\n"))) == [X]


GRAMMARS = {
    "schema": lambda t, **k: Grammar.json_schema(PERSON, t, **k),
    "pattern": lambda t, **k: Grammar.regex("(ab|12){0,3}true", t, **k),
    "no rollback": lambda t, **k: Grammar.lark('start: a "c"\na[max_tokens=3]: /[ab]*/', t, **k),
}


@pytest.mark.parametrize("name", GRAMMARS)
@pytest.mark.parametrize("thinking", [False, True, ("<t", "/>")])
@pytest.mark.parametrize("prompt", [[], [START, *b"<t"]])
def test_the_mask_depends_only_on_the_tokens(thinker, name, thinking, prompt):
    """Whatever was appended, refused, rewound, copied or pickled on the way to them."""
    grammar, generator = GRAMMARS[name](thinker, thinking=thinking), np.random.default_rng(0)
    matcher, tokens, finished = grammar.matcher(prompt), [], 0
    for step in range(400):
        fresh, choices = after(grammar, tokens, prompt), allowed(matcher)
        assert (choices, matcher.finished) == (allowed(fresh), fresh.finished)
        finished += matcher.finished
        if generator.random() < (0.5 if matcher.finished else 0.1):
            count = generator.integers(min(len(tokens), 40 if matcher.finished else 3) + 1)
            matcher.rewind(count)
            del tokens[len(tokens) - count :]
        elif step % 23 == 0:
            with pytest.raises(ValueError, match="does not allow"):
                matcher.append([choices[0], 999])
        elif step % 11 == 0:
            original = matcher
            matcher = matcher.copy() if step % 2 else pickle.loads(pickle.dumps(matcher))
            original.rewind(len(tokens))
        else:
            closes = len(choices) > 256 and generator.random() < 0.4
            ids = list(grammar.thinking[1]) if closes else [int(generator.choice(choices))]
            matcher.append(ids)
            tokens += ids
    assert finished
