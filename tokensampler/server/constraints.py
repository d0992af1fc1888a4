"""The grammar that a request's `response_format`, `tool_choice` and their like ask for."""

import json
import reprlib
from typing import TYPE_CHECKING, Any, NamedTuple

from mlx_lm.tokenizer_utils import TokenizerWrapper

from tokensampler.server.bodies import Body, ChatBody, Json

if TYPE_CHECKING:
    from tokensampler.grammar import Grammar

_ANY_OBJECT: Json = {"type": "object"}
_NO_ARGUMENTS: Json = {"type": "object", "properties": {}, "additionalProperties": False}
# The spacing of json.dumps. Given free whitespace, a model may never write anything else.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_PROSE = {"title", "description", "default", "examples", "$comment"}
_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_STRUCTURED = {"json": "json_schema", "regex": "regex", "choice": "choice", "lark": "lark"}


class Format(NamedTuple):
    """What the answer's text must be."""

    field: str
    kind: str  # the method of Grammar that takes the source
    source: Any


class Constraint(NamedTuple):
    grammar: "Grammar"
    allows_calls: bool


def constraint_for(body: Body, tokenizer: TokenizerWrapper) -> Constraint | None:
    wanted = _format(body)
    functions, required = _functions(body) if isinstance(body, ChatBody) else ([], False)
    if required:
        calls = _calls(body, "tool_choice", functions, tokenizer)
        return Constraint(
            _compile(body, Format("tool_choice", "lark", f"start: calls\n{calls}"), tokenizer), True
        )
    if wanted is None:
        return None
    grammar = _compile(body, wanted, tokenizer)
    if not functions or not tokenizer.has_tool_calling:
        return Constraint(grammar, False)
    if wanted.kind != "json_schema":
        raise body.error(wanted.field, 'cannot be used with tools, unless tool_choice is "none"')
    schema = json.loads(wanted.source) if isinstance(wanted.source, str) else wanted.source
    calls = _calls(body, wanted.field, functions, tokenizer)
    either = f"start: calls | answer\nanswer: {_json(schema)}\n{calls}"
    return Constraint(_compile(body, Format("tools", "lark", either), tokenizer), True)


def _compile(body: Body, wanted: Format, tokenizer: TokenizerWrapper) -> "Grammar":
    with body.blaming(wanted.field, (ModuleNotFoundError, TypeError, ValueError)):
        from tokensampler.grammar import Grammar  # an extra, which other requests do without

        thinking = isinstance(body, ChatBody) and tokenizer.has_thinking
        grammar: Grammar = getattr(Grammar, wanted.kind)(
            wanted.source, tokenizer, thinking=thinking
        )
        return grammar


def _format(body: Body) -> Format | None:
    formats = [
        Format(field, kind, source)
        for field, kind, source in [
            ("json_schema", "json_schema", body.json_schema),
            ("guided_regex", "regex", body.guided_regex),
            ("guided_choice", "choice", body.guided_choice),
            ("response_format", "json_schema", _response_schema(body)),
        ]
        if source is not None
    ]
    for key, source in (body.structured_outputs or {}).items():
        if source is None or source is False or key == "disable_fallback":
            continue
        if key == "json_object":
            key, source = "json", _ANY_OBJECT
        if key not in _STRUCTURED:
            allowed = f"{', '.join(_STRUCTURED)} or json_object"
            raise body.error("structured_outputs", f"takes {allowed}, not {reprlib.repr(key)}")
        formats.append(Format("structured_outputs", _STRUCTURED[key], source))
    if len(formats) > 1:
        raise body.error(formats[0].field, f"and {formats[1].field} each set the answer's format")
    return formats[0] if formats else None


def _response_schema(body: Body) -> object:
    given = body.response_format
    kind = given.get("type") if given else "text"
    if not given or kind == "text":
        return None
    if kind == "json_object":
        return given.get("schema") or _ANY_OBJECT  # llama.cpp takes a schema here
    if kind != "json_schema":
        problem = f'must have the type "text", "json_object" or "json_schema", not {kind!r:.60}'
        raise body.error("response_format", problem)
    wrapper = given.get("json_schema") or given
    if not isinstance(wrapper, dict) or not isinstance(wrapper.get("schema"), dict):
        raise body.error("response_format", "must hold a schema, as json_schema.schema")
    return wrapper["schema"]


def _functions(body: ChatBody) -> tuple[list[Json], bool]:
    """The functions that the model may call, and whether it must call one."""
    offered = [tool.get("function") for tool in body.tools or ()]
    functions = [f for f in offered if isinstance(f, dict) and isinstance(f.get("name"), str)]
    choice = body.tool_choice
    if choice in (None, "auto", "none"):
        return [] if choice == "none" else functions, False
    if isinstance(choice, dict):
        named, subset = [choice], choice.get("allowed_tools")
        if isinstance(subset, dict) and subset.get("mode") == "required":
            named = subset["tools"] if isinstance(subset.get("tools"), list) else []
        try:
            names = [each["function"]["name"] for each in named]
        except (KeyError, TypeError):
            problem = 'must name a function, or list allowed_tools with the mode "required"'
            raise body.error("tool_choice", problem) from None
        functions = [function for function in functions if function["name"] in names]
    if not functions:
        raise body.error("tool_choice", "asks for a function that tools does not hold")
    return functions, True


def _calls(body: Body, field: str, functions: list[Json], tokenizer: TokenizerWrapper) -> str:
    """Lark rules for `calls`, in the model's format."""
    one = isinstance(body, ChatBody) and (
        body.parallel_tool_calls is False
        or (isinstance(body.tool_choice, dict) and "function" in body.tool_choice)
    )
    call = '{"name": "f", "arguments": {"a": 1}}'
    if _parses(tokenizer, call) and tokenizer.tool_call_end:
        inside, repeat = "call", "" if one else '("\\n"? block)*'
    elif _parses(tokenizer, f"[{call}]"):
        inside, repeat = '"[" call "]"' if one else '"[" call (", " call)* "]"', ""
    else:
        raise body.error(field, "with tools needs a model that writes its tool calls as JSON")
    start = _marker(tokenizer.tool_call_start, tokenizer.tool_call_start_tokens)
    end = _marker(tokenizer.tool_call_end, tokenizer.tool_call_end_tokens)
    rules = [
        f'calls: "\\n"? "\\n"? block {repeat}',
        f'block: {start} "\\n"? {inside} "\\n"? {end}',
        "call: " + " | ".join(f"call_{index}" for index in range(len(functions))),
    ]
    for index, function in enumerate(functions):
        head = f'{{"name": {json.dumps(function["name"])}, "arguments": '
        schema = function.get("parameters") or _NO_ARGUMENTS
        if not isinstance(schema, dict):
            raise body.error("tools", "must give each function's parameters as a JSON schema")
        rules.append(f'call_{index}: {json.dumps(head)} {_json(_ANY_OBJECT | schema)} "}}"')
    return "\n".join(rules)


def _parses(tokenizer: TokenizerWrapper, text: str) -> bool:
    """Whether the model's tool parser reads the text as the call f(a=1)."""
    try:
        parsed = tokenizer.tool_parser(text, None)
    except Exception:  # each parser has errors of its own, and a model may have no parser
        return False
    return bool(parsed == {"name": "f", "arguments": {"a": 1}})


def _marker(text: str, ids: tuple[int, ...]) -> str:
    """A text never matches a special token, so a marker of one token is given by its id."""
    if len(ids) == 1:
        return f"<[{ids[0]}]>"
    return json.dumps(text) if text else ""


def _json(schema: Json) -> str:
    return "%json " + json.dumps({**_bare(schema), "x-guidance": _SPACING})


def _bare(schema: Any) -> Any:
    """The schema without its prose, which would count against a grammar's limit of size."""
    if isinstance(schema, list):
        return [_bare(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    bare = {}
    for key, value in schema.items():
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            bare[key] = {name: _bare(each) for name, each in value.items()}
        elif key not in _PROSE:
            bare[key] = value if key in ("const", "enum") else _bare(value)
    return bare
