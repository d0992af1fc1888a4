"""How each family of models writes a tool call, and which family a tokenizer belongs to."""

from typing import Literal, NamedTuple

GEMMA_QUOTE = '<|"|>'
PARAMETER_END = "</parameter>"


class CallFormat(NamedTuple):
    """A call is `start`, the name between `before` and `after`, the arguments, `tail` and `end`."""

    signs: tuple[str, ...]  # a chat template that holds all of these writes this format
    start: str
    end: str
    before: str = '{"name": "'
    after: str = '", "arguments": '
    arguments: Literal["json", "xml", "gemma"] = "json"
    tail: str = "}"
    is_padded: bool = True  # a newline may stand inside the markers, and between calls
    is_list: bool = False  # all calls stand in one JSON list, after one `start`

    @property
    def is_json(self) -> bool:
        """Whether the whole call is a JSON object, and not only its arguments."""
        return self.before.startswith("{")


_TAGS = "<tool_call>", "</tool_call>"
_GEMMA_TAGS = "<|tool_call>", "<tool_call|>"
_MISTRAL = "[TOOL_CALLS]"

# By the names of mlx-lm's parsers, and in the order in which it tries their signs. LongCat, GLM and
# Laguna also have tags of their own for arguments, but their parsers read JSON too.
FORMATS = {
    "gemma4": CallFormat(_GEMMA_TAGS, *_GEMMA_TAGS, "call:", "", "gemma", "", is_padded=False),
    "longcat": CallFormat(("<longcat_tool_call>",), "<longcat_tool_call>", "</longcat_tool_call>"),
    "glm47": CallFormat(("<arg_key>",), *_TAGS),
    "laguna": CallFormat(("<arg_key>",), *_TAGS),
    "qwen3_coder": CallFormat(
        ("<tool_call>\n<function=",), *_TAGS, "<function=", ">\n", "xml", "</function>"
    ),
    "mistral_args": CallFormat(
        (_MISTRAL, "[ARGS]"), _MISTRAL, "", "", "[ARGS]", tail="", is_padded=False
    ),
    "mistral": CallFormat((_MISTRAL,), _MISTRAL, "", is_list=True),
    "json_tools": CallFormat(("<tool_call>", "tool_call.name"), *_TAGS),
    "hermes": CallFormat(("<tool_call>", "tool_call.name"), *_TAGS),
}


def format_name(tokenizer: object) -> str | None:
    """The name of the model's format. It is not in FORMATS if only mlx-lm knows that format."""
    template = getattr(tokenizer, "chat_template", None) or ""
    text = " ".join(template.values()) if isinstance(template, dict) else str(template)
    text = text.replace("\\n", "\n")
    shown = (name for name, each in FORMATS.items() if all(sign in text for sign in each.signs))
    found = next(shown, None)
    # A checkpoint can name its parser, which then outranks the template.
    named: str | None = getattr(tokenizer, "init_kwargs", {}).get("tool_parser_type")
    if parser := getattr(tokenizer, "tool_parser", None):
        named = parser.__module__.rpartition(".")[2]
    return found if named is None or (named, found) == ("mistral", "mistral_args") else named


def call_format(tokenizer: object, name: str | None) -> CallFormat:
    """The format of this name, or else the model's own."""
    found = format_name(tokenizer) if name is None else name
    if isinstance(found, str) and found in FORMATS:
        return FORMATS[found]
    names = ", ".join(FORMATS)
    if name is not None:
        raise ValueError(f"format must be one of {names}, but is {name!r:.60}")
    if found is None:
        raise ValueError(
            "the chat template shows no format of tool calls: use a model that has one, or give "
            f"Grammar.tools one of these as format=: {names}"
        )
    raise ValueError(f"the model's format of tool calls is {found}, which is none of {names}")
