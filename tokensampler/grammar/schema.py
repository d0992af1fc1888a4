"""A JSON schema as users have it, checked and turned into the text that llguidance compiles."""

import json
from collections.abc import Mapping
from typing import Protocol, TypeAlias

SIZE_LIMIT = 1 << 17  # characters of a schema's JSON, a pattern, all choices or a Lark grammar
DEPTH_LIMIT = 64  # objects and arrays inside each other
# llguidance follows each $ref or rule by recursion, and a chain of a few thousand levels overflows
# the stack. This bounds the longest chain, whatever order they are followed in.
RECURSION_LIMIT = 1200
_EXACT_INTEGERS = 2**53  # llguidance holds a number as a double

_ANNOTATIONS = {"$schema", "$id", "$comment", "title", "description", "default", "examples"}
_CONSTRAINTS = {
    *("type", "enum", "const", "$ref", "anyOf", "allOf", "oneOf", "not", "if"),
    *("properties", "patternProperties", "additionalProperties", "required"),
    *("minProperties", "maxProperties", "items", "prefixItems", "minItems", "maxItems"),
    *("pattern", "format", "minLength", "maxLength", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
}


class PydanticModel(Protocol):
    def model_json_schema(self) -> Mapping[str, object]: ...


Schema: TypeAlias = Mapping[str, object] | str | bytes | PydanticModel


def schema_text(given: Schema) -> str:
    schema: object = given
    if isinstance(given, str | bytes):
        check_size("schema", len(given))
        try:
            schema = json.loads(given, parse_float=_number)
        except RecursionError:
            raise _too_deep() from None
        except ValueError as error:
            raise ValueError(f"schema is not valid JSON: {error}") from None
    elif hasattr(given, "model_json_schema"):
        schema = given.model_json_schema()
    if not isinstance(schema, Mapping):
        raise TypeError(
            "schema must be a dict, the JSON text of an object or a pydantic model, "
            f"but is {given!r:.60}"
        )
    _check_limits(schema)
    _check_that_it_is_a_schema(schema)
    try:
        text = json.dumps(
            schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_as_dict
        )
    except (TypeError, ValueError) as error:
        raise ValueError(f"schema cannot be written as JSON: {error}") from None
    check_size("schema", len(text))
    return text


def check_size(name: str, size: int) -> None:
    if size > SIZE_LIMIT:
        raise ValueError(f"{name} is over the limit of {SIZE_LIMIT:,} characters")


def _number(text: str) -> float:
    """JSON Schema takes 20.0 for an integer, as some tools write it, and llguidance does not."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) <= _EXACT_INTEGERS else value


def _as_dict(value: object) -> dict[object, object]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds {value!r:.60}")
    return dict(value)


def _too_deep() -> ValueError:
    return ValueError(f"schema is nested deeper than the limit of {DEPTH_LIMIT} levels")


class _Survey:
    """One pass over a schema, which stops at the first limit: a dict can even hold itself."""

    def __init__(self) -> None:
        self.size = 0
        self.references: dict[tuple[int, str], int] = {}  # the greatest depth of each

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


def _check_limits(schema: Mapping[str, object]) -> None:
    survey = _Survey()
    survey.visit(schema)
    if sum(survey.references.values()) > RECURSION_LIMIT:
        raise ValueError(
            f"schema has {len(survey.references)} different $ref, whose depths add up to more "
            f"than the limit of {RECURSION_LIMIT:,} levels"
        )


def _check_that_it_is_a_schema(schema: Mapping[str, object]) -> None:
    """JSON Schema ignores unknown keys, so an example or a wrapper would allow any JSON at all."""
    unknown = [key for key in schema if key not in _ANNOTATIONS and key != "x-guidance"]
    if unknown and _CONSTRAINTS.isdisjoint(schema):
        cure = 'pass what is under "schema"' if "schema" in schema else 'it needs a "type"'
        raise ValueError(f"schema has the keys {unknown!r:.80} and constrains nothing: {cure}")
