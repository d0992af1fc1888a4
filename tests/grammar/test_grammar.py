import datetime
import itertools
import json
import pickle
import re
import types

import jsonschema
import llguidance
import pydantic
import pytest
from mlx_lm.tokenizer_utils import TokenizerWrapper

from tests.grammar.texts import PERSON, accepts, allowed, random_texts, random_tokens
from tests.support.tiny_models import EOS, tiny_tokenizer
from tokensampler.grammar import Grammar


class Point(pydantic.BaseModel, extra="forbid"):
    x: int = pydantic.Field(ge=-9, le=9)
    shown: bool | None


@pytest.mark.parametrize(
    "schema",
    [
        PERSON,
        json.dumps(PERSON),
        json.dumps(PERSON).encode("utf-16"),
        types.MappingProxyType(PERSON),
    ],
    ids=["dict", "text", "bytes", "mapping"],
)
def test_texts_follow_a_schema_in_the_layout_of_json_dumps(tokenizer, schema):
    texts = random_texts(Grammar.json_schema(schema, tokenizer))
    assert len(texts) > 20
    for text in texts:
        jsonschema.validate(json.loads(text), PERSON)
        assert text == json.dumps(json.loads(text), ensure_ascii=False)


def test_a_whole_number_may_be_written_with_a_point(tokenizer):
    grammar = Grammar.json_schema('{"type": "string", "maxLength": 2.0}', tokenizer)
    assert [accepts(grammar, text) for text in ('"ab"', '"abc"')] == [True, False]


def test_a_pydantic_model(tokenizer):
    points = map(Point.model_validate_json, random_texts(Grammar.json_schema(Point, tokenizer)))
    assert {point.shown for point in points} == {True, False, None}


def test_a_model_s_set_is_a_list_unless_it_needs_several_items(tokenizer):
    def model(fewest):
        return pydantic.create_model("M", a=(set[bool], pydantic.Field(min_length=fewest)))

    grammar = Grammar.json_schema(model(1), tokenizer)
    assert [accepts(grammar, text) for text in ('{"a": [true, true]}', '{"a": []}')] == [
        True,
        False,
    ]
    with pytest.raises(ValueError, match="uniqueItems"):
        Grammar.json_schema(model(2), tokenizer)


def test_a_schema_can_ask_for_free_whitespace(tokenizer):
    text = '{\n  "name": "a",\n  "age": 3\n}'
    assert not accepts(Grammar.json_schema(PERSON, tokenizer), text)
    layout = {"whitespace_flexible": True, "item_separator": ",", "key_separator": ":"}
    assert accepts(Grammar.json_schema({**PERSON, "x-guidance": layout}, tokenizer), text)


def test_a_pattern_matches_the_whole_text(tokenizer):
    pattern = r"[0-9]{2}/(é|b)+\n?"
    texts = random_texts(Grammar.regex(pattern, tokenizer))
    assert len(texts) > 20
    assert all(re.fullmatch(pattern, text) for text in texts)


def test_choices_are_taken_literally(tokenizer):
    choices = {"a", "ab", "", '"|/\\', "x\n\t\x00\x7f", "😀.*", "<end>"}
    assert random_texts(Grammar.choice(choices, tokenizer), 200) == choices


def test_thousands_of_choices(tokenizer):
    grammar = Grammar.choice((f"item {n}" for n in range(5000)), tokenizer)
    assert accepts(grammar, "item 4999")
    assert not accepts(grammar, "item 5000")


def test_a_lark_grammar(tokenizer):
    grammar = Grammar.lark('start: "(" start ")" | "x"', tokenizer)
    texts = random_texts(grammar)
    assert len(texts) > 2
    assert all(text == "(" * (len(text) // 2) + "x" + ")" * (len(text) // 2) for text in texts)


def test_the_end_tokens_are_those_of_the_tokenizer_unless_given(tokenizer):
    wrapper = TokenizerWrapper(tokenizer, eos_token_ids=[10])
    for source, given, ends in (
        (tokenizer, None, [EOS]),
        (wrapper, None, [10, EOS]),
        (wrapper, 3, [3]),
    ):
        grammar = Grammar.regex("", source, end_tokens=given)
        assert allowed(grammar.matcher()) == list(grammar.end_tokens) == ends


def test_a_tokenizer_s_tables_are_built_once(monkeypatch):
    built, build = [], llguidance.LLTokenizer
    monkeypatch.setattr(
        llguidance, "LLTokenizer", lambda *a, **k: built.append(1) or build(*a, **k)
    )
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["once"])
    for source in tokenizer, tokenizer, TokenizerWrapper(tokenizer):
        grammar = pickle.loads(pickle.dumps(Grammar.regex("(once|twice)+", source)))
        assert 257 in allowed(grammar.matcher())
    assert len(built) == 1
    tokenizer.add_tokens(["twice"])
    assert 258 in allowed(Grammar.regex("(once|twice)+", tokenizer).matcher())


def test_a_tokenizer_that_pads_is_left_as_it_is():
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.enable_padding(length=9, direction="left")
    assert random_texts(Grammar.regex("abc", tokenizer), 1) == {"abc"}
    assert tokenizer.backend_tokenizer.padding["length"] == 9


@pytest.mark.parametrize("text", ["<think>", "a <end> b", "</think><end>"])
def test_a_text_that_spells_an_added_token_is_written_in_plain_ones(thinker, text):
    for grammar, written in (
        (Grammar.json_schema({"const": text}, thinker), json.dumps(text)),
        (Grammar.choice([text], thinker, end_tokens=[EOS, 257]), text),
    ):
        assert thinker.decode(random_tokens(grammar, 0)[:-1]) == written


def test_hundreds_of_optional_properties_at_any_depth(tokenizer):
    wide = {"type": "object", "properties": {f"p{n}": {"type": "null"} for n in range(600)}}
    grammar = Grammar.json_schema({"type": "array", "items": wide}, tokenizer)
    assert accepts(grammar, '[{"p1": null, "p599": null}]')


def test_the_limit_of_size_is_on_the_compact_schema(tokenizer):
    names = [chr(0x4E00 + n) * 100 for n in range(400)]
    schema = {"enum": names, "description": "a" * 2**17}
    for text in json.dumps(schema, indent=4), "\ufeff" + json.dumps(schema):
        assert accepts(Grammar.json_schema(text, tokenizer), f'"{names[7]}"')


def test_an_unknown_format_is_an_annotation(tokenizer):
    path = {"type": "string", "format": "file-path"}
    schema = {"properties": {"format": path, "title": {"const": path}}, "required": ["title"]}
    text = json.dumps({"format": "?", "title": path})
    assert accepts(Grammar.json_schema(schema, tokenizer), text)


def test_only_real_dates_and_times(tokenizer):
    def grammar(name, **more):
        return Grammar.json_schema({"type": "string", "format": name, **more}, tokenizer)

    date, moment = grammar("date"), grammar("date-time", pattern="^[0-9]")
    for year, month, day in itertools.product(
        [0, 1, 4, 1900, 2000, 2023, 2024], range(1, 13), [1, 28, 29, 30, 31]
    ):
        text = f"{year:04}-{month:02}-{day:02}"
        try:
            is_real = bool(datetime.date.fromisoformat(text))
        except ValueError:
            is_real = False
        assert accepts(date, f'"{text}"') == accepts(moment, f'"{text}T00:00:00Z"') == is_real
    assert [accepts(grammar("time"), f'"23:59:{s}Z"') for s in (59, 60)] == [True, False]


@pytest.mark.parametrize("digits", range(1, 16))
def test_max_digits_bounds_integers_and_numbers(tokenizer, digits):
    kinds = [{"type": "integer", "minimum": 0}, {"type": ["number", "null"]}]
    grammar = Grammar.json_schema({"prefixItems": kinds}, tokenizer, max_digits=digits)
    most, decimals = "9" * digits, "5" * min(digits, 6)
    assert accepts(grammar, f"[{most}, -1.{decimals}]")
    for text in f"[{most}9, 1]", "[-1, 1]", f"[1, {most}9]", f"[1, 0.{decimals}0]", "[1, 1e9]":
        assert not accepts(grammar, text)


def nested(depth):
    schema = {"type": "null"}
    for _ in range(depth - 1):
        schema = {"type": "array", "items": schema}
    return schema


def doubled(times):
    schema = {"type": "null"}
    for _ in range(times):
        schema = {"anyOf": [schema, schema]}
    return schema


def chained(count, link):
    parts = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": {**parts, f"d{count}": {"type": "null"}}}


def rules(count):
    return "".join(f'r{n}: "a" r{n + 1}\n' for n in range(count)) + f'r{count}: "a"\nstart: r0'


def test_the_longest_chains_do_not_overflow_llguidance_s_stack(tokenizer):
    def objects(inner):
        for _ in range(28):
            inner = {"type": "object", "additionalProperties": inner}
        return inner

    assert accepts(Grammar.json_schema(chained(38, objects), tokenizer), '{"a": {}}')
    assert accepts(Grammar.json_schema(chained(399, lambda ref: ref), tokenizer), "null")
    assert accepts(Grammar.lark(rules(1198), tokenizer), "a" * 1199)


def test_the_deepest_schema(tokenizer):
    assert accepts(Grammar.json_schema(nested(64), tokenizer), "[" * 63 + "null" + "]" * 63)


BAD_SCHEMAS = {
    "Invalid type: text": {"type": "text"},
    "uniqueItems": {"type": "array", "uniqueItems": True},
    "minimum .3. is greater": {"type": "integer", "minimum": 3, "maximum": 2},
    "does not fetch": {"$ref": "other.json"},
    "allows no token": {"$ref": "#"},
    "not valid JSON.*line 1": "{'type': 'object'}",
    "must be a dict": "[1]",
    "cannot be written as JSON": {"enum": {1, 2}},
    "Out of range float": {"type": "number", "maximum": float("inf")},
    "surrogate": {"const": "\ud800"},
    r"beyond 2\^53": {"enum": [1, 2**53 + 1]},
    'under "schema"': {"name": "person", "schema": PERSON},
    "constrains nothing": {"name": "string", "age": "integer"},
    "64 levels": nested(65),
    "deeper than": "[" * 100_000,
    "limit of 131,072": {"const": "a" * 2**17},
    "over the limit": doubled(20),
    "2,000 optional properties": {"properties": {f"p{n}": {} for n in range(2001)}},
    "at #/items/anyOf/1: Invalid type": {"items": {"anyOf": [{}, {"type": "text"}]}},
    "1,200 levels": chained(1500, lambda ref: {"properties": {"a": ref}}),
}


@pytest.mark.parametrize("message", BAD_SCHEMAS)
def test_a_bad_schema_is_refused_when_the_grammar_is_made(tokenizer, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Grammar.json_schema(BAD_SCHEMAS[message], tokenizer)


@pytest.mark.parametrize(
    ("kind", "source", "options", "message"),
    [
        ("regex", "(", {}, "unclosed group"),
        ("regex", "(" * 5000, {}, "pattern cannot be compiled"),
        ("regex", r"[^\s\S]", {}, "allows no token"),
        ("regex", re.compile("a"), {}, "pattern must be a text"),
        ("regex", "a" * (2**17 + 1), {}, "pattern is over the limit"),
        ("choice", "yes", {}, "list of texts"),
        ("choice", [], {}, "at least one"),
        ("choice", [1], {}, "each of choices must be a text"),
        ("choice", iter(str, None), {}, "choices is over the limit"),
        ("lark", rules(3000), {}, "1,200 rules"),
        ("lark", "start: missing", {}, 'unknown name: "missing"'),
        ("regex", "a", {"end_tokens": []}, "needs a token that ends"),
        ("regex", "a", {"end_tokens": [257]}, "end_tokens must hold ids from 0 to 256"),
        ("regex", "a", {"end_tokens": "<end>"}, "end_tokens must hold integer"),
        ("regex", "a", {"thinking": True}, r"pass thinking=\(start, end\)"),
        ("regex", "a", {"thinking": "</think>"}, "thinking must be"),
        ("regex", "a", {"thinking": ("", "x")}, "one token or more"),
        ("regex", "<a>", {"thinking": ("<t>", "</t>")}, "cannot be told apart"),
        ("regex", "a", {"tokenizer": "gpt2"}, "tokenizer must be a fast tokenizer"),
    ],
    ids=lambda value: f"{value!s:.20}" if isinstance(value, str) else "",
)
def test_other_mistakes(tokenizer, kind, source, options, message):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        getattr(Grammar, kind)(source, **{"tokenizer": tokenizer, **options})
    assert len(str(caught.value)) < 1000
