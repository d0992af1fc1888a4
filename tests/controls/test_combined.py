"""The rule for when controls disagree, and controls of a user's own."""

import numpy as np
import pytest

import tokensampler as ts
from tests.controls.scripts import SIZE, THINKER, favouring, run, written
from tests.controls.vocabularies import END, START
from tests.support.tiny_models import EOS
from tokensampler.controls.bitmasks import of_ids
from tokensampler.grammar import Grammar

A, B, C = b"abc"


class Only:
    """At each position, allows the ids listed for it. After those, any."""

    finished = False

    def __init__(self, *steps):
        self.steps, self.ids, self.prompts = steps, [], []

    def matcher(self, prompt):
        self.prompts.append(prompt)
        return self.copy()

    def mask(self):
        return of_ids(self.steps[len(self.ids)], 10) if self.steps[len(self.ids) :] else None

    def append(self, ids):
        if any(i not in step for i, step in zip(ids, self.steps[len(self.ids) :], strict=False)):
            raise ValueError("not allowed")
        self.ids += ids

    def rewind(self, count):
        del self.ids[len(self.ids) - count :]

    def copy(self):
        other = Only(*self.steps)
        other.ids = self.ids.copy()
        return other


def test_a_user_s_control_acts_before_the_chain_and_can_force():
    own = Only([A, B], [C])
    sampler = ts.Sampler(stages=[ts.TopK(1), ts.BannedTokens([C]), own])
    for prompt in [1], [2, 3]:
        generation = sampler.start(prompt)
        assert generation.step(favouring(5) + favouring(B, 1)) == B
        draw = generation.draw(favouring(5), logprobs=0)
        assert (draw.token, draw.logprob, generation.step(favouring(5))) == (C, 0, 5)
    assert own.prompts == [[1], [2, 3]]


def test_a_token_that_one_constraint_refuses_moves_none():
    generation = ts.Sampler(stages=[Only([A, B], [A]), Only([B], [A])]).start()
    with pytest.raises(ValueError, match="not allowed"):
        generation.append(A)
    assert [generation.step(favouring(C)) for _ in range(3)] == [B, A, C]


def test_constraints_that_disagree_are_an_error():
    with pytest.raises(ts.InvalidScoresError):
        ts.Sampler(stages=[Only([A]), Only([B])]).start().step(favouring(A))


@pytest.mark.parametrize(
    "mask", [np.ones(SIZE, bool), np.ones(SIZE, np.int32), [1, 2], np.int32(3)]
)
def test_a_user_s_mask_must_be_a_bitmask(mask, monkeypatch):
    monkeypatch.setattr(Only, "mask", lambda _: mask)
    with pytest.raises(TypeError, match=r"Only.* must be an int32 bitmask"):
        ts.Sampler(stages=[Only()]).start().step(favouring(A))


def test_a_forced_token_waits_until_the_constraints_allow_it():
    thinking = ts.Thinking(THINKER, budget=0, message="!?")
    sampler = ts.Sampler(stages=[thinking, Only([A, B], [A, B])])
    assert written(sampler, "abc") == "ab</think><end>"
    generation = ts.Sampler(thinking=thinking).start([START])
    assert generation.step(favouring(A), mask=of_ids([A, END], 10)) == END


def test_an_end_that_the_row_lacks_is_not_forced():
    thinking = ts.Thinking(THINKER, budget=0)
    assert ts.Sampler(thinking=thinking).start([START]).step(favouring(A)[:END]) == A
    assert ts.Sampler(thinking=thinking, vocab_size=END).start([START]).step(favouring(A)) == A


def test_a_forced_token_goes_before_the_phrases():
    thinking = ts.Thinking(THINKER, budget=1, message="no")
    sampler = ts.Sampler(stages=[ts.BannedPhrases(["no"], THINKER), thinking])
    assert written(sampler, "abc") == "ano</think><end>"


def test_a_grammar_s_text_stays_valid():
    controls = [
        ts.Thinking(THINKER, budget=2, message="!"),
        ts.BannedPhrases(["ab", "c"], THINKER),
        ts.RepetitionLimit(2, [EOS]),
    ]
    grammar = Grammar.regex("ab[cd]x{4,}", THINKER, thinking=True)
    generation = run(ts.Sampler(stages=controls), "hmm", "abdxxxxxxx", grammar=grammar)
    assert THINKER.decode(generation.tokens) == "hm!</think>abdxxxx<end>"
    assert (generation.finished, generation.looped) == (True, ("answer",))
    generation.rewind(6)
    assert generation.step(favouring(C)) == ord("d")


def test_a_grammar_s_markers_give_the_phases_where_there_is_no_thinking():
    grammar = Grammar.regex("x", THINKER, thinking=True)
    generation = run(ts.Sampler(stages=[ts.RepetitionLimit(3, [EOS])]), "aaaaa", grammar=grammar)
    assert (generation.tokens, generation.looped) == ([A, A, A, END, ord("x"), EOS], ("thinking",))


def test_end_tokens_that_pad_a_text_are_no_loop():
    generation = ts.Sampler(stages=[ts.RepetitionLimit(2, [EOS])]).start()
    generation.append([A, EOS, EOS, EOS])
    assert generation.looped == ()


def test_a_sampler_lists_its_controls_and_ours_are_no_grammars():
    limit, own = ts.RepetitionLimit(2, [EOS]), Only()
    assert ts.Sampler(stages=[limit, ts.TopK(3), own, print]).controls == (limit, own)
    with pytest.raises(TypeError, match="grammar must be a Grammar, but is RepetitionLimit"):
        ts.Sampler().start(grammar=limit)


def test_a_user_s_control_is_refused_in_the_thought_s_sampler():
    with pytest.raises(ValueError, match="outer sampler"):
        ts.Thinking(THINKER, sampler=ts.Sampler(stages=[Only()]))


@pytest.mark.parametrize("size", [A + 1, 128])
def test_phrases_give_way_where_only_ids_beyond_the_row_are_left(size):
    sampler = ts.Sampler(stages=[ts.BannedPhrases(["a"], THINKER)], on_invalid="raise")
    assert sampler.start().step(favouring(0)[:size], mask=of_ids([A, size], 10)) == A
    every = ts.BannedPhrases(map(chr, range(size)), THINKER)
    assert sampler.replace(stages=[every]).start().step(favouring(A)[:size]) == A
