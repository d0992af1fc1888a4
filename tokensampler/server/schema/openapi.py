"""The server's OpenAPI page, made from the models that read its requests."""

import math

from tokensampler import __version__
from tokensampler.server.schema.bodies import Body, ChatBody, CompletionBody, Json
from tokensampler.settings import SettingError, Settings
from tokensampler.settings.dialects import SERVER
from tokensampler.settings.table import ENTRIES

_IDS = {"type": "array", "items": {"type": "integer", "minimum": 0, "exclusiveMaximum": 1 << 24}}
_FORMS: dict[str, Json] = {
    "number": {"type": "number"},
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "ids": _IDS,
    "sequences": {"type": "array", "items": _IDS | {"minItems": 1}},
    "bias": {"type": ["object", "array"]},
    "texts": {"type": "array", "items": {"type": "string", "minLength": 1}},
    "text": {"type": "string"},
    "loop": {"type": "object", "additionalProperties": {"type": "integer", "minimum": 0}},
    "order": {"type": ["array", "string"]},
}
_ERROR = {
    "type": "object",
    "required": ["message", "type", "param", "code"],
    "properties": {
        "message": {"type": "string"},
        "type": {"type": "string"},
        "param": {"type": ["string", "null"]},
        "code": {"type": ["string", "null"]},
    },
}


def openapi_page(needs_key: bool) -> Json:
    chat = _generation("Continue a chat", "ChatBody")
    name = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
    health = {**_operation("Whether generation is going on", "status"), "security": []}
    return {
        "openapi": "3.1.0",
        "info": {"title": "tokensampler serve", "version": __version__},
        "paths": {
            "/v1/chat/completions": {"post": chat},
            "/chat/completions": {"post": chat},
            "/v1/completions": {"post": _generation("Continue a text", "CompletionBody")},
            "/v1/models": {"get": _operation("List the models", "object", "data")},
            "/v1/models/{name}": {"get": {**_operation("One model", "id"), "parameters": [name]}},
            "/health": {"get": health},
        },
        "components": {
            "schemas": {kind.__name__: _schema(kind) for kind in (ChatBody, CompletionBody)},
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"key": []}] if needs_key else [],
    }


def _schema(kind: type[Body]) -> Json:
    schema = kind.model_json_schema()
    fields = schema["properties"]
    aliases = {spelling: name for spelling, name in SERVER.names.items() if spelling != name}
    fields |= {name: _setting(name) for name in SERVER.names.values()}
    for spelling, name in (kind.SPELLINGS | aliases).items():
        fields[spelling] = {**fields[name], "title": spelling, "description": f"as {name}"}
    for name, off in kind.UNSUPPORTED.items():
        fields[name] = {"enum": [None, *off], "description": "not supported, unless it is off"}
    return schema


def _setting(name: str) -> Json:
    entry = ENTRIES[name]
    schema = dict(_FORMS[entry.form])
    if entry.form in ("number", "count"):
        schema |= _bound(name, "minimum", -1) | _bound(name, "maximum", 1)
    return {"anyOf": [schema, {"type": "null"}], "title": name, "description": entry.help}


def _bound(name: str, key: str, side: int) -> Json:
    """Every range ends at one of a few numbers, so the reader itself is asked where."""

    def takes(number: float) -> bool:
        try:
            return bool(Settings.read({name: number}, SERVER))
        except SettingError:
            return False

    if takes(side * 1e6):
        return {}
    for end in (1000, 2, 1, 0, -1)[::side]:
        if takes(end):
            return {key: end}
        if takes(math.nextafter(end, -side * math.inf)):
            return {f"exclusive{key.title()}": end}
    return {}


def _content(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}


def _operation(summary: str, *keys: str) -> Json:
    answer = {"type": "object", "required": list(keys)}
    failure = {"type": "object", "required": ["error"], "properties": {"error": _ERROR}}
    return {
        "summary": summary,
        "responses": {
            "200": {"description": "The answer", "content": _content(answer)},
            "default": {"description": "An error", "content": _content(failure)},
        },
    }


def _generation(summary: str, body: str) -> Json:
    operation = _operation(summary, "id", "object", "created", "model", "seed", "choices", "usage")
    operation["responses"]["200"]["content"]["text/event-stream"] = {}
    content = _content({"$ref": f"#/components/schemas/{body}"})
    return {**operation, "requestBody": {"required": True, "content": content}}
