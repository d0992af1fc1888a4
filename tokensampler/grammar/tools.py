"""OpenAI's list of tools, checked and turned into the Lark of their calls."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence

from tokensampler.grammar import schema as schemas
from tokensampler.grammar.lark import Lark
from tokensampler.grammar.values import arguments_rule
from tokensampler.replies.calls import NAME
from tokensampler.replies.formats import CallFormat
from tokensampler.replies.validity import JsonObject

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_NEWLINES = r'"\n"? "\n"?'


def parameters_of(tools: object, max_digits: int | None) -> dict[str, JsonObject]:
    """The prepared schema of each tool, by its name."""
    if not isinstance(tools, Sequence) or isinstance(tools, str | bytes):
        raise TypeError(f"tools must be a list in OpenAI's form, but is {tools!r:.60}")
    if not tools:
        raise ValueError("tools must hold at least one tool, but is empty")
    found: dict[str, JsonObject] = {}
    size = 0
    for index, tool in enumerate(tools):
        function = tool.get("function") if isinstance(tool, Mapping) else None
        name = function.get("name") if isinstance(function, Mapping) else None
        if function is None or not isinstance(name, str) or not name:
            shape = '{"type": "function", "function": {"name": ...}}'
            raise ValueError(f"tools[{index}] must be {shape}, but is {tool!r:.80}")
        with _blaming(name):
            if name in found:
                raise ValueError("an earlier tool has the same name")
            given = function.get("parameters") or _NO_ARGUMENTS
            schema = schemas.prepared(schemas.loaded(given), max_digits)
            kinds = schema.get("type", "object")
            if "object" not in (kinds if isinstance(kinds, list) else [kinds]):
                raise ValueError(f"its parameters must be an object, not {kinds!r:.60}")
            schema["type"] = "object"
            text = schemas.compact(schema)
            schemas.check_ends(schema)
            size += len((name + text).encode().decode())  # a lone surrogate raises
        schemas.check_size("tools", size)
        found[name] = json.loads(text)
    return found


def check_each(parameters: Mapping[str, JsonObject]) -> None:
    for name, schema in parameters.items():
        with _blaming(name):
            if cause := schemas.fault(schema):
                raise ValueError(cause)


def calls_rule(
    lark: Lark, parameters: Mapping[str, JsonObject], form: CallFormat, parallel: bool
) -> str:
    """One start marker with what follows it, up to the end marker."""
    if form.arguments != "json":
        check_each(parameters)
    calls = []
    for name, schema in parameters.items():
        with _blaming(name):
            calls.append(_call(lark, name, schema, form))
    inside = call = lark.rule(" | ".join(calls))
    if form.is_list:
        inside = f'"[" {call} (", " {call})* "]"' if parallel else f'"[" {call} "]"'
    pad = _pad(form)
    return lark.rule(
        f"{lark.marker(form.start)} {pad} {inside} {pad * bool(form.end)} {lark.marker(form.end)}"
    )


def reply_rule(block: str, form: CallFormat, parallel: bool, answer: str | None) -> str:
    """A reply without free text: calls, or the answer if there is a rule for one."""
    calls = block
    if form.is_list:
        calls += f" {_pad(form)}"
    elif parallel:
        calls += f" ({_pad(form)} {block})*"
    return f"{_NEWLINES} ({calls} | {answer})" if answer else f"{_NEWLINES} {calls}"


def _pad(form: CallFormat) -> str:
    return r'"\n"?' if form.is_padded else ""


def _call(lark: Lark, name: str, schema: JsonObject, form: CallFormat) -> str:
    if not form.is_json and not re.fullmatch(NAME, name):
        raise ValueError("in this format, a name has only letters, digits and any of _-./:")
    written = json.dumps(name)[1:-1] if form.is_json else name
    head = lark.text(form.before + written + form.after, form.after)
    if form.arguments == "json":
        arguments = lark.json(schema)
    else:
        arguments = arguments_rule(lark, schema, form.arguments)
    return f"{head} {arguments} {lark.text(form.tail, form.tail)}"


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise ValueError(f"tool {name!r:.80}: its schema is nested too deeply") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"tool {name!r:.80}: {error}") from None
