"""Whether a value fits a JSON schema."""

import contextlib
import functools
import urllib.parse
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import TYPE_CHECKING, Any, TypeAlias

from tokensampler.extras import needs_extra

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

JsonObject: TypeAlias = Mapping[str, Any]

_PATTERN_SECONDS = 0.1


def fits(value: object, schema: object, root: JsonObject | None = None) -> bool:
    """A `$ref` points into `root`, if one is given. Nothing fits a schema that is at fault."""
    whole: Any = schema if root is None else root
    draft = ""
    if isinstance(whole, Mapping) and "$schema" in whole:
        # Where it meets this key, jsonschema goes back to its own class, which lacks our keywords.
        whole = dict(whole)
        draft = str(whole.pop("$schema"))
    validator = _validator(draft)
    try:
        return bool(
            validator(whole).evolve(schema=whole if root is None else schema).is_valid(value)
        )
    except Exception:  # jsonschema raises whatever a bad schema happens to cause
        return False


def resolve(reference: str, root: JsonObject) -> object:
    """The part of the schema that a `$ref` of the form #/a/b points to."""
    if reference != "#" and not reference.startswith("#/"):
        raise ValueError(f"$ref must start with #/, but is {reference!r:.60}")
    part: Any = root
    for step in urllib.parse.unquote(reference).split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        try:
            part = part[int(step) if isinstance(part, list) else step]
        except (LookupError, TypeError):
            raise ValueError(f"$ref points to nothing: {reference!r:.60}") from None
    return part


@functools.lru_cache(maxsize=8)
def _validator(draft: str) -> "functools.partial[Validator]":
    """Imported late, since few replies need it. With an empty registry it fetches nothing."""
    with needs_extra("grammar"):
        import jsonschema
        import referencing
        import regex

    def pattern(_: object, text: str, value: object, __: object) -> Iterator[Exception]:
        """Match with a time limit: Python's `re` has none, and a pattern could hang a server."""
        if isinstance(value, str) and not regex.search(text, value, timeout=_PATTERN_SECONDS):
            yield jsonschema.ValidationError("it does not match the pattern")

    def multiple_of(_: object, step: float, value: object, __: object) -> Iterator[Exception]:
        """Divide the decimals as they are written: in floats, 0.07 is no multiple of 0.01."""
        if type(value) in (int, float) and Fraction(str(value)) % Fraction(str(step)):
            yield jsonschema.ValidationError("it is no multiple of the step")

    keywords = {"pattern": pattern, "multipleOf": multiple_of}
    stock = jsonschema.Draft202012Validator
    with contextlib.suppress(ValueError):  # the draft's name is no URI
        stock = jsonschema.validators.validator_for({"$schema": draft}, default=stock)
    kind = jsonschema.validators.extend(stock, keywords)
    return functools.partial(kind, registry=referencing.Registry())
