"""A JSON object from its bytes, without building the large fields that nobody reads."""

import json
import re
from collections.abc import Container
from json.decoder import JSONArray, JSONObject  # type: ignore[attr-defined]
from typing import Any

from tokensampler.server.errors import ApiError

DEEPEST = 100  # objects and lists inside each other
_SMALL_FIELD = 1 << 16  # characters
_SPACE = re.compile(r"[ \t\n\r]*")
_scan = json.JSONDecoder().scan_once  # type: ignore[attr-defined]


def parse_json(data: bytes, wanted: Container[str]) -> dict[str, Any]:
    """The fields that are wanted or small. As objects, JSON can take 40 times its size."""
    try:
        text = data.decode(json.detect_encoding(data), "surrogatepass")
        start = _after_space(text, 0)
        if not text.startswith("{", start):
            raise ApiError(400, "the request's body must be a JSON object")
        spans, end = JSONObject((text, start + 1), True, _span, None, None)
        if _after_space(text, end) < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
    except UnicodeDecodeError as error:
        raise ApiError(400, f"the request's body must be UTF-8: {error}") from None
    except ValueError as error:
        raise ApiError(400, f"the request's body cannot be read as JSON: {error}") from None
    return {
        name: _scan(text, span.start)[0]
        for name, span in spans.items()
        if name in wanted or len(span) <= _SMALL_FIELD
    }


def _after_space(text: str, start: int) -> int:
    spaces = _SPACE.match(text, start)
    return spaces.end() if spaces else start


def _span(text: str, start: int) -> tuple[range, int]:
    """Check the value that starts here. As json's scanners do, it gives a result and the end."""
    depth = 1

    def skip(text: str, start: int) -> tuple[None, int]:
        nonlocal depth
        if not text.startswith(("[", "{"), start):
            return None, _scan(text, start)[1]
        if (depth := depth + 1) > DEEPEST:
            raise ApiError(400, f"the request's body is nested deeper than {DEEPEST} levels")
        if text[start] == "[":
            _, end = JSONArray((text, start + 1), skip)
        else:
            _, end = JSONObject((text, start + 1), True, skip, None, len)
        depth -= 1
        return None, end

    _, end = skip(text, start)
    return range(start, end), end
