"""What a model writes around its thought and its tool calls, and how to find that out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tokensampler.controls.spelling import Spelling, spelling_of
from tokensampler.stages.settings import LONGEST_SEQUENCE, token_sequence
from tokensampler.typing import Tokenizer

Marker: TypeAlias = str | int | Sequence[int]

# The tokens by which a family is known, and its markers. Where a thought is a message of its own,
# it lasts until the answer's message has begun, or a call's, which the third text starts.
_THOUGHTS = {
    "<think> </think>": ("<think>", "</think>"),
    "<longcat_think> </longcat_think>": ("<longcat_think>", "</longcat_think>"),
    "<|think:start|> <|think:end|>": ("<|think:start|>", "<|think:end|>"),
    "<|channel> <channel|>": ("<|channel>thought", "<channel|>"),
    "<|open|> <|close|> <|sep|> <|end_of_msg|>": ("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    "<|start|> <|message|> <|eom|>": (
        "to=self<|message|>",
        "<|eom|><|start|>assistant to=user<|message|>",
        "<|message|><atem:function_calls>",
    ),
    "<|start|> <|message|> <|end|> <|channel|>": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
        "<|channel|>commentary",
    ),
    "<seed:think> </seed:think>": ("<seed:think>", "</seed:think>"),
    "[THINK] [/THINK]": ("[THINK]", "[/THINK]"),
}
# A family is known by the start of its calls, or else by the token that follows the two markers.
_CALLS = [
    ("<minimax:tool_call>", "</minimax:tool_call>"),
    ("<|tool_call>", "<tool_call|>"),
    ("<start_function_call>", "<end_function_call>"),
    ("<longcat_tool_call>", "</longcat_tool_call>"),
    ("<|tool_call_start|>", "<|tool_call_end|>"),
    ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    ("<function name=", "</function>"),
    ("[TOOL_CALLS]", ""),
    ("<atem:function_calls>", "</atem:function_calls>"),
    ("<seed:tool_call>", "</seed:tool_call>"),
    ("<tool_call>", "</tool_call>"),
    ("<|open|>tools<|sep|>", "<|close|>tools<|sep|>", "<|end_of_msg|>"),
    ("<|channel|>commentary", "<|call|>", "<|call|>"),
]
_LONGEST_TEXT = 16 * LONGEST_SEQUENCE  # a longer marker is refused without being encoded


@dataclass(frozen=True)
class Markers:
    """The ids of each marker, which are empty for one that the model does not have.

    `Markers(start, end)` alone knows nothing of whitespace, characters or turns.

    Attributes:
        header: what the chat template writes before the assistant's turn.
        are_texts: whether a start or an end of several tokens counts in any other split too.
        call_message: the start of a call that is a message of its own, and so ends the thought.
    """

    start: tuple[int, ...]
    end: tuple[int, ...]
    call_start: tuple[int, ...] = ()
    call_end: tuple[int, ...] = ()
    header: bytes = b""
    are_texts: bool = False
    spelling: Spelling | None = None
    call_message: tuple[int, ...] = ()


def markers_of(
    tokenizer: Tokenizer, given: Sequence[Marker] | None = None, name: str = "markers"
) -> Markers:
    """The tokenizer's own, with the thought's (start, end) as given. Errors call that `name`."""
    spelling = spelling_of(tokenizer)

    def ids_of(marker: Marker) -> tuple[int, ...]:
        if not isinstance(marker, str):
            return token_sequence(name, marker)
        if len(check_text(name, marker)) > _LONGEST_TEXT:
            raise ValueError(f"{name} must each be at most {_LONGEST_TEXT:,} characters long")
        token = spelling.tag(marker)  # encoding may put a space before it
        ids = tokenizer.encode(marker, add_special_tokens=False) if token is None else [token]
        return token_sequence(name, ids)

    if given is not None and (not isinstance(given, tuple | list) or len(given) != 2):
        raise TypeError(f"{name} must be (start, end), as texts or ids, but is {given!r:.60}")
    thought = _own_thought(tokenizer, spelling) if given is None else given
    start, end, message = [*map(ids_of, thought), (), (), ()][:3]
    if thought and start == end:
        raise ValueError(f"{name} must have a start and an end that differ, but both are {end}")
    call_start, call_end = (ids_of(text) if text else () for text in _call(tokenizer, spelling))
    header = _header(tokenizer, b"".join(spelling[token] for token in start).strip())
    are_texts = all(isinstance(marker, str) for marker in thought)
    return Markers(start, end, call_start, call_end, header, are_texts, spelling, message)


def check_text(name: str, text: str) -> str:
    """JSON can hold half of a surrogate pair, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} holds the lone surrogate {text[error.start]!a}") from None
    return text


def _own_thought(tokenizer: Tokenizer, spelling: Spelling) -> Sequence[Marker]:
    for names in ("think_start", "think_end"), ("think_start_tokens", "think_end_tokens"):
        if all(markers := [getattr(tokenizer, name, ()) for name in names]):  # mlx-lm's
            return markers
    for tokens, texts in _THOUGHTS.items():
        if None not in map(spelling.tag, tokens.split()):
            return texts
    return ()


def _call(tokenizer: Tokenizer, spelling: Spelling) -> Sequence[str]:
    if start := getattr(tokenizer, "tool_call_start", None):  # mlx-lm's
        return start, getattr(tokenizer, "tool_call_end", "")
    template = str(getattr(tokenizer, "chat_template", ""))
    named = [call for call in _CALLS if call[0] in template]
    held = [call for call in _CALLS if spelling.tag(call[2 if call[2:] else 0]) is not None]
    return [*named, *held, ("", "")][0][:2]


def _header(tokenizer: Tokenizer, start: bytes) -> bytes:
    chat = [{"role": "user", "content": "\ue000"}]
    try:
        render = tokenizer.apply_chat_template  # type: ignore[attr-defined]
        closed, opened = (
            render(chat, tokenize=False, add_generation_prompt=is_open).split("\ue000")[-1].encode()
            for is_open in (False, True)
        )
    except Exception:  # there is no template, or one that wants another chat: it can raise anything
        return b""
    opened = opened.partition(start)[0] if start else opened
    # Leave out the end of the user's turn: the header also follows a tool's turn, which may end in
    # another way.
    header: bytes = opened.removeprefix(closed.rstrip()).rstrip() or opened.rstrip()
    return header
