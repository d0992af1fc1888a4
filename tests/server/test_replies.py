"""The rules of a reply: where a marker counts, that no text is lost, and what a schema promises."""

import copy
import json
import random

import pytest
from mlx_lm.chat_templates.muse_spark import RESPONSE_FORMAT
from mlx_lm.tokenizer_utils import BPEStreamingDetokenizer, TokenizerWrapper
from mlx_lm.tool_parsers import muse_spark

from tests.grammar.tools import CALLS, record, tool
from tests.server.recording import HELLO
from tests.server.scripts import Read, prompt_of, read, wrapped, written
from tests.support.tiny_models import tiny_tokenizer
from tokensampler.server.model.constraints import constraint_for
from tokensampler.server.schema.bodies import ChatBody

PARAMETERS = record(text={"type": "string"})
SAY = [tool("say", PARAMETERS)]
STRICT = [tool("say", PARAMETERS, strict=True)]
HERMES = CALLS["json_tools"]
OTHERS = {
    "glm47": "<tool_call>say<arg_key>text</arg_key><arg_value>%s</arg_value></tool_call>",
    "pythonic": '<|tool_call_start|>[say(text="%s")]<|tool_call_end|>',
    "function_gemma": "<start_function_call>call:say{text:<escape>%s<escape>}<end_function_call>",
}
EVERY = CALLS | OTHERS
FORMAT = {"type": "json_schema", "json_schema": {"schema": PARAMETERS}}


def said(*texts, reasoning="", content=""):
    return Read(reasoning, content, [("say", {"text": text}) for text in texts], "tool_calls")


@pytest.mark.parametrize(
    "messages",
    [
        [{"role": "user", "content": "what is <think>?"}],
        [*HELLO, {"role": "assistant", "content": "<think>cut"}, *HELLO],
    ],
)
def test_a_marker_in_the_chat_so_far_opens_nothing(messages):
    assert read("a tag", messages=messages) == Read(content="a tag")
    text = '{"text": "a"}'
    assert read(text, messages=messages, response_format=FORMAT) == Read(content=text)


@pytest.mark.parametrize(
    ("script", "reasoning", "content"),
    [
        ("<think>a<think>b</think>c</think>", "a<think>b", "c</think>"),
        ("write <think> and </think>", "", "write <think> and </think>"),
        ("\n<think>a <</think> b ", "a <", "\n b "),
        ("<think>use <tool_call> now</think>b", "use <tool_call> now", "b"),
        ("a </tool_call> b <tool_c", "", "a </tool_call> b <tool_c"),
    ],
)
def test_a_marker_counts_only_where_it_can_be_one(script, reasoning, content):
    assert read(script, tools=SAY) == Read(reasoning, content)


def test_a_call_is_text_unless_tools_were_offered():
    call = HERMES % "a"
    assert read(call) == read(call, tools=SAY, tool_choice="none") == Read(content=call)
    taught = [{"role": "system", "content": "Call say in <tool_call> tags."}, *HELLO]
    assert read(call, messages=taught) == said("a")


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize("family", EVERY)
def test_calls_among_text_and_with_markers_inside(family, has_tokens):
    tokenizer, call = wrapped(family, has_tokens), EVERY[family]
    value = f"a{tokenizer.tool_call_end}b{tokenizer.tool_call_start}c"
    script = f"<think>x</think>so {call % value}"
    assert read(script, tokenizer, tools=SAY) == said(value, reasoning="x", content="so ")
    script = f"{call % 'a'} and {call % 'b'}."
    options = {"tools": SAY, "skip_special_tokens": True}
    assert read(script, tokenizer, **options) == said("a", "b", content=" and .")
    assert read(script, tokenizer, parallel_tool_calls=False, **options) == said("a")
    script = f"Use {tokenizer.tool_call_start} like {call % 'a'}"
    content = f"Use {tokenizer.tool_call_start} like "
    assert read(script, tokenizer, tools=SAY) == said("a", content=content)


@pytest.mark.parametrize("family", EVERY)
def test_a_call_that_is_cut_short_stays_where_it_was_written(family):
    tokenizer = wrapped(family)
    cut = EVERY[family].partition("%s")[0] + "abc"
    size = len(tokenizer.encode(cut))
    assert read(cut, tokenizer, tools=SAY, max_tokens=size) == Read("", cut, [], "length")
    assert read(f"<think>{cut}</think>b", tokenizer, tools=SAY) == Read(cut, "b")


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "say", "arguments": {"text": }}',
        '{"name": "say", "parameters": {}}',
        "[]",
        "[" * 3000,
        '{"name": "say", "arguments": {"text": NaN}}',
        "some words",
    ],
    ids=lambda body: body[-20:],
)
@pytest.mark.parametrize("family", ["json_tools", "qwen3_coder"])
def test_a_malformed_call_is_text_and_the_next_one_is_read(family, body):
    bad = f"<tool_call>{body}</tool_call>"
    assert read(bad, wrapped(family), tools=SAY) == Read(content=bad)
    assert read(bad + CALLS[family] % "a", wrapped(family), tools=SAY) == said("a", content=bad)


def test_a_call_in_the_thought_is_one_and_the_thought_goes_on():
    script = f"<think>a{HERMES % 'x'}b</think>c"
    assert (
        read(script, tools=SAY)
        == read(script, tools=STRICT)
        == said("x", reasoning="ab", content="c")
    )
    invalid = HERMES.replace('"%s"', "5")
    assert read(f"<think>{invalid}</think>c", tools=STRICT) == Read(invalid, "c")


@pytest.mark.parametrize("family", CALLS)
def test_no_text_is_lost_however_markers_and_calls_are_mixed(family):
    tokenizer, call, generator = wrapped(family), CALLS[family] % "§", random.Random(0)
    pieces = [tokenizer.tool_call_start, tokenizer.tool_call_end, call, call[:-9], *'a\n"{}é ']
    for _ in range(100):
        script = "-" + "".join(generator.choices(pieces, k=6))
        reply = read(script, tokenizer, tools=SAY)
        assert reply.content.count("§") + str(reply.calls).count("§") == script.count("§")
        assert reply.calls or reply.content == script


def test_xml_that_no_grammar_wrote_is_typed_by_the_schema():
    optional = {"anyOf": [{"type": "integer"}, {"type": "null"}]}
    tools = [tool("f", record(a=optional, b={"type": "boolean"}, c={"type": "string"}, d={}))]
    values = {"a": "5", "b": "True", "c": "x</parameter>y", "d": "1e999"}
    inside = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items())
    script = f"<tool_call>\n<function=f>\n{inside}</function>\n</tool_call>"
    (call,) = written(script, wrapped("qwen3_coder"), tools=tools)[1][0].calls
    assert call["function"]["arguments"] == '{"a": 5, "b": true, "c": "x</parameter>y", "d": 1e999}'


@pytest.mark.parametrize(
    ("stop", "reply"),
    [
        ("STOP", Read("a STOP\n", "\n\nb ")),
        ("\n", Read("a STOP\n", "")),
        ("think", Read("a STOP\n", "\n\nb STOP c")),
        ("</think>", Read("a STOP\n")),
        ("\n</think>", Read("a STOP")),
        ("</think>\n\n", Read("a STOP\n")),
    ],
)
def test_stop_strings_apply_to_the_answer_unless_they_hold_the_end_marker(stop, reply):
    assert read("<think>a STOP\n</think>\n\nb STOP c", stop=stop) == reply


@pytest.mark.parametrize(
    "fields", [{"stop": ["\n", "a,", "</think>"]}, {"stop_token_ids": [ord("a")]}]
)
def test_a_text_under_a_schema_is_ended_only_by_its_grammar(fields):
    answer = '{"text": "a,b"}'
    script = f"<think>x</think>\n\n{answer}"
    assert read(script, response_format=FORMAT, **fields) == Read("x", answer)
    assert read(script, response_format=FORMAT, tools=SAY, **fields) == Read("x", f"\n\n{answer}")
    assert read(HERMES % "a,b", tools=SAY, tool_choice="required", **fields) == said("a,b")


def test_a_stop_string_spares_a_strict_call():
    assert read(f"{HERMES % 'a,b'} so, c", tools=STRICT, stop=",") == said("a,b", content=" so")


def test_a_strict_tool_gets_valid_arguments_and_another_any():
    script = HERMES.replace('"%s"', '5"a"')
    assert read(f"so {script}", tools=STRICT) == said("a", content="so ")
    loose = HERMES.replace("say", "other").replace('"%s"', "5")
    tools = [*STRICT, tool("other", {**PARAMETERS, "not": {}})]
    assert read(loose, tools=tools).calls == [("other", {"text": 5})]


@pytest.mark.parametrize("family", ["json_tools", "pythonic"])
def test_a_strict_call_that_no_grammar_can_write_is_checked(family):
    schema = record(text={"type": "string", "not": {"const": "bad"}, "pattern": "^(?!x)"})
    fields = {"tools": [tool("say", schema, strict=True)], "tokenizer": wrapped(family)}
    assert read(EVERY[family] % "good", **fields) == said("good")
    for bad in EVERY[family] % "bad", EVERY[family] % "x", EVERY[family].replace("say", "sing"):
        assert read(bad, **fields) == Read(content=bad)


@pytest.mark.parametrize("family", ["qwen3_coder", "gemma4", "mistral"])
def test_a_required_call_in_each_format(family):
    fields = {"tools": SAY, "tool_choice": "required", "skip_special_tokens": True}
    assert read("no" + CALLS[family] % "é", wrapped(family), **fields) == said("é")


def test_max_digits():
    script, schema = '{"n": 123456}', record(n={"type": "integer"})
    assert json.loads(read(script, json_schema=schema, max_digits=3).content) == {"n": 123}


def test_a_grammar_is_reused_by_the_next_request():
    bodies = [ChatBody.read({"messages": HELLO, "tools": copy.deepcopy(STRICT)}) for _ in range(2)]
    first, second = (constraint_for(body, wrapped("gemma4")).grammar for body in bodies)
    assert first is second


def test_a_completion_continues_its_prompt():
    assert read(" a ", prompt="x") == Read(content=" a ")
    assert read("a</think>b", prompt="<think>") == Read(content="a</think>b")


def test_the_tokens_of_the_thought_are_counted_without_its_markers():
    text, _ = written("<think>é<</think>abc", wrapped("json_tools"))
    assert (text.reasoning_tokens, text.count) == (3, 9)


def test_a_model_whose_parts_are_messages():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<|start|>", "<|message|>", "<|eom|>"], special_tokens=True)
    tokenizer = TokenizerWrapper(
        tokenizer,
        BPEStreamingDetokenizer,
        tool_parser=muse_spark.parse_tool_call,
        tool_call_start=muse_spark.tool_call_start,
        tool_call_end=muse_spark.tool_call_end,
        response_format=RESPONSE_FORMAT,
    )
    invoke = '<atem:invoke name="say"><atem:parameter name="text">a</atem:parameter></atem:invoke>'
    script = (
        "to=self<|message|>x<|eom|><|start|>assistant to=user<|message|>y<|eom|><|start|>assistant"
        f" to=say<|message|><atem:function_calls>{invoke}</atem:function_calls>"
    )
    assert read(script, tokenizer, tools=SAY) == said("a", reasoning="x", content="y")


def rendered(template, messages=HELLO, **fields):
    fields["chat_template_kwargs"] = {"chat_template": template, **fields.pop("kwargs", {})}
    body, tokenizer = ChatBody.read({"messages": messages, **fields}), wrapped("json_tools")
    return tokenizer.decode(prompt_of(body, tokenizer).ids)


def test_the_template_gets_the_effort_unless_it_refuses_it():
    template = (
        "{{ raise_exception('no') if reasoning_effort == 'odd' }}"
        "{{ enable_thinking }} {{ reasoning_effort }}"
    )
    assert rendered(template) == "True "
    assert rendered(template, reasoning_effort="low") == "True low"
    assert rendered(template, reasoning_effort="none") == "False none"
    assert rendered(template, enable_thinking=False) == "False "
    assert rendered(template, enable_thinking=False, kwargs={"enable_thinking": True}) == "True "
    assert rendered(template, reasoning_effort="odd") == rendered(template, reasoning_effort=[])


def test_a_developer_s_message_reaches_a_template_that_lacks_the_role():
    def template(roles, refuses="nobody"):
        return (
            f"{{% for m in messages %}}{{{{ raise_exception('no') if m.role == '{refuses}' }}}}"
            f"{{% if m.role in {roles} %}}{{{{ m.role[0] }}}}:{{{{ m.content }}}} {{% endif %}}"
            "{% endfor %}"
        )

    order = {"role": "developer", "content": [{"type": "text", "text": "b"}]}
    chat = [{"role": "system", "content": "a"}, order, *HELLO]
    assert rendered(template(["system", "developer", "user"]), chat) == "s:a d:b u:hello "
    assert rendered(template(["system", "user"]), chat) == "s:a\n\nb u:hello "
    assert rendered(template(["system", "user"], "developer"), chat) == "s:a\n\nb u:hello "
    assert rendered(template(["user"], "system"), chat[1:]) == "u:hello "
