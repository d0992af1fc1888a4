"""The grammar that a request's `response_format`, `tool_choice` and their like ask for."""

import functools
import json
import logging
import reprlib
import threading
from typing import TYPE_CHECKING, NamedTuple

from mlx_lm.tokenizer_utils import TokenizerWrapper

from tokensampler.replies.formats import format_name
from tokensampler.server.schema.bodies import Body, ChatBody, Json

if TYPE_CHECKING:
    from tokensampler.grammar import Grammar

_ANY_OBJECT: Json = {"type": "object"}
_STRUCTURED = {"json": "json_schema", "regex": "regex", "choice": "choice", "lark": "lark"}
_REFUSALS = ModuleNotFoundError, TypeError, ValueError
_tables = threading.Lock()

log = logging.getLogger(__name__)


class Format(NamedTuple):
    """What the answer's text must be."""

    field: str
    kind: str  # the method of Grammar that takes the source
    source: object


class Guidance(NamedTuple):
    """A request's grammar. Its `kind` is the method that made it, or "strict" with free text."""

    grammar: "Grammar"
    kind: str


def constraint_for(body: Body, tokenizer: TokenizerWrapper) -> Guidance | None:
    wanted = _format(body)
    functions, required = _functions(body) if isinstance(body, ChatBody) else ([], False)
    if required:
        return _with_tools(body, "tool_choice", functions, tokenizer, required=True)
    has_tools = bool(functions) and tokenizer.has_tool_calling
    if wanted is None:
        return _strict(body, functions, tokenizer) if has_tools else None
    with body.blaming(wanted.field, _REFUSALS):
        grammar = _grammar(body, tokenizer, wanted.kind, wanted.source)
    if not has_tools:
        return Guidance(grammar, wanted.kind)
    if wanted.kind != "json_schema":
        raise body.error(wanted.field, 'cannot be used with tools, unless tool_choice is "none"')
    return _with_tools(body, "tools", functions, tokenizer, answer=wanted.source)


def _with_tools(
    body: Body, field: str, functions: list[Json], tokenizer: TokenizerWrapper, **options: object
) -> Guidance:
    if format_name(tokenizer) == "mistral_args":  # a seed keeps the list that it has always given
        options["format"] = "mistral"
    with body.blaming(field, _REFUSALS):
        return Guidance(_tool_grammar(body, functions, tokenizer, options), "tools")


def _strict(body: Body, functions: list[Json], tokenizer: TokenizerWrapper) -> Guidance | None:
    """A tool that is not strict was promised nothing, so it may have any arguments."""
    if not any(function.get("strict") is True for function in functions):
        return None
    loose = {"parameters": _ANY_OBJECT}
    functions = [each if each.get("strict") is True else each | loose for each in functions]
    try:
        return Guidance(_tool_grammar(body, functions, tokenizer, {}), "strict")
    except _REFUSALS as error:
        log.warning("Strict tools get no grammar, so their calls are checked afterwards: %s", error)
        return None


def _tool_grammar(
    body: Body, functions: list[Json], tokenizer: TokenizerWrapper, options: Json
) -> "Grammar":
    one = isinstance(body, ChatBody) and (
        body.parallel_tool_calls is False
        or (isinstance(body.tool_choice, dict) and "function" in body.tool_choice)
    )
    tools = [{"type": "function", "function": function} for function in functions]
    return _grammar(body, tokenizer, "tools", tools, parallel=not one, **options)


def _grammar(
    body: Body, tokenizer: TokenizerWrapper, kind: str, source: object, **options: object
) -> "Grammar":
    options["thinking"] = isinstance(body, ChatBody) and tokenizer.has_thinking
    if kind in ("json_schema", "tools"):
        options["max_digits"] = body.max_digits
    return _cached(tokenizer, kind, json.dumps([source, options]))


@functools.lru_cache(maxsize=16)
def _cached(tokenizer: TokenizerWrapper, kind: str, arguments: str) -> "Grammar":
    """An agent sends the same tools with each of its requests."""
    from tokensampler.grammar import Grammar  # an extra, which other requests do without
    from tokensampler.grammar.vocabulary import vocabulary_of

    with _tables:  # they are large, and requests that come together would each build their own
        vocabulary_of(tokenizer, None)
    source, options = json.loads(arguments)
    grammar: Grammar = getattr(Grammar, kind)(source, tokenizer, **options)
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
    functions = list(body.functions().values())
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
