import json
import pickle

import numpy as np
import pytest

import tokensampler as ts
from tests.controls.scripts import OPEN, SIZE, THINKER, favouring, run, written
from tests.controls.vocabularies import END, START, encoded, with_tokens
from tests.support.tiny_models import EOS
from tokensampler.grammar import Grammar


def budgeted(budget, *stages, tokenizer=THINKER, **options):
    return ts.Sampler(stages=stages, thinking=ts.Thinking(tokenizer, budget=budget, **options))


def test_the_message_and_the_end_follow_the_budget():
    sampler = budgeted(3, message=" So:")
    assert written(sampler, "abcdef", "yes") == "abc So:</think>yes<end>"
    assert written(sampler, "\n<think>abcdef", "y", prompt="hi") == "\n<think>abc So:</think>y<end>"
    assert written(sampler, "abcdef", prompt=OPEN + "long ago") == "abc So:</think><end>"
    assert written(sampler, "ab</think>", "yes") == "ab</think>yes<end>"
    assert written(budgeted(0), "abc", "yes") == "</think>yes<end>"
    assert written(budgeted(None), "abcdef</think>") == "abcdef</think><end>"


def test_a_marker_in_the_question_or_in_the_answer_is_text():
    prompt, answer = "user: what is <think>?\nassistant:", "It is <think>, a tag."
    generation = run(budgeted(2), "", answer, prompt)
    assert (THINKER.decode(generation.tokens), generation.phase) == (answer + "<end>", "answer")


@pytest.mark.parametrize(
    ("budget", "kept"), [(1, "a"), (2, "aé"), (3, "aé"), (4, "aé😀"), (7, "aé😀")]
)
def test_a_character_is_finished(budget, kept):
    assert written(budgeted(budget, message="é"), "aé😀b") == kept + "é</think><end>"


def test_a_call_is_finished_and_no_other_begun():
    call = '<tool_call>{"a": "</tool_call>é"}</tool_call>'
    assert written(budgeted(4), f"hm{call}{call}") == f"hm{call}</think><end>"


@pytest.mark.parametrize(
    ("tokens", "thought", "call"),
    [
        (
            ["<|end|>", "<|channel|>", "<|call|>"],
            "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>commentary",
            " to=f<|message|>",
        ),
        (
            ["<|eom|>"],
            "to=self<|message|><atem:function_calls>?<|eom|><|start|>assistant to=f"
            "<|message|><atem:function_calls>",
            "",
        ),
    ],
    ids=["gpt-oss", "Muse"],
)
def test_a_call_in_a_message_of_its_own_ends_the_thought(tokens, thought, call):
    tokenizer = with_tokens(special=["<|start|>", "<|message|>", *tokens])
    sampler, call = budgeted(70, tokenizer=tokenizer), call + "a" * 600
    text = written(sampler, thought, call, "<|start|>assistant", limit=800, tokenizer=tokenizer)
    assert text == f"{thought}{call}<end>"


def test_under_a_grammar_a_call_does_not_escape_the_budget():
    """Such a grammar begins only at the answer's message, so the budget has to lead there."""
    special = ["<|start|>", "<|message|>", "<|end|>", "<|channel|>"]
    tokenizer, thought = with_tokens(special=special), "<|channel|>analysis<|message|>"
    grammar = Grammar.choice(["yes"], tokenizer, thinking=True)
    call = "<|end|><|start|>assistant<|channel|>commentary" + "a" * 600
    options = {"tokenizer": tokenizer, "grammar": grammar, "limit": 700}
    text = written(budgeted(40, tokenizer=tokenizer), call, "", thought, **options)
    assert text.endswith("<|channel|>final<|message|>yes<end>")


def test_what_never_ends_does_not_defeat_the_budget():
    endless = run(budgeted(4), "<tool_call>" + "a" * 600, limit=600)
    assert endless.tokens.index(END) == 4 + 512
    assert run(budgeted(4), [0xE6] * 50).tokens.index(END) == 17


def test_an_end_marker_that_has_begun_is_finished():
    assert written(budgeted(3, markers=("<t>", "</t>")), "a</x", prompt="<t>") == "a</t><end>"
    tokenizer = with_tokens(special=["<|start|>", "<|message|>", "<|end|>", "<|channel|>"])
    start, rest = "<|channel|>analysis<|message|>", "<|start|>assistant<|channel|>final<|message|>"
    sampler = budgeted(3, message="!", tokenizer=tokenizer)
    for thought, kept in ("abcd", "abc!<|end|>"), ("ab<|end|>", "ab<|end|>"):
        text = written(sampler, start + thought, "y", "<|start|>assistant", tokenizer=tokenizer)
        assert text == f"{start}{kept}{rest}y<end>"


@pytest.mark.parametrize("markers", [([START], [END]), ([1, 2], [3, 3, 4]), ([1, 3], [3, 4])])
@pytest.mark.parametrize("last", [ts.TopP(0.9), ts.Mirostat(2, 0.5)])
@pytest.mark.parametrize("budget", [0, 1, 9])
def test_a_clean_cut_is_thinking_budget_s(markers, last, budget):
    start, end = markers
    older = ts.ThinkingBudget(budget, start=start, end=end)
    newer = ts.Thinking(THINKER, budget=budget, markers=markers)
    rows = np.random.default_rng(budget).normal(size=(30, SIZE)).astype(np.float32)
    rows[:, 128:] = rows[:, 1] = -np.inf
    rows[:, 3] += 3
    for seed in range(5):
        texts = []
        for stage in older, newer:
            sampler = ts.Sampler(stages=[ts.PresencePenalty(1), stage, last], seed=seed)
            generation = sampler.start([9, *start, *[9] * (seed % 2)])
            draws = [generation.draw(row, logprobs=0) for row in rows]
            texts.append([(draw.token, draw.logprob, draw.state) for draw in draws])
        assert texts[0] == texts[1]


def test_a_forced_token_is_certain_whatever_the_scores_and_the_chain_say():
    generation = budgeted(0, ts.BannedTokens([END]), ts.TopK(1)).start([START])
    scores = favouring(5)
    scores[END] = -np.inf
    draw = generation.draw(scores, logprobs=1, probs=True)
    assert (draw.token, draw.logprob, draw.probs[END]) == (END, 0, 1)


def test_the_answer_can_copy_a_number_from_the_thought():
    dry, number = ts.DRY(20, allowed_length=2), "31415926"
    script = f"so {number}</think>", f"={number}"
    assert written(budgeted(None, dry), *script, limit=30).count(number) == 1
    inner = ts.Sampler(stages=[dry])
    assert written(budgeted(None, dry, sampler=inner), *script) == "".join(script) + "<end>"


def test_each_chain_draws_its_phase_on_the_request_s_seed():
    inner = ts.Sampler(temperature=2, presence_penalty=1, seed=99)
    outer = ts.Sampler(temperature=0.7, presence_penalty=3)
    sampler = outer.replace(thinking=ts.Thinking(THINKER, budget=8, sampler=inner))
    rows = np.random.default_rng(0).normal(size=(20, SIZE)).astype(np.float32)
    rows[:, 12:] = -np.inf
    generation, text = sampler.start([5, START, 6], seed=4), [5, START, 6]
    for position, row in enumerate(rows):
        chain, seen = (inner, text) if position < 8 else (outer, [5, *text[12:]])
        wanted = chain.draw(row, seed=4, position=position, tokens=seen).token
        text.append(int(generation.step(row)))
        assert text[-1] == (END if position == 8 else wanted)


def test_each_chain_keeps_its_own_memory():
    alone = ts.Sampler(stages=[ts.Mirostat(3, 0.5)])
    thinking = ts.Thinking(THINKER, budget=5, sampler=ts.Sampler(stages=[ts.Mirostat(1, 0.9)]))
    generation = ts.Sampler(stages=alone.stages, thinking=thinking).start([START], seed=1)
    rows = np.random.default_rng(0).normal(size=(30, SIZE)).astype(np.float32)
    rows[:, 128:] = -np.inf
    fresh = alone.start(seed=1)
    fresh.append([generation.step(row) for row in rows[:6]])
    assert [generation.step(row) for row in rows[6:]] == [fresh.step(row) for row in rows[6:]]


def test_the_outer_controls_hold_in_both_phases_and_the_inner_only_in_the_thought():
    inner = ts.Sampler(stages=[ts.BannedPhrases(["x"], THINKER)])
    thinking = ts.Thinking(THINKER, sampler=inner)
    stages = [ts.BannedPhrases(["y"], THINKER)]
    generation = ts.Sampler(stages=stages, thinking=thinking, vocab_size=260).start([START])
    for phase, wanted in ("thinking", b"xy"), ("answer", b"y"):
        assert generation.phase == phase
        probs = generation.draw(favouring(END, 5) * 2, probs=True).probs
        assert np.flatnonzero(probs == 0).tolist() == [
            *sorted(wanted.upper() + wanted),
            *range(260, SIZE),
        ]
        generation.rewind(1)
        generation.append(END)


def test_a_loop_ends_the_thought_and_then_the_answer():
    sampler = budgeted(None, ts.RepetitionLimit(3, [EOS]), message="!")
    generation = run(sampler, "so " + "ab" * 9, "ab" * 9)
    assert THINKER.decode(generation.tokens) == "so ababab!</think>ababab<end>"
    assert generation.looped == pickle.loads(pickle.dumps(generation)).looped
    assert generation.looped == ("thinking", "answer")
    generation.rewind(1)
    assert generation.looped == ("thinking",)
    assert run(sampler, "abab</think>", "abab", prompt=OPEN + "abab").looped == ()


def test_a_loop_is_not_ended_inside_a_character():
    sampler = budgeted(None, ts.RepetitionLimit(2, [EOS]))  # "é" and "©" end in the same byte
    assert written(sampler, "©ééé", "©ééé") == "©éé</think>©éé<end>"


def test_it_is_a_value():
    inner = ts.Sampler(top_k=3)
    thinking = ts.Thinking(THINKER, budget=5, message="é", markers=("<t>", np.array([3, 4])))
    assert repr(thinking) == "Thinking(budget=5, message='é', markers=('<t>', (3, 4)))"
    assert repr(ts.Thinking(THINKER, budget=0)) == "Thinking(budget=0)"
    assert len({thinking, pickle.loads(pickle.dumps(thinking))}) == 1
    assert b"transformers" not in pickle.dumps(thinking)
    data = json.loads(json.dumps(thinking.as_data()))
    assert ts.Thinking.from_data(data, THINKER) == thinking
    assert ts.Thinking.from_data(data, None, sampler=inner).sampler is inner
    with pytest.raises(AttributeError):
        thinking.budget = 6


@pytest.mark.parametrize(
    "wrong",
    [
        *({"budget": value} for value in (-1, 1.5, True, "3", [1, 2])),
        *({"message": value} for value in (None, [1], "a" * 5000, "\ud800")),
        *({"sampler": value} for value in (ts.TopK(3), ts.Sampler, print)),
        {"markers": "<think>"},
    ],
)
def test_a_bad_argument_is_refused_by_name(wrong):
    with pytest.raises((TypeError, ValueError), match=f"Thinking's {next(iter(wrong))}"):
        ts.Thinking(THINKER, **wrong)


def test_there_is_one_thinking_and_it_needs_markers():
    with pytest.raises(ValueError, match=r"found no markers.*markers=\(start, end\)"):
        ts.Thinking(with_tokens())
    with pytest.raises(ValueError, match="must have no thinking"):
        ts.Thinking(THINKER, sampler=budgeted(3))
    with pytest.raises(ValueError, match=r"(?i)thinking"):
        budgeted(3, ts.Thinking(THINKER, budget=4)).start(encoded(THINKER, OPEN))
