"""From the text after a start marker to the calls that it holds, with typed arguments."""

import ast
import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

from tokensampler.replies.formats import FORMATS, GEMMA_QUOTE, PARAMETER_END, CallFormat
from tokensampler.replies.validity import JsonObject, fits, resolve

NAME = r"[\w./:-]+"
BARE_KEY = r'[^\s,:{}\[\]<>"]+'
_PARAMETER = re.compile(r"\s*<parameter=\s*([^\s<>]+)>?\n?")
_VALUE_END = re.compile(rf"\n?{PARAMETER_END}(?=\s*(?:<parameter=|</function>|</tool_call>))")


class ToolCall(NamedTuple):
    """One call of a tool. Only Mistral's models write an `id`."""

    name: str
    arguments: dict[str, Any]
    id: str | None = None


class OpenValueError(ValueError):
    """The text ends inside a value, so a marker near its end is part of that value."""


def read_calls(
    text: str, form: CallFormat, schemas: Mapping[str, JsonObject]
) -> tuple[list[ToolCall], int]:
    """The calls at the start of the text, and the index of their end. ValueError if it has none."""
    cursor = _Cursor(text)
    if form.arguments == "json" and text.lstrip().startswith(("{", "[")):
        return as_calls(cursor.json()), cursor.index
    # mlx-lm gives Mistral's two formats one name, so a text that is no JSON list is the other.
    if form.is_list:
        form = FORMATS["mistral_args"]
    if form.is_json:
        raise ValueError("a call is JSON")
    name = cursor.take(rf"{re.escape(form.before)}\s*({NAME})\s*{re.escape(form.after.strip())}")[1]
    if form.arguments == "xml":
        arguments: object = cursor.parameters(schemas.get(name))
    else:
        arguments = cursor.gemma() if form.arguments == "gemma" else cursor.json()
    if form.tail:
        cursor.take(re.escape(form.tail))
    return as_calls({"name": name, "arguments": arguments}), cursor.index


def as_calls(parsed: object) -> list[ToolCall]:
    """An object with a name and arguments, or a list of them, as calls. Else ValueError."""
    calls = []
    for each in parsed if isinstance(parsed, list) and parsed else [parsed]:
        if not isinstance(each, dict) or not isinstance(each.get("name"), str):
            raise ValueError("a call has a name")
        arguments = each.get("arguments", {} if each.keys() <= {"name", "id"} else None)
        if isinstance(arguments, str):  # as in OpenAI's own answers
            arguments = _JSON.decode(arguments)
        if not isinstance(arguments, dict):
            raise ValueError("a call's arguments are an object")
        own_id = each.get("id")
        calls.append(ToolCall(each["name"], arguments, own_id if isinstance(own_id, str) else None))
    return calls


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_JSON = json.JSONDecoder(parse_constant=_refuse)
_LOOSE_JSON = json.JSONDecoder(parse_constant=_refuse, strict=False)  # takes a raw newline


class _Cursor:
    """Each method moves past what it reads, and any space before it, or raises ValueError."""

    def __init__(self, text: str) -> None:
        self.text, self.index = text, 0

    def accept(self, pattern: str) -> re.Match[str] | None:
        if match := re.compile(rf"\s*{pattern}").match(self.text, self.index):
            self.index = match.end()
        return match

    def take(self, pattern: str) -> re.Match[str]:
        if match := self.accept(pattern):
            return match
        raise ValueError(f"expected {pattern} at {self.index}")

    def json(self) -> object:
        self.take("")
        try:
            value, self.index = _JSON.raw_decode(self.text, self.index)
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated string"):
                raise OpenValueError from None
            raise
        return value

    def gemma(self) -> object:
        if self.accept(re.escape(GEMMA_QUOTE)):
            return self._up_to(re.compile(re.escape(GEMMA_QUOTE)))
        if self.accept(r"\["):
            items: list[object] = []
            while not self.accept(r"\]"):
                self.take("," if items else "")
                items.append(self.gemma())
            return items
        if self.accept(r"\{"):
            members: dict[str, object] = {}
            while not self.accept(r"\}"):
                self.take("," if members else "")
                key = bare[0].strip() if (bare := self.accept(BARE_KEY)) else str(self.gemma())
                self.take(":")
                members[key] = self.gemma()
            return members
        return self.json()

    def parameters(self, root: JsonObject | None) -> dict[str, object]:
        arguments = {}
        while match := _PARAMETER.match(self.text, self.index):
            self.index = match.end()
            text = self._up_to(_VALUE_END)
            arguments[match[1]] = text if root is None else _typed(text, match[1], root)
        return arguments

    def _up_to(self, end: re.Pattern[str]) -> str:
        match = end.search(self.text, self.index)
        if match is None:
            raise OpenValueError
        start, self.index = self.index, match.end()
        return self.text[start : match.start()]


def _typed(text: str, key: str, root: JsonObject) -> object:
    """XML writes the string "5" and the number 5 alike, so the schema decides which is meant."""
    schema = _parameter_schema(key, root)
    if isinstance(schema, dict) and schema.get("type") == "string":
        return text
    values = []
    with contextlib.suppress(ValueError):
        values.append(_LOOSE_JSON.decode(text))
    values = [value for value in values if not isinstance(value, str)]
    for value in *values, text:
        if fits(value, schema, root):
            return value
    # Qwen's template shows the model its earlier calls with Python's True and None.
    with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError):
        values.append(_JSON.decode(json.dumps(ast.literal_eval(text.strip()))))
    return next((value for value in values if not isinstance(value, str)), text)


def _parameter_schema(key: str, root: Any) -> object:
    """A schema that no grammar was made from may be anything. The value is then left a string."""
    try:
        schema: Any = resolve(root["$ref"], root) if "$ref" in root else root
        return schema.get("properties", {}).get(key, schema.get("additionalProperties", True))
    except Exception:
        return {"type": "string"}
