"""Lark rules for arguments in XML or in Gemma's notation, which llguidance's %json cannot write.

The schema has passed llguidance's own checks, so its keywords have values of the right types, and
the branches of a oneOf exclude each other.
"""

import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import llguidance

from tokensampler.grammar.lark import Lark, quoted
from tokensampler.grammar.schema import CONSTRAINTS, refusal
from tokensampler.grammar.strings import FORMAT_PATTERNS
from tokensampler.replies.calls import BARE_KEY
from tokensampler.replies.formats import GEMMA_QUOTE, PARAMETER_END
from tokensampler.replies.validity import JsonObject, fits, resolve

# "xml" is the list of parameters, and "raw" the value of one, with the tag that closes it. An array
# or an object there is in "json".
Notation: TypeAlias = Literal["xml", "raw", "json", "gemma"]

_BOUNDS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"
_REFUSED = {"not", "if", "patternProperties", "minProperties", "maxProperties"}
_TYPES = ["string", "number", "boolean", "null", "array", "object"]
_TYPE_NAMES = {str: "string", int: "integer", bool: "boolean"}
_CLOSE = f"\n{PARAMETER_END}\n"
_INTEGER = "-?(0|[1-9][0-9]*)"
_NUMBER = rf"{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]{{1,2}})?"  # a longer exponent can overflow
_UNESCAPED = r'[^"\\\x00-\x1F\x7F]'
# Written as the complement of nothing, which llguidance simplifies at once. With /.*/ it would try
# every length up to a string's maxLength, in the middle of a reply.
_ANY_BYTES = r"(~/[^\s\S]/)"
_PATTERN_PIECE = re.compile(r"(?s)\\.|\[(?:\\.|[^\]])*\]|.")  # an escape, a class or a letter
_FREE_KEYS = {"xml": r"[^\s<>]+", "json": r'[^"\\\x00-\x1F\x7F<]+', "gemma": "[A-Za-z0-9_]+"}
_KEYS = {"xml": r"[^\s<>]+", "json": r"(?s:.*)", "gemma": BARE_KEY}
_AROUND_KEY = {"xml": ("<parameter=", ">\n"), "json": ('"', '": '), "gemma": ("", ":")}
_COMMA = {"xml": "", "json": '", "', "gemma": '","'}


def arguments_rule(lark: Lark, schema: JsonObject, notation: Notation) -> str:
    """Add the rules for one tool's arguments, and return the name of the first."""
    return _Values(lark, schema, notation).value(schema, notation, "#")


class _Values:
    """Each method returns Lark for a part of the schema. `place` is its path, for errors."""

    def __init__(self, lark: Lark, root: JsonObject, notation: Notation) -> None:
        self._lark, self._root = lark, root
        self._delimiter = GEMMA_QUOTE if notation == "gemma" else PARAMETER_END
        self._named: dict[tuple[str, Notation], str] = {}

    def value(self, schema: Any, notation: Notation, place: str) -> str:
        if schema is False:
            raise ValueError(f"at {place}: it allows no value")
        used = set() if schema is True else CONSTRAINTS & schema.keys()
        if refused := used & _REFUSED:
            raise ValueError(f"at {place}: {min(refused)} is not supported in this format")
        if not used:
            return self._shared("any", {"type": _TYPES}, notation, place)
        if used & {"const", "enum"}:
            choices = self._literals(schema, notation, place)
        elif used & {"$ref", "anyOf", "oneOf", "allOf"}:
            choices = self._branches(schema, used, notation, place)
        else:
            kinds = schema.get("type", "object" if notation == "xml" else _TYPES)
            kinds = [kinds] if isinstance(kinds, str) else kinds
            choices = [self._of_type(kind, schema, notation, place) for kind in kinds]
        if not choices:
            raise ValueError(f"at {place}: it allows no value")
        return self._lark.rule(" | ".join(choices))

    def _shared(self, key: str, schema: object, notation: Notation, place: str) -> str:
        """A rule that may hold itself, so it is named before it is made."""
        if (key, notation) not in self._named:
            name = self._named[key, notation] = self._lark.new_name()
            self._lark.define(name, self.value(schema, notation, place))
        return self._named[key, notation]

    def _branches(self, schema: JsonObject, used: set[str], how: Notation, place: str) -> list[str]:
        key = min(used & {"$ref", "anyOf", "oneOf", "allOf"})
        if others := used - {key, "type"}:
            raise ValueError(f"at {place}: {min(others)} beside {key} is not supported here")
        if key == "allOf" and len(schema[key]) > 1:
            raise ValueError(f"at {place}: allOf with several schemas is not supported here")
        if key == "$ref":
            target = _with_type(resolve(schema[key], self._root), schema, place)
            return [self._shared(f"{schema[key]} {schema.get('type')}", target, how, schema[key])]
        if how == "xml" and len(schema[key]) > 1:
            raise ValueError(f"at {place}: {key} of whole lists of parameters is not supported")
        return [
            self.value(_with_type(branch, schema, place), how, f"{place}/{key}/{index}")
            for index, branch in enumerate(schema[key])
            if branch is not False
        ]

    def _of_type(self, kind: str, schema: JsonObject, notation: Notation, place: str) -> str:
        if kind == "string":
            return self._string(schema, notation, place)
        if kind in ("boolean", "null"):
            values = [True, False] if kind == "boolean" else [None]
            return " | ".join(self._literals({"enum": values}, notation, place))
        inner: Notation = "json" if notation == "raw" else notation
        if kind == "object":
            text = self._object(schema, inner, place)
        elif kind == "array":
            text = self._array(schema, inner, place)
        elif bounds := {key: schema[key] for key in _BOUNDS if key in schema}:
            if cause := refusal({"type": kind, **bounds}):
                raise ValueError(f"at {place}: {cause:.300}")
            text = self._lark.json({"type": kind, **bounds})
        else:
            text = f"/{_INTEGER if kind == 'integer' else _NUMBER}/"
        return f"{text} {quoted(_CLOSE)}" if notation == "raw" else text

    def _literals(self, schema: JsonObject, notation: Notation, place: str) -> list[str]:
        if notation == "xml":
            raise ValueError(f"at {place}: const or enum of all the parameters is not supported")
        given = [schema["const"]] if "const" in schema else schema["enum"]
        others = {key: schema[key] for key in CONSTRAINTS & schema.keys() - {"enum"}}
        # The validator is slow to import, and most enums add only the type that their values have.
        is_typed = all(others == {"type": _TYPE_NAMES.get(type(value))} for value in given)
        if others.keys() - {"const"} and not is_typed:
            given = [value for value in given if fits(value, others, self._root)]
        texts = []
        for value in filter(self._can_carry, given):
            if notation == "gemma":
                texts.append(self._lark.text(_in_gemma(value), GEMMA_QUOTE))
            else:
                is_raw = notation == "raw" and isinstance(value, str)
                text = value if is_raw else json.dumps(value, ensure_ascii=False)
                texts.append(quoted(text + _CLOSE * (notation == "raw")))
        if not texts:
            raise ValueError(f"at {place}: it allows no value that is free of {self._delimiter}")
        return texts

    def _can_carry(self, value: object) -> bool:
        if isinstance(value, dict):
            return all(map(self._can_carry, [*value, *value.values()]))
        if isinstance(value, list | tuple):
            return all(map(self._can_carry, value))
        return not isinstance(value, str) or self._delimiter not in value

    def _string(self, schema: JsonObject, notation: Notation, place: str) -> str:
        """One lexeme, with what closes it, since the lexer takes all it can and never goes back."""
        patterns = [_searching(schema["pattern"])] if "pattern" in schema else []
        if "format" in schema:
            patterns.append(f"/{llguidance.regex_to_lark(FORMAT_PATTERNS[schema['format']], '')}/")
        letter = "(?s:.)"
        if notation == "json":  # a pattern knows nothing of escapes, so under one there are none
            letter = _UNESCAPED if patterns else rf'({_UNESCAPED}|\\["\\bfnrt]|\\u00[01][0-9a-f])'
        if schema.get("minLength", 0) > schema.get("maxLength", math.inf):
            raise ValueError(f"at {place}: it allows no value, as minLength is above maxLength")
        length = f"/{letter}{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/"
        without = f"~({_ANY_BYTES} {quoted(self._delimiter)} {_ANY_BYTES})"
        text = self._lark.lexeme(" & ".join([length, *patterns, without]))
        if patterns or schema.get("minLength", 0) > 1:
            self._lark.check(text, place)
        if notation == "raw":
            return self._lark.lexeme(f"{text} {quoted(_CLOSE)}")
        quote = self._lark.text(GEMMA_QUOTE, GEMMA_QUOTE) if notation == "gemma" else quoted('"')
        whole = f"{quote} {text} {quote}"
        # A quote that is a special token is written as its id, which no lexeme can hold.
        return whole if quote.startswith("<[") else self._lark.lexeme(whole)

    def _array(self, schema: JsonObject, notation: Notation, place: str) -> str:
        if isinstance(schema.get("items"), list):  # a tuple, as older drafts write it
            rest = schema.get("additionalItems", True)
            schema = {**schema, "prefixItems": schema["items"], "items": rest}
        fewest, most = schema.get("minItems", 0), schema.get("maxItems")
        first, comma = schema.get("prefixItems", [])[:most], _COMMA[notation]
        room = len(first) if schema.get("items") is False else most
        if room is not None and fewest > room:
            raise ValueError(f"at {place}: it allows no value, as minItems is too many")

        def items_from(index: int) -> str:
            """By recursion, so that Python's limit refuses a chain too long for llguidance."""
            before, optional = comma if index else "", "?" if fewest <= index else ""
            if index < len(first):
                item = self.value(first[index], notation, f"{place}/prefixItems/{index}")
                return self._lark.rule(f"{before} {item} {items_from(index + 1)}") + optional
            if schema.get("items") is False or most == index:
                return ""
            item = self.value(schema.get("items", True), notation, f"{place}/items")
            counts = f"{max(fewest - index - 1, 0)},{'' if most is None else most - index - 1}"
            more = "" if most == index + 1 else f"({comma} {item}){{{counts}}}"
            return f"({before} {item} {more}){optional}"

        return f'"[" {items_from(0)} "]"'

    def _object(self, schema: JsonObject, notation: Notation, place: str) -> str:
        # A model knows only the properties that are listed, so it gets others only where asked.
        further = schema.get("additionalProperties", "properties" not in schema)
        required, listed = set(schema.get("required", ())), schema.get("properties", {})
        unlisted = sorted(required - listed.keys())
        properties = listed | dict.fromkeys(unlisted, schema.get("additionalProperties", True))
        inner: Notation = "raw" if notation == "xml" else notation
        comma = _COMMA[notation]
        members: dict[str, str] = {}

        def member(name: str) -> str:
            if not re.fullmatch(_KEYS[notation], name) or not self._can_carry(name):
                raise ValueError(f"at {place}: this format cannot carry the name {name!r:.60}")
            if name not in members:
                key = json.dumps(name, ensure_ascii=False)[1:-1] if notation == "json" else name
                value = self.value(properties[name], inner, f"{place}/properties/{name}")
                members[name] = f"{self._key(quoted(key), notation)} {value}"
            return members[name]

        names = [name for name, each in properties.items() if each is not False or name in required]
        # Gemma's template shows the model all keys in alphabetical order.
        orders = [names, sorted(names, key=str.lower)] if notation == "gemma" else [names]
        choices = [self._some(order, required, member, comma) for order in orders if order]
        text = self._lark.rule(" | ".join(dict.fromkeys(choices))) if choices else ""
        if further is not False:
            key = " & ".join([f"/{_FREE_KEYS[notation]}/", *(f"~{quoted(n)}" for n in properties)])
            value = self.value(further, inner, f"{place}/additionalProperties")
            other = self._lark.rule(f"{self._key(self._lark.lexeme(key), notation)} {value}")
            first = text if required else f"({text} | {other})" if text else other
            text = f"({first} ({comma} {other})*)"
        text += "?" if text and not required else ""
        return (text or '""') if notation == "xml" else f'"{{" {text} "}}"'

    def _key(self, name: str, notation: Notation) -> str:
        before, after = _AROUND_KEY[notation]
        return self._lark.lexeme(f"{quoted(before)} {name} {quoted(after)}")

    def _some(
        self, names: Sequence[str], required: set[str], member: Callable[[str], str], comma: str
    ) -> str:
        """One member or more, in order. By halves, as a long chain of rules overflows a stack."""
        if len(names) == 1:
            return member(names[0])
        halves = names[: len(names) // 2], names[len(names) // 2 :]
        left, right = (self._some(half, required, member, comma) for half in halves)
        both = f"{left} ({comma} {right}){'?' * required.isdisjoint(halves[1])}"
        return self._lark.rule(f"{both} | {right}" if required.isdisjoint(halves[0]) else both)


def _with_type(branch: Any, parent: JsonObject, place: str) -> object:
    if "type" not in parent or branch is False:
        return branch
    merged = {"type": parent["type"], **({} if branch is True else branch)}
    if merged["type"] != parent["type"]:
        raise ValueError(f"at {place}: a type beside a branch of another is not supported here")
    return merged


def _in_gemma(value: object) -> str:
    if isinstance(value, dict):
        pairs = ((k if re.fullmatch(BARE_KEY, k) else _in_gemma(k), v) for k, v in value.items())
        return "{" + ",".join(f"{key}:{_in_gemma(item)}" for key, item in pairs) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_in_gemma, value)) + "]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else json.dumps(value)


def _searching(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it is anchored. A lexeme matches whole."""
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _PATTERN_PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)
    # An anchor inside a group holds too, since nothing is then put on that side of its branch.
    texts = (
        "(?s:.*)" * ("^" not in pieces) + f"(?:{''.join(pieces)})" + "(?s:.*)" * ("$" not in pieces)
        for pieces in branches
    )
    return f"/{llguidance.regex_to_lark('|'.join(texts), 'dw')}/"
