"""Grammar.tools, and the reader of its replies."""

import importlib
import json
import pickle
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from mlx_lm.tokenizer_utils import TokenizerWrapper, _infer_tool_parser

import tokensampler as ts
from tests.grammar.texts import allowed
from tests.grammar.tools import (
    CALLS,
    FAMILIES,
    QUOTE,
    TOOLS,
    Plain,
    Unit,
    record,
    tokenizer_for,
    tool,
)
from tests.support.tiny_models import EOS, tiny_tokenizer
from tokensampler.grammar import Grammar
from tokensampler.replies.formats import FORMATS, format_name

THINK, END_THINK = 257, 258
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
TEXT = {"type": "string"}
SAY = [tool("say", record(text=TEXT))]
OWN_NOTATIONS = pytest.mark.parametrize("family", ["qwen3_coder", "gemma4"])


def encoded(tokenizer, text, value=None):
    """A value is spelled in bytes, and the rest in the tokenizer's own way."""
    pieces = [tokenizer.encode(piece) for piece in text.split("%s")]
    return pieces[0] if value is None else [*pieces[0], *value.encode(), *pieces[1]]


def takes(grammar, ids, prompt=()):
    """Whether the matcher takes the text. It must take each token that its mask allows."""
    matcher = grammar.matcher(prompt)
    for token in [*ids, EOS]:
        is_allowed = token in allowed(matcher)
        try:
            matcher.append([token])
        except ValueError:
            assert not is_allowed
            return False
    return matcher.finished


def random_reply(grammar, tokenizer, form, seed):
    """It leans to what closes a value, and now and then tries to spell a marker."""
    generator, matcher, ids = np.random.default_rng(seed), grammar.matcher(), []
    weights = np.ones(len(tokenizer))
    weights[128:256], weights[list(b'"}],\n')], weights[256:], weights[THINK] = 0.05, 12, 8, 0
    wishes = [form.start, form.end, "\n</parameter>\n", "</parameter>", QUOTE, "null"]
    wish = []
    while not matcher.finished and len(ids) < 1500:
        choices = allowed(matcher)
        if not wish and generator.random() < 0.3:
            text = wishes[generator.integers(len(wishes))]
            wish = tokenizer.encode(text) if generator.random() < 0.5 else list(text.encode())
        if not wish or wish[0] not in choices:
            wish = [int(generator.choice(choices, p=weights[choices] / weights[choices].sum()))]
        ids.append(wish.pop(0))
        matcher.append(ids[-1:])
    return ids if matcher.finished else None


def is_a_known_mistake(family, name, arguments):
    """Those of mlx-lm's parsers that the grammar reference lists."""
    if family == "qwen3_coder":
        return name in ("pets", "tree") or "null" in map(str.lower, map(str, arguments.values()))
    return family == "glm47" and name in ("pets", "tree")


@pytest.mark.parametrize("has_tokens", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", FAMILIES)
def test_random_replies_hold_valid_calls_that_mlx_lm_reads_alike(family, has_tokens):
    tokenizer, form = tokenizer_for(family, has_tokens), FORMATS[family]
    parser = importlib.import_module(f"mlx_lm.tool_parsers.{family.removesuffix('_args')}")
    one = Grammar.tools(TOOLS, tokenizer, required=True, parallel=False)
    free = Grammar.tools(TOOLS, tokenizer)
    names, compared = set(), 0
    for seed in range(40):
        grammar = free if seed % 3 == 0 else one
        if (ids := random_reply(grammar, tokenizer, form, seed)) is None:
            continue
        reply, text = grammar.read(ids), tokenizer.decode(ids[:-1])
        assert form.start not in reply.content, text
        for name, arguments, _ in reply.calls:
            schema = SCHEMAS[name] or {"const": {}}
            jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker())
            names.add(name)
        if grammar is one:
            ((name, arguments, _),) = reply.calls
            assert not reply.content.strip()
            if not is_a_known_mistake(family, name, arguments):
                body = text.strip().removeprefix(form.start).removesuffix(form.end)
                tools = [tool(name, SCHEMAS[name] or {})]
                assert parser.parse_tool_call(body, tools) == {"name": name, "arguments": arguments}
                compared += 1
    assert names == set(SCHEMAS)
    assert compared >= 8


@pytest.mark.parametrize("family", FAMILIES)
def test_the_format_is_the_one_that_mlx_lm_finds(family):
    tokenizer = tokenizer_for(family)
    assert format_name(tokenizer) == family
    assert _infer_tool_parser(tokenizer) == family.removesuffix("_args")


def test_a_format_by_name_or_by_the_parser_of_a_checkpoint():
    from mlx_lm.tool_parsers import pythonic, qwen3_coder

    tokenizer = tiny_tokenizer()
    call = encoded(tokenizer, CALLS["qwen3_coder"], "a")
    assert takes(Grammar.tools(SAY, tokenizer, required=True, format="qwen3_coder"), call)
    wrapper = TokenizerWrapper(tokenizer, tool_parser=qwen3_coder.parse_tool_call)
    assert takes(Grammar.tools(SAY, wrapper, required=True), call)
    with pytest.raises(ValueError, match="format of tool calls is pythonic, which is none of"):
        Grammar.tools(SAY, TokenizerWrapper(tokenizer, tool_parser=pythonic.parse_tool_call))
    with pytest.raises(ValueError, match=r"shows no format.*use a model.*format=.*hermes"):
        Grammar.tools(SAY, tokenizer)


@pytest.mark.parametrize("family", CALLS)
def test_what_each_option_allows(family):
    tokenizer = tokenizer_for(family)
    call, answer = encoded(tokenizer, CALLS[family], "a"), list(b'{"n": 1}')
    wrong = encoded(tokenizer, CALLS[family].replace("say", "sing"), "a")
    replies = {
        "text": list(b"hi \xff"),
        "call": call,
        "text and call": [*b"hi", *call, *b" there"],
        "newlines and call": [*b"\n\n", *call],
        "three newlines": [*b"\n\n\n", *call],
        "two calls": call + call,
        "answer": [*b"\n\n", *answer],
        "thought and call": [THINK, *b"x", *wrong, END_THINK, *b"\n", *call],
        "wrong call": [*b"hi", *wrong],
        "half a call": call[:-3],
    }

    def taken(**options):
        grammar = Grammar.tools([*SAY, tool("say_2")], tokenizer, thinking=True, **options)
        return {name for name, ids in replies.items() if takes(grammar, ids)}

    single = {"call", "newlines and call", "thought and call"}
    several = single if family == "mistral" else single | {"two calls"}
    assert taken() == replies.keys() - {"wrong call", "half a call"}
    assert taken(parallel=False) == single | {"text", "answer", "three newlines"}
    assert taken(required=True) == several
    assert taken(required=True, parallel=False) == single
    assert taken(answer=record(n={"type": "integer"})) == several | {"answer"}


@pytest.mark.parametrize("family", CALLS)
def test_a_reply_is_read_into_its_parts(family):
    tokenizer, form = tokenizer_for(family), FORMATS[family]
    grammar = Grammar.tools(SAY, tokenizer, thinking=True)
    value = f"a{form.end}é{form.start}</think>}}"
    call = encoded(tokenizer, CALLS[family], value)
    ids = [*b"why", END_THINK, *b"so ", THINK, *call, *b" then", *call]
    assert takes(grammar, ids, prompt=[THINK])
    reply = grammar.read([*ids, EOS, 10**6], prompt=[THINK])
    assert reply == ("why", "so <think> then", [("say", {"text": value}, None)] * 2)
    assert grammar.read(np.array([ids]), prompt=np.array([[*b"hi", THINK]])) == reply
    cut = call[: len(call) // 2]
    assert grammar.read(np.array(cut)) == ("", tokenizer.decode(cut), [])


def test_a_marker_in_the_answer_s_json_is_text():
    tokenizer = tokenizer_for("json_tools", False)
    grammar = Grammar.tools(SAY, tokenizer, answer=TEXT)
    text = json.dumps("<tool_call>{}</tool_call>")
    assert takes(grammar, text.encode())
    assert grammar.read([*text.encode()]) == ("", text, [])


@pytest.mark.parametrize("has_tokens", [True, False])
def test_a_marker_opens_a_call_however_it_is_spelled(has_tokens):
    tokenizer = tokenizer_for("json_tools", has_tokens)
    matcher = Grammar.tools(SAY, tokenizer).matcher()
    matcher.append([*tokenizer.encode("<tool <"), *b"tool_call"])
    banned = set(range(len(tokenizer))) - set(allowed(matcher))
    assert set(map(tokenizer.decode, banned)) == {">x", "></"}
    matcher.append(tokenizer.encode(">{"))
    assert allowed(matcher) == list(b'"')


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize(
    ("family", "delimiter"), [("qwen3_coder", "</parameter>"), ("gemma4", QUOTE)]
)
def test_no_string_holds_what_would_end_it(family, delimiter, has_tokens):
    tokenizer = tokenizer_for(family, has_tokens)
    listed = [tool("say", record(text={"type": "array", "items": TEXT}))]
    in_a_list = CALLS[family].replace(f"{QUOTE}%s{QUOTE}", f"[{QUOTE}%s{QUOTE}]")
    long = [tool("say", record(text={**TEXT, "maxLength": 10**9}))]
    for tools, call in (long, CALLS[family]), (listed, in_a_list.replace("\n%s\n", '\n["%s"]\n')):
        grammar = Grammar.tools(tools, tokenizer, required=True)
        assert takes(grammar, encoded(tokenizer, call, f"a{delimiter[:-1]}b"))
        assert not takes(grammar, encoded(tokenizer, call, f"a{delimiter}b"))


def xml(**values):
    inside = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items())
    return f"<tool_call>\n<function=f>\n{inside}</function>\n</tool_call>"


INTEGER = {"type": "integer"}


@pytest.mark.parametrize(
    ("schema", "text", "value", "refused"),
    [
        (TEXT, "null", "null", None),
        (TEXT, '"5"\n', '"5"\n', None),
        ({"anyOf": [INTEGER, {"type": "null"}]}, "5", 5, "x"),
        ({"type": ["string", "null"]}, "5", "5", None),
        ({"type": ["string", "null"]}, "null", None, None),
        ({"enum": [5, "x"]}, "5", 5, "6"),
        ({"enum": ["5", 6], "type": "string"}, "5", "5", "6"),
        ({"anyOf": [{**INTEGER, "minimum": 10}, TEXT]}, "5", "5", None),
        ({"anyOf": [{"type": "number", "multipleOf": 0.01}, TEXT]}, "0.07", 0.07, None),
        ({**TEXT, "oneOf": [{"const": "a"}, {"const": "b"}]}, "b", "b", "c"),
        ({**TEXT, "pattern": "b+"}, "abc", "abc", "ac"),
        ({**TEXT, "pattern": r"^a|[/|^]\d$"}, "x|1", "x|1", "x|1a"),
        ({**TEXT, "pattern": "^(a|b)$"}, "a", "a", "ab"),
        ({**TEXT, "format": "date"}, "2024-02-29", "2024-02-29", "2023-02-29"),
        ({**TEXT, "format": "file-path"}, "?", "?", None),
        (
            {"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 3},
            "[1, 2]",
            [1, 2],
            "[1]",
        ),
        ({"type": "array", "maxItems": 1}, "[[]]", [[]], "[1, 2]"),
        ({"type": "array", "prefixItems": [TEXT], "items": False}, '["a"]', ["a"], '["a", 1]'),
        (
            {**record(a=INTEGER), "additionalProperties": TEXT},
            '{"a": 1, "b": ""}',
            {"a": 1, "b": ""},
            '{"a": 1, "a": ""}',
        ),
    ],
)
def test_xml_values_get_the_type_of_their_schema(schema, text, value, refused):
    tokenizer = tokenizer_for("qwen3_coder")
    grammar = Grammar.tools([tool("f", record(v=schema))], tokenizer)
    ids = encoded(tokenizer, xml(v="%s"), text)
    assert takes(grammar, ids)
    assert json.dumps(grammar.read(ids).calls[0].arguments) == json.dumps({"v": value})
    assert refused is None or not takes(grammar, encoded(tokenizer, xml(v="%s"), refused))


def test_gemma_may_write_keys_in_the_schema_s_order_or_in_the_alphabet_s():
    tokenizer = tokenizer_for("gemma4")
    grammar = Grammar.tools([tool("f", record(b=INTEGER, c=INTEGER, a=INTEGER))], tokenizer)
    orders = "b:1,c:1,a:1", "a:1,b:1,c:1", "a:1,b:1", "a:1,b:1,c:1,"
    calls = (tokenizer.encode(f"<|tool_call>call:f{{{keys}}}<tool_call|>") for keys in orders)
    assert [takes(grammar, ids) for ids in calls] == [True, True, False, False]


@OWN_NOTATIONS
def test_hundreds_of_optional_properties(family):
    tokenizer = tokenizer_for(family)
    schema = {"properties": {f"p{n}": INTEGER for n in range(600)}}
    call = {"gemma4": "<|tool_call>call:f{p7:1,p599:2}<tool_call|>"}.get(family, xml(p7=1, p599=2))
    assert takes(Grammar.tools([tool("f", schema)], tokenizer), tokenizer.encode(call))


@pytest.mark.parametrize(
    ("family", "call"),
    [
        (
            "json_tools",
            '<tool_call>{"name": "f", "arguments": {"v": {"%s": {"a": 1}}}}</tool_call>',
        ),
        ("qwen3_coder", xml(v='{"%s": {"a": 1}}')),
        ("gemma4", "<|tool_call>call:f{v:{%s:{a:1}}}<tool_call|>"),
    ],
)
def test_a_dict_whose_keys_are_listed(family, call):
    class Keyed(pydantic.BaseModel):
        v: dict[Unit, dict[Literal["a"], int]]

    tokenizer = tokenizer_for(family)
    grammar = Grammar.tools([tool("f", Keyed)], tokenizer)
    for key in "°C", "F":
        ids = tokenizer.encode(call % key)
        assert takes(grammar, ids)
        assert grammar.read(ids).calls[0].arguments == {"v": {key: {"a": 1}}}
    assert not takes(grammar, tokenizer.encode(call % "K"))


@pytest.mark.parametrize("family", ["json_tools", "mistral_args", "qwen3_coder", "gemma4"])
def test_tools_as_generators_of_schemas_write_them(family):
    parameters = record(
        record={"type": "object", "propertyNames": TEXT, "additionalProperties": {"const": 1}},
        optional={"anyOf": [{"not": {}}, {"type": "boolean"}]},
        pair={"type": "array", "items": [INTEGER, {"const": "é"}], "additionalItems": False},
        long={**INTEGER, "minimum": -(2**63), "maximum": 2**63 - 1},
        double={"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308},
        größen={"type": "array", "uniqueItems": False, "maxItems": 1, "items": INTEGER},
    )
    tokenizer, name = tokenizer_for(family), "files/v2:read"
    tools = [tool(name, parameters), tool("go", {"properties": None, "required": None})]
    grammar = Grammar.tools(tools, tokenizer, required=True, parallel=False)
    replies = (random_reply(grammar, tokenizer, FORMATS[family], seed) for seed in range(8))
    calls = [grammar.read(ids).calls[0] for ids in replies if ids]
    assert {call.name for call in calls} == {name, "go"}
    for call in calls:
        jsonschema.Draft7Validator(parameters if call.name == name else {}).validate(call.arguments)


def test_listed_keys_cannot_multiply_a_schema_past_its_limit():
    schema = TEXT
    for _ in range(50):
        schema = {"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": schema}
    with pytest.raises(ValueError, match="over the limit"):
        Grammar.json_schema(schema, tokenizer_for("json_tools"))


def within(schema):
    return [tool("clock"), tool("f", record(a=record(b=schema)))]


PLACE = "tool 'f': at #/properties/a/properties/b"


@pytest.mark.parametrize("family", ["json_tools", "qwen3_coder", "gemma4"])
@pytest.mark.parametrize(
    ("tools", "message"),
    [
        (within({"type": "array", "uniqueItems": True}), f"{PLACE}: .*uniqueItems"),
        (within({"propertyNames": {"enum": ["ab"], "maxLength": 1}}), f"{PLACE}: .*propertyNames"),
        (within({"type": "text"}), f"{PLACE}: Invalid type"),
        (within({**TEXT, "pattern": "("}), f"{PLACE}: regex parse error"),
        (within({**INTEGER, "minimum": 3, "maximum": 2}), f"{PLACE}: Unsatisfiable"),
        (within({"$ref": "#/$defs/lost"}), f"{PLACE}: .*lost"),
        (within({"$ref": "#/properties/a"}), "tool 'f': .*no end"),
        (within({"const": "\ud800"}), "tool 'f': .*surrogate"),
        ([tool("f", TEXT)], "tool 'f': its parameters must be an object"),
        ([tool("f", [1])], "tool 'f': schema must be a dict"),
        ([tool("f"), tool("f")], "tool 'f': an earlier tool has the same name"),
        ([tool("f"), {"name": "g"}], r"tools\[1\] must be"),
        ([tool(f"f{n}", {"const": "a" * 9000}) for n in range(20)], "tools is over the limit"),
        ([], "at least one"),
        (tool("f"), "must be a list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_tool_is_refused_with_its_name_and_the_place(family, tools, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Grammar.tools(tools, tokenizer_for(family))


@OWN_NOTATIONS
@pytest.mark.parametrize(
    ("tools", "message"),
    [
        (within({"patternProperties": {"^a": TEXT}}), f"{PLACE}: patternProperties is not"),
        (within({"type": "object", "minProperties": 1}), f"{PLACE}: minProperties is not"),
        (within({"allOf": [TEXT, {"maxLength": 1}]}), f"{PLACE}: allOf with several"),
        (within({"anyOf": [TEXT], "maxLength": 1}), f"{PLACE}: maxLength beside anyOf"),
        (within({"const": f"</parameter>{QUOTE}"}), f"{PLACE}: it allows no value that is free"),
        (within({**TEXT, "pattern": r'</parameter><\|"\|>'}), f"{PLACE}: it allows no value"),
        ([tool("f", record(**{"a>b": TEXT}))], "tool 'f': at #: .* cannot carry the name 'a>b'"),
        (within({"prefixItems": [{}] * 5000}), "tool 'f': its schema is nested too deeply"),
        ([tool("f", {"properties": {"a": {"minItems": 2, "maxItems": 1}}})], "a: it allows no"),
        ([tool("f", {"properties": {"a": {"minLength": 1, "maxLength": 0}}})], "a: it allows no"),
        ([tool("f", {"properties": {"a": record(b=False)}})], "b: it allows no"),
        ([tool("f", {"properties": {"a": {"type": []}}})], "a: it allows no"),
        ([tool("f", {"properties": {"a": {"anyOf": []}}})], "a: it allows no"),
        ([tool("f g")], "tool 'f g': in this format, a name has only"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_xml_and_gemma_lack_is_refused_by_name(family, tools, message):
    with pytest.raises(ValueError, match=message):
        Grammar.tools(tools, tokenizer_for(family))


@pytest.mark.parametrize(
    "options", [{"format": "xml"}, {"required": "auto"}, {"max_digits": 0}, {"answer": {"type": 1}}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(options))} "):
        Grammar.tools(SAY, tokenizer_for("json_tools"), **options)


@pytest.mark.parametrize("family", ["json_tools", "qwen3_coder", "gemma4"])
def test_the_mask_depends_only_on_the_tokens(family):
    tokenizer, generator = tokenizer_for(family, False), np.random.default_rng(0)
    grammar = Grammar.tools([tool("f", Plain)], tokenizer, thinking=True)
    replies = (random_reply(grammar, tokenizer, FORMATS[family], seed) for seed in range(40))
    ids = next(ids for ids in replies if ids and len(grammar.read(ids).calls) > 1)
    ids, matcher, masks = [THINK, *b"x", END_THINK, *ids], grammar.matcher(), []
    for token in ids:
        masks.append(allowed(matcher))
        matcher.append([token])
    position = len(ids)
    for step, target in enumerate(generator.integers(len(ids), size=60)):
        matcher.rewind(max(position - target, 0))
        matcher.append(ids[position:target])
        matcher, position = (
            pickle.loads(pickle.dumps(matcher)) if step % 9 else matcher.copy(),
            target,
        )
        assert allowed(matcher) == masks[target]


def test_a_generation_writes_free_text_as_it_does_without_the_grammar():
    tokenizer = tokenizer_for("gemma4")
    scores = np.random.default_rng(0).normal(size=len(tokenizer)).astype(np.float32)
    scores[EOS:] = -np.inf
    grammar = pickle.loads(pickle.dumps(Grammar.tools(TOOLS, tokenizer)))
    sampler = ts.Sampler(temperature=1, seed=1)
    plain, guarded = sampler.start(), sampler.start(grammar=grammar)
    assert [guarded.step(scores) for _ in range(50)] == [plain.step(scores) for _ in range(50)]
