"""A JSON schema as users have it, checked and turned into the text that llguidance compiles."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, TypeAlias

import llguidance

from tokensampler.grammar.strings import EXACT_FORMATS, FORMAT_PATTERNS
from tokensampler.replies.validity import JsonObject, resolve

SIZE_LIMIT = 1 << 17  # characters of a schema's compact JSON, a pattern, all choices or Lark
SAVED_LIMIT = 1 << 23  # of a schema's text as given, with its indents, escapes and descriptions
OPTIONAL_LIMIT = 2000  # optional properties of one object; a mask's work grows as their square
DEPTH_LIMIT = 64  # objects and arrays inside each other
# llguidance follows each $ref or rule by recursion, and a chain of a few thousand levels overflows
# the stack. This bounds the longest chain, whatever order they are followed in.
RECURSION_LIMIT = 1200
_EXACT_INTEGERS = 2**53  # llguidance holds a number as a double
_BEYOND_INT64 = 2**63 - 512  # as a double, a bound this large overflows its integers
_MOST_DIGITS, _MOST_DECIMALS = 15, 6  # a double holds 15, and llguidance's multipleOf has a limit

# As json.dumps writes it. Given free whitespace, a model may never write anything else.
SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# An object's optional properties and a union's branches are each an item of the parser. A schema's
# own limits bound those, so llguidance's are set where a reply does not meet them.
SCHEMA_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=200_000,
    step_max_items=5_000_000,
    step_lexer_fuel=20_000_000,
    verbose_errors=False,
)

_PROSE = {"$comment", "title", "description", "default", "examples"}
_ANNOTATIONS = {"$schema", "$id", "x-guidance", *_PROSE}
# Generators of schemas write these. They constrain nothing, but llguidance refuses them.
_IDLE = [
    ("required", None),
    ("properties", None),
    ("uniqueItems", False),
    ("propertyNames", {"type": "string"}),
]
_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
CONSTRAINTS = {
    *("type", "enum", "const", "$ref", "anyOf", "allOf", "oneOf", "not", "if"),
    *("properties", "patternProperties", "additionalProperties", "required"),
    *("minProperties", "maxProperties", "items", "prefixItems", "minItems", "maxItems"),
    *("pattern", "format", "minLength", "maxLength", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
}


class PydanticModel(Protocol):
    def model_json_schema(self) -> Mapping[str, object]: ...


Schema: TypeAlias = Mapping[str, object] | str | bytes | PydanticModel


def schema_text(given: Schema, max_digits: int | None = None) -> str:
    """The schema as llguidance should follow it: compact, without prose, and exact."""
    schema = loaded(given)
    # JSON Schema ignores unknown keys, so an example or a wrapper would allow any JSON at all.
    unknown = [key for key in schema if key not in _ANNOTATIONS]
    if unknown and CONSTRAINTS.isdisjoint(schema):
        cure = 'pass what is under "schema"' if "schema" in schema else 'it needs a "type"'
        raise ValueError(f"schema has the keys {unknown!r:.80} and constrains nothing: {cure}")
    return compact(prepared(schema, max_digits))


def loaded(given: object) -> JsonObject:
    """The schema as a mapping that is within the limits."""
    schema = given
    if isinstance(given, str | bytes):
        if len(given) > SAVED_LIMIT:
            raise ValueError(f"schema's text is over the limit of {SAVED_LIMIT:,} characters")
        try:
            text = given.removeprefix("\ufeff") if isinstance(given, str) else given
            schema = json.loads(text, parse_float=lambda number: _whole(float(number)))
        except RecursionError:
            raise _too_deep() from None
        except ValueError as error:
            raise ValueError(f"schema is not valid JSON: {error}") from None
    elif hasattr(given, "model_json_schema"):
        schema = json.loads(json.dumps(given.model_json_schema()), object_hook=_set_as_list)
    if not isinstance(schema, Mapping):
        raise TypeError(
            "schema must be a dict, the JSON text of an object or a pydantic model, "
            f"but is {given!r:.60}"
        )
    references = _Survey(schema).references
    if sum(references.values()) > RECURSION_LIMIT:
        raise ValueError(
            f"schema has {len(references)} different $ref, whose depths add up to more than the "
            f"limit of {RECURSION_LIMIT:,} levels"
        )
    return schema


def _set_as_list(schema: dict[str, object]) -> dict[str, object]:
    """A grammar cannot forbid repeats. pydantic merges them, which can only break a minItems."""
    if schema.get("uniqueItems") is True and schema.get("minItems", 0) in (0, 1):
        del schema["uniqueItems"]
    return schema


def compact(schema: object) -> str:
    try:
        text = json.dumps(
            schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_as_dict
        )
    except (TypeError, ValueError) as error:
        raise ValueError(f"schema cannot be written as JSON: {error}") from None
    check_size("schema", len(text))
    return text


def prepared(schema: JsonObject, max_digits: int | None) -> dict[str, Any]:
    """A copy without prose, in which llguidance allows no more than a reader accepts."""
    copy: dict[str, Any] = _copied(schema, max_digits)
    _list_keys(copy, copy, 0)
    return copy


def _copied(schema: Any, max_digits: int | None) -> Any:
    if isinstance(schema, list | tuple):
        return [False if each == {"not": {}} else _copied(each, max_digits) for each in schema]
    if not isinstance(schema, Mapping):
        return _whole(schema)
    copy: dict[str, Any] = {}
    for key, value in schema.items():
        if key in _NAMED_SCHEMAS and isinstance(value, Mapping):
            copy[key] = {name: _copied(each, max_digits) for name, each in value.items()}
        elif key in ("const", "enum"):
            copy[key] = value
        # A mapping under a key of prose may be a schema that a $ref points to.
        elif (key not in _PROSE or isinstance(value, Mapping)) and (key, value) not in _IDLE:
            copy[key] = _copied(value, max_digits)
    _check_optional(copy)
    _settle_format(copy)
    _bound_numbers(copy, max_digits)
    return copy


def _list_keys(schema: Any, root: JsonObject, added: int) -> int:
    """llguidance lacks propertyNames, so the keys of a dict[Enum, ...] become optional properties.

    Each key repeats the values' schema. `added` and the result count the characters of those.
    """
    for _, inner in _parts(schema):
        added = _list_keys(inner, root, added)
    keys = _keys(schema.get("propertyNames"), root)
    if keys and schema.keys().isdisjoint(("properties", "patternProperties")):
        values = schema.get("additionalProperties", True)
        added += len(keys) * len(compact(values))
        check_size("schema", added)
        del schema["propertyNames"]
        schema.update(properties=dict.fromkeys(keys, values), additionalProperties=False)
        _check_optional(schema)
    return added


def _keys(names: object, root: JsonObject) -> list[str]:
    """The texts that a schema lists, if it says no more than that."""
    if isinstance(names, dict) and names.keys() == {"$ref"}:
        with contextlib.suppress(ValueError):  # llguidance then refuses it
            names = resolve(str(names["$ref"]), root)
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return []
    used = names.keys() - {"type"}
    keys = [names["const"]] if used == {"const"} else names["enum"] if used == {"enum"} else None
    return keys if isinstance(keys, list) and all(isinstance(key, str) for key in keys) else []


def check_max_digits(count: object) -> None:
    if count is not None and (type(count) is not int or not 1 <= count <= _MOST_DIGITS):
        raise ValueError(f"max_digits must be from 1 to {_MOST_DIGITS}, but is {count!r:.60}")


def check_ends(schema: JsonObject) -> None:
    """Refuse a part that must hold itself: llguidance takes it, and the reply never ends."""
    endless = {}
    for _, reference in _Survey(schema).references:
        with contextlib.suppress(ValueError):  # llguidance follows other forms, or refuses them
            endless[reference] = resolve(reference, schema)
    count = None
    while count != len(endless):
        count = len(endless)
        for reference in reversed(list(endless)):
            if _has_end(endless[reference], endless):
                del endless[reference]
    if endless:
        raise ValueError(f"at {next(iter(endless)):.200}: it must hold itself, so it has no end")


def _has_end(schema: Any, endless: Mapping[str, object]) -> bool:
    if not isinstance(schema, dict):
        return True

    def listed(key: str) -> list[Any]:
        return schema[key] if isinstance(schema.get(key), list) else []

    needed = listed("allOf").copy()
    if schema.get("type") == "object" and isinstance(schema.get("properties"), dict):
        needed += [schema["properties"].get(str(name)) for name in listed("required")]
    if schema.get("type") == "array" and schema.get("minItems"):
        needed.append(next(iter(listed("prefixItems")), schema.get("items")))
    branches = listed("anyOf") + listed("oneOf") or [True]
    return (
        str(schema.get("$ref")) not in endless
        and all(_has_end(each, endless) for each in needed)
        and any(_has_end(each, endless) for each in branches)
    )


def fault(schema: JsonObject) -> str | None:
    """Why llguidance cannot follow the schema, with the deepest place that fails alike."""
    shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    cause = refusal(schema)
    if not cause:
        return None
    place, part = "#", schema
    while True:
        for step, inner in _parts(part):
            own = refusal({**shared, **inner})
            # A part with a $ref to elsewhere fails when tried alone, so only a like cause counts.
            if own and own.partition(":")[0] == cause.partition(":")[0]:
                place, cause, part = f"{place}/{step}", own, inner
                break
        else:
            return f"at {place}: {cause:.300}"


def refusal(schema: JsonObject) -> str:
    """llguidance's reason for refusing the schema, or "" if it takes it."""
    try:
        definition = llguidance.LLMatcher.grammar_from_json_schema(compact(schema), SPACING)
    except ValueError as error:
        return str(error)
    return llguidance.LLMatcher.validate_grammar(definition, limits=SCHEMA_LIMITS).strip()


def _parts(schema: JsonObject) -> Iterator[tuple[str, JsonObject]]:
    """The schemas just inside this one, each with its path. Definitions come first."""
    for key in sorted(schema.keys() - {"const", "enum", "x-guidance"}, key=str):
        value = schema[key]
        if isinstance(value, list) or (key in _NAMED_SCHEMAS and isinstance(value, dict)):
            inside = enumerate(value) if isinstance(value, list) else value.items()
            yield from ((f"{key}/{name}", each) for name, each in inside if isinstance(each, dict))
        elif isinstance(value, dict):
            yield key, value


def _check_optional(schema: JsonObject) -> None:
    names, required = schema.get("properties"), schema.get("required")
    needed = len(required) if isinstance(required, list) else 0
    if isinstance(names, dict) and len(names) - needed > OPTIONAL_LIMIT:
        raise ValueError(f"schema is over the limit of {OPTIONAL_LIMIT:,} optional properties")


def _settle_format(schema: dict[str, Any]) -> None:
    """JSON Schema takes an unknown format for an annotation, and llguidance refuses it."""
    name = schema.get("format")
    if not isinstance(name, str):
        return
    if name not in FORMAT_PATTERNS:
        del schema["format"]
    elif name in EXACT_FORMATS:
        exact = {"pattern": f"^(?:{FORMAT_PATTERNS[name]})$"}
        if "pattern" not in schema:
            schema |= exact
        elif schema["pattern"] != exact["pattern"] and isinstance(schema.get("allOf", []), list):
            schema["allOf"] = [*schema.get("allOf", []), exact]


def _bound_numbers(schema: dict[str, Any], digits: int | None) -> None:
    """Narrow bounds that llguidance cannot hold, and apply max_digits. Bounds forbid exponents."""
    kinds = schema.get("type")
    kinds = kinds if isinstance(kinds, list) else [kinds]
    if "integer" not in kinds and "number" not in kinds:
        return
    digits = digits if schema.keys().isdisjoint(("const", "enum")) else None
    for key, sign in ("minimum", -1), ("maximum", 1):
        given = schema.get(key)
        size = sign * given if isinstance(given, int | float) else 0
        if digits and (key not in schema or size >= 10**digits - 1):
            schema[key] = sign * (10**digits - 1)
        # llguidance narrows only an integer's maximum by itself.
        elif _BEYOND_INT64 <= size < math.inf and (sign < 0 or "number" in kinds):
            schema[key] = sign * 10**18
    if digits and "number" in kinds:
        schema.setdefault("multipleOf", float(f"1e-{min(digits, _MOST_DECIMALS)}"))


def check_size(name: str, size: int) -> None:
    if size > SIZE_LIMIT:
        raise ValueError(f"{name} is over the limit of {SIZE_LIMIT:,} characters")


def _whole(value: object) -> object:
    """JSON Schema takes 20.0 for an integer, as some tools write it, and llguidance does not."""
    if isinstance(value, float) and value.is_integer() and abs(value) <= _EXACT_INTEGERS:
        return int(value)
    return value


def _as_dict(value: object) -> dict[object, object]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds {value!r:.60}")
    return dict(value)


def _too_deep() -> ValueError:
    return ValueError(f"schema is nested deeper than the limit of {DEPTH_LIMIT} levels")


class _Survey:
    """One pass over a schema, which stops at the first limit: a dict can even hold itself."""

    def __init__(self, schema: JsonObject) -> None:
        self.size = 0
        self.references: dict[tuple[int, str], int] = {}  # the greatest depth of each
        self.visit(schema)

    def visit(self, value: object, depth: int = 1, base: int = 0, literal: bool = False) -> None:
        """`base` stands for the $id that a $ref is relative to. `literal` is in a const or enum."""
        self.size += 1 + (len(value) if isinstance(value, str) else 0)
        check_size("schema", self.size)
        if isinstance(value, Mapping | list | tuple) and depth > DEPTH_LIMIT:
            raise _too_deep()
        if isinstance(value, Mapping):
            if isinstance(value.get("$id", value.get("id")), str):
                base = self.size
            if isinstance(target := value.get("$ref"), str):
                self.references[base, target] = max(depth, self.references.get((base, target), 0))
            for key, item in value.items():
                if not literal and key in _PROSE and isinstance(item, str):
                    continue
                self.visit(key)
                self.visit(item, depth + 1, base, literal or key in ("const", "enum"))
        elif isinstance(value, list | tuple):
            for item in value:
                self.visit(item, depth + 1, base, literal)
        elif literal and isinstance(value, int) and abs(value) > _EXACT_INTEGERS:
            raise ValueError(
                "schema has an integer beyond 2^53 in a const or an enum, which would be rounded: "
                "make it a string"
            )
