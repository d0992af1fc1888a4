"""Tools with ordinary pydantic models, and a tokenizer for each format of calls."""

import datetime
import enum
import functools
import uuid
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from tests.support.tiny_models import tiny_tokenizer

QUOTE = '<|"|>'
# Each format's signs in a chat template, and the added tokens of its models.
FAMILIES = {
    "json_tools": ("<tool_call> tool_call.name", ["<tool_call>", "</tool_call>"]),
    "mistral": ("[TOOL_CALLS]", ["[TOOL_CALLS]"]),
    "mistral_args": ("[TOOL_CALLS] [ARGS]", ["[TOOL_CALLS]", "[ARGS]"]),
    "qwen3_coder": ("<tool_call>\\n<function=", ["<tool_call>", "</tool_call>"]),
    "gemma4": ("<|tool_call> <tool_call|>", ["<|tool_call>", "<tool_call|>", QUOTE]),
    "longcat": ("<longcat_tool_call>", ["<longcat_tool_call>", "</longcat_tool_call>"]),
    "glm47": ("<tool_call> <arg_key>", ["<tool_call>", "</tool_call>"]),
}
# A call of say(text=...) in each format.
CALLS = {
    "json_tools": '<tool_call>\n{"name": "say", "arguments": {"text": "%s"}}\n</tool_call>',
    "mistral": '[TOOL_CALLS][{"name": "say", "arguments": {"text": "%s"}}]',
    "mistral_args": '[TOOL_CALLS]say[ARGS]{"text": "%s"}',
    "qwen3_coder": "<tool_call>\n<function=say>\n<parameter=text>\n%s\n</parameter>\n</function>\n"
    "</tool_call>",
    "gemma4": f"<|tool_call>call:say{{text:{QUOTE}%s{QUOTE}}}<tool_call|>",
}
# Tokens that run across the edges of markers and values.
MERGED = [">\n", ">{", ">x", "></", "</parameter", "null", "12", '"}', "},", " <"]


@functools.cache
def tokenizer_for(family, has_tokens=True):
    """With or without tokens of their own for the markers. <think> is 257, and </think> 258."""
    tokenizer, (signs, tokens) = tiny_tokenizer(), FAMILIES[family]
    tokenizer.add_tokens(["<think>", "</think>", *MERGED])
    tokenizer.add_tokens(tokens if has_tokens else [], special_tokens=True)
    tokenizer.chat_template = f"{{# {signs} #}}{tokenizer.chat_template}"
    return tokenizer


def tool(name, parameters=None, **more):
    if isinstance(parameters, type):
        parameters = parameters.model_json_schema()
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


class Unit(enum.Enum):
    CELSIUS = "°C"
    FAHRENHEIT = "F"


class Plain(BaseModel, extra="forbid"):
    """What mlx-lm's parsers all read rightly."""

    city: str
    days: int = Field(ge=1, le=14)
    unit: Unit = Unit.CELSIUS
    tags: list[str] = Field([], max_length=2)
    exact: bool = False


class Cat(BaseModel, extra="forbid"):
    kind: Literal["cat"]
    lives: int = Field(9, ge=0, le=9)


class Dog(BaseModel, extra="forbid"):
    kind: Literal["dog"]
    name: str = Field(pattern=r"^[A-Z]\w{0,3}$")


class Node(BaseModel, extra="forbid"):
    label: str = Field(min_length=1, max_length=3)
    child: "Node | None" = None


class Rich(BaseModel, extra="forbid"):
    count: int | None
    either: Annotated[str, Field(max_length=2)] | Annotated[int, Field(ge=100)]
    level: Literal[1, "1", None] = 1
    note: str | None = None
    share: float = Field(0, ge=0, lt=1)
    pet: Annotated[Cat | Dog, Field(discriminator="kind")] | None = None
    pair: tuple[bool, float] = (True, 0)
    scores: dict[str, int] = {}
    day: datetime.date | None = None
    key: uuid.UUID | None = None
    anything: Any = None


TOOLS = [tool("weather", Plain), tool("pets", Rich), tool("tree", Node), tool("clock")]
