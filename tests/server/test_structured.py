"""response_format and tool_choice."""

import json
import re
import sys

import jsonschema
import openai
import pydantic
import pytest
from mlx_lm.tokenizer_utils import TokenizerWrapper
from mlx_lm.tool_parsers import mistral, pythonic

from tests.server.models import CALL, THINK, A
from tests.server.recording import HELLO, TOOLS
from tests.support.tiny_models import EOS, tiny_tokenizer
from tokensampler.server.model.constraints import constraint_for
from tokensampler.server.schema.bodies import ChatBody
from tokensampler.server.schema.fields import FieldError

SCHEMA = {
    "type": "object",
    "properties": {"n": {"enum": [1, 2, 3]}, "s": {"type": "string", "maxLength": 4}},
    "required": ["n", "s"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
UNIT = {
    "properties": {"description": {"$ref": "#/$defs/unit", "description": "Which: (a) or (b)"}},
    "required": ["description"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["C", "F"]}},
}
OFFERED = [
    {"type": "function", "function": {"name": "convert", "parameters": UNIT}},
    {"type": "function", "function": {"name": "clock"}},
]
AGENT = {"model": "@agent", "temperature": 1, "max_tokens": 400}


def message_of(client, stream, **fields):
    """The content, the calls as (name, arguments) and the reason for finishing."""
    answer = client.chat(stream=stream, **fields)
    choices = [chunk.choices[0] for chunk in (answer if stream else [answer])]
    parts = [choice.delta if stream else choice.message for choice in choices]
    calls = [call for part in parts for call in part.tool_calls or ()]
    assert not stream or [call.index for call in calls] == list(range(len(calls)))
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
    return "".join(part.content or "" for part in parts), calls, choices[-1].finish_reason


def test_a_random_model_follows_a_schema_in_every_loop_and_spelling(client):
    fields = {"temperature": 1, "seed": 1, "n": 6}
    texts = [c.message.content for c in client.chat(response_format=FORMAT, **fields).choices]
    assert len(set(texts)) == 6
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)
    for other in (
        {"json_schema": SCHEMA},
        {"guided_json": json.dumps(SCHEMA)},
        {"structured_outputs": {"json": SCHEMA, "regex": None}},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"response_format": FORMAT, "draft_model": "@drafter"},
    ):
        assert [c.message.content for c in client.chat(**other, **fields).choices] == texts


def test_the_client_parses_a_pydantic_model(client):
    class Verdict(pydantic.BaseModel):
        sure: bool

    answer = client.openai.chat.completions.parse(
        model="default_model", messages=HELLO, response_format=Verdict
    )
    assert isinstance(answer.choices[0].message.parsed, Verdict)


def test_patterns_and_choices(client):
    fields = {"temperature": 1, "seed": 2}
    assert re.fullmatch(r" [0-9]{3} ", client.text(guided_regex=r" [0-9]{3} ", **fields))
    assert client.text(structured_outputs={"choice": ["yes", "no"]}, **fields) in ("yes", "no")
    assert client.text(guided_choice=["a"], min_tokens=3, **fields) == "a"
    cut = client.complete(guided_regex="a{9}", max_tokens=3).choices[0]
    assert (cut.text, cut.finish_reason) == ("aaa", "length")


@pytest.mark.parametrize("opened", [False, True])
def test_json_after_thinking(client, opened):
    fields = {"chat_template_kwargs": {"open_thinking": opened}, "seed": 1, **AGENT}
    choice = client.chat(response_format={"type": "json_object"}, **fields).choices[0]
    assert set(choice.message.reasoning) <= set("xy")
    assert isinstance(json.loads(choice.message.content), dict)
    assert choice.finish_reason == "stop"


def test_a_marker_inside_a_grammar_s_text_is_text(client):
    text = '"<think> and <tool_call>"'
    lark = "start: " + " ".join(f"<[{byte}]>" for byte in text.encode())
    assert message_of(client, True, structured_outputs={"lark": lark}, **AGENT)[0] == text


def test_a_grammar_that_the_settings_contradict_fails(client):
    with pytest.raises(openai.BadRequestError, match="at token 1"):
        client.text(guided_regex="ba", banned_tokens=[A])


@pytest.mark.parametrize("stream", [False, True])
def test_a_required_call(client, stream):
    names = set()
    for seed in range(6):
        fields = {"tools": OFFERED, "seed": seed, "logit_bias": {EOS: 1}, **AGENT}
        content, calls, reason = message_of(client, stream, tool_choice="required", **fields)
        assert (content.strip(), reason) == ("", "tool_calls")
        assert calls
        for name, arguments in calls:
            jsonschema.validate(arguments, UNIT if name == "convert" else {"const": {}})
            names.add(name)
    assert names == {"convert", "clock"}


def test_a_named_call(client):
    named = {"type": "function", "function": {"name": "clock"}}
    subset = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    for seed in range(3):
        fields = {"tools": OFFERED, "seed": seed, **AGENT}
        assert message_of(client, False, tool_choice=named, **fields)[1] == [("clock", {})]
        calls = message_of(client, False, tool_choice=subset, **fields)[1]
        assert {name for name, _ in calls} == {"clock"}


def test_no_call_and_one_call(client):
    fields = {"tools": TOOLS, "seed": 3, **AGENT}
    assert len(message_of(client, False, **fields)[1]) > 1
    _, calls, reason = message_of(client, False, parallel_tool_calls=False, **fields)
    assert (len(calls), reason) == (1, "tool_calls")
    content, calls, reason = message_of(client, False, tool_choice="none", **fields)
    assert (content[0], calls, reason) == ("a", [], "stop")


def test_a_format_leaves_the_model_free_to_call_a_tool(client):
    fields = {"tools": OFFERED, "response_format": FORMAT, "seed": 1, **AGENT}
    assert message_of(client, False, logit_bias={CALL: 9, EOS: 20}, **fields)[2] == "tool_calls"
    content, calls, _ = message_of(client, False, banned_tokens=[CALL], **fields)
    jsonschema.validate(json.loads(content), SCHEMA)
    assert calls == []


def test_a_call_that_cannot_be_read_is_text(client):
    fields = {"allowed_tokens": [CALL, THINK + 3, ord("1"), EOS], "no_repeat_ngram_size": 1}
    fields |= {"logit_bias": {CALL: 300, ord("1"): 200, THINK + 3: 100}}
    answer = message_of(client, False, tools=TOOLS, **fields, **AGENT)
    assert answer == ("<tool_call>1</tool_call>", [], "stop")


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "structural_tag"}},
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "no"}}}},
        {"json_schema": SCHEMA, "response_format": FORMAT},
        {"json_schema": "{"},
        {"guided_regex": "("},
        {"guided_choice": []},
        {"structured_outputs": {"grammar": "root ::= a"}},
        {"structured_outputs": {"regex": 1}},
        {"tool_choice": "required"},
        {"tool_choice": "required", "tools": OFFERED},  # this model has no format for calls
        {"tool_choice": {"function": {"name": "other"}}, "tools": OFFERED, "model": "@agent"},
        {"tool_choice": {"type": "custom"}, "tools": OFFERED, "model": "@agent"},
    ],
)
def test_a_400_names_the_field(client, fields):
    assert client.refusal({**fields, "messages": HELLO}).param == next(iter(fields))


def required(parser):
    markers = {"tool_call_start": parser.tool_call_start, "tool_call_end": parser.tool_call_end}
    tokenizer = TokenizerWrapper(tiny_tokenizer(), tool_parser=parser.parse_tool_call, **markers)
    body = ChatBody.read({"messages": HELLO, "tools": OFFERED, "tool_choice": "required"})
    return constraint_for(body, tokenizer).grammar.matcher([])


def test_other_formats_of_calls():
    matcher, call = required(mistral), '{"name": "clock", "arguments": {}}'
    matcher.append([*f"[TOOL_CALLS][{call}, {call}]".encode(), EOS])
    assert matcher.finished
    with pytest.raises(FieldError, match=r"tool_choice .* is pythonic, which is none of"):
        required(pythonic)


def test_without_the_grammar_extra_a_request_is_told_of_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    for name in [name for name in sys.modules if name.startswith("tokensampler.grammar")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(FieldError, match=r"tool_choice .*tokensampler\[grammar\]"):
        required(mistral)
