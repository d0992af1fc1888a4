import json

import jsonschema
import mlx.core as mx
import pytest

import tokensampler as ts
from tests.grammar.texts import PERSON
from tests.mlx_lm.loops import PROMPT, expected, responses, streamed
from tests.support.tiny_models import EOS
from tests.support.versions import is_older
from tokensampler.grammar import Grammar
from tokensampler.mlx_lm import batch_generate, generation_kwargs

IS_OLDER = is_older("mlx-lm", (0, 32))
LONG = 80


@pytest.fixture(scope="module")
def person(lm):
    return Grammar.json_schema(PERSON, lm[1])


def constrained(model, sampler, grammar, prompt=PROMPT, **keys):
    """The plainest loop: the pure draw, with the matcher's mask."""
    matcher, tokens = grammar.matcher(prompt), []
    while not matcher.finished:
        text = prompt + tokens
        keys |= {"position": len(tokens), "tokens": text, "mask": matcher.mask()}
        tokens.append(sampler.draw(model(mx.array([text]))[:, -1], **keys).token.item())
        matcher.append(tokens[-1:])
    return tokens[:-1]


@pytest.mark.parametrize("seed", range(3))
def test_drafts_batches_and_resuming_do_not_change_the_text(lm, draft, person, seed):
    sampler = ts.Sampler(top_p=0.9, repetition_penalty=1.3, seed=seed)
    wanted = constrained(lm[0], sampler, person)
    jsonschema.validate(json.loads(bytes(wanted)), PERSON)
    assert streamed(lm, length=LONG, **generation_kwargs(sampler, grammar=person)) == wanted
    for drafted in (1, 4) if IS_OLDER else (0, 1, 4):
        kwargs = generation_kwargs(sampler, prompt=PROMPT, grammar=person)
        assert (
            streamed(lm, PROMPT, LONG, draft_model=draft, num_draft_tokens=drafted, **kwargs)
            == wanted
        )
        assert kwargs["sampler"].finished
    prompt = PROMPT if IS_OLDER else None  # which hides the prompt from the penalty
    kwargs = generation_kwargs(sampler, prompt=prompt, generated=wanted[:11], grammar=person)
    assert streamed(lm, PROMPT + wanted[:11], LONG, **kwargs) == wanted[11:]

    grammars = [None, person, Grammar.choice(["only"], lm[1])]
    options = {"grammar": grammars, "seeds": [seed] * 3, "return_token_ids": True}
    result = batch_generate(*lm, [PROMPT] * 3, sampler, max_tokens=[5, LONG, LONG], **options)
    assert result.token_ids == [expected(lm[0], sampler, length=5), wanted, list(b"only")]


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "gemma4"])
def test_a_tool_call_is_the_same_under_drafts_and_in_a_batch(lm, draft, name):
    parameters = {**PERSON, "properties": {"age": PERSON["properties"]["age"]}, "required": ["age"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    grammar = Grammar.tools(tools, lm[1], required=True, parallel=False, format=name)
    sampler, length = ts.Sampler(seed=1), 2 * LONG
    kwargs = generation_kwargs(sampler, prompt=PROMPT, grammar=grammar)
    drafted = streamed(lm, PROMPT, length, draft_model=draft, num_draft_tokens=3, **kwargs)
    jsonschema.validate(grammar.read(drafted).calls[0].arguments, parameters)
    options = {"grammar": grammar, "seeds": [1], "max_tokens": length, "return_token_ids": True}
    assert batch_generate(*lm, [PROMPT], sampler, **options).token_ids == [drafted]


def test_a_text_that_was_cut_short_is_told_from_a_finished_one(lm):
    grammar, sampler = Grammar.choice(["whole"], lm[1]), ts.Sampler()
    for length, reason in (3, "length"), (6, "stop"):
        kwargs = generation_kwargs(sampler, grammar=grammar)
        assert responses(lm, length=length, **kwargs)[-1].finish_reason == reason
        assert kwargs["sampler"].finished == (reason == "stop")
    result = batch_generate(*lm, [PROMPT] * 2, sampler, grammar=grammar, max_tokens=[3, 6])
    assert (result.texts, result.finish_reasons) == (["who", "whole"], ["length", "stop"])


def test_a_request_with_nothing_left_fails_and_writes_no_token_0(lm):
    sampler = ts.Sampler(banned_tokens=[ord("c")], on_invalid="ignore")
    dead, alive = (Grammar.choice([text], lm[1]) for text in ("abc", "abde"))
    with pytest.raises(ts.InvalidScoresError, match="grammar"):
        streamed(lm, **generation_kwargs(sampler, grammar=dead))
    with pytest.raises(ts.InvalidScoresError, match=r"prompt 1 failed.*grammar") as caught:
        batch_generate(*lm, [PROMPT] * 2, sampler, grammar=[alive, dead])
    assert caught.value.result.texts == ["abde", "ab"]


def test_the_draw_past_the_end_cannot_fail(lm, draft):
    grammar, sampler = Grammar.choice(["xyz"], lm[1]), ts.Sampler(no_repeat_ngram_size=1)
    for draft_model in None, draft:
        kwargs = generation_kwargs(sampler, prompt=[1, 2], grammar=grammar)
        assert streamed(lm, [1, 2], draft_model=draft_model, **kwargs) == list(b"xyz")
    assert batch_generate(*lm, [[1, 2]], sampler, grammar=grammar).texts == ["xyz"]


def test_a_minimum_length_gives_way_to_a_finished_grammar(lm):
    sampler, grammar = ts.Sampler(min_tokens=3, end_tokens=[EOS]), Grammar.choice(["a"], lm[1])
    got = responses(lm, **generation_kwargs(sampler, grammar=grammar))
    assert [response.token for response in got] == [ord("a"), EOS]


def test_the_answer_follows_thinking_that_the_prompt_opened(lm, draft):
    grammar, prompt = Grammar.choice(["yes"], lm[1], thinking=("<", ">")), list(b"hm <")
    budget = ts.ThinkingBudget(5, start=list(b"<"), end=list(b">"))
    sampler = ts.Sampler(stages=[budget], seed=1)
    got = streamed(lm, prompt, **generation_kwargs(sampler, grammar=grammar))
    assert bytes(got[5:]) == b">yes"
    kwargs = generation_kwargs(sampler, prompt=prompt, grammar=grammar)
    assert streamed(lm, prompt, draft_model=draft, **kwargs) == got
    kwargs = generation_kwargs(sampler, generated=got[:2], grammar=grammar)
    assert streamed(lm, prompt + got[:2], **kwargs) == got[2:]
    with pytest.warns(UserWarning, match="prompt=ids"):
        kwargs = generation_kwargs(ts.Sampler(), grammar=grammar)
        streamed(lm, list(b"<hm"), 2, draft_model=draft, **kwargs)


def test_bad_grammars(lm, person):
    with pytest.raises(TypeError, match="grammar must be"):
        generation_kwargs(ts.Sampler(), grammar=PERSON)
    for grammar, message in [
        ([person], "grammar must hold one item"),
        ("[a-z]+", "grammar must be"),
        (Grammar.regex("a", lm[1], end_tokens=10), "add_eos_token"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            batch_generate(*lm, [PROMPT] * 2, ts.Sampler(), grammar=grammar)
