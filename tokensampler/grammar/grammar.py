"""The texts that a request may write, as a value that any number of requests can share."""

import json
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import llguidance

from tokensampler.grammar.matcher import Compiled, Matcher, Thinking
from tokensampler.grammar.schema import RECURSION_LIMIT, Schema, check_size, schema_text
from tokensampler.grammar.vocabulary import Tokenizer, Vocabulary, vocabulary_of

EndTokens: TypeAlias = int | Iterable[int] | None
Marker: TypeAlias = str | Sequence[int]
Markers: TypeAlias = bool | tuple[Marker, Marker]


class Grammar:
    """Made by `json_schema`, `regex`, `choice` or `lark`, which also take:

    Args:
        tokenizer: the model's, from transformers or from `mlx_lm.load`.
        end_tokens: the ids that may end a complete text. By default, the tokenizer's.
        thinking: let the model think first, and apply the grammar to what follows. Give the start
            and the end of the thinking, as texts or as ids, or True for the tokenizer's own.
    """

    def __init__(
        self,
        kind: str,
        definition: str,
        tokenizer: Tokenizer,
        end_tokens: EndTokens,
        thinking: Markers,
    ) -> None:
        vocabulary = vocabulary_of(tokenizer, end_tokens)
        self._kind = kind
        self._thinking = _thinking(thinking, tokenizer, vocabulary)
        try:
            self._compiled = Compiled(definition, vocabulary)
        except ValueError as error:
            raise ValueError(f"this {kind} cannot be compiled: {error}") from None
        if self._thinking and self._compiled.parser.validate_tokens([self._thinking.start[0]]):
            raise ValueError(
                f"thinking starts with token {self._thinking.start[0]}, and so may a text of this "
                f"{kind}: the two cannot be told apart"
            )

    @classmethod
    def json_schema(
        cls,
        schema: Schema,
        tokenizer: Tokenizer,
        *,
        end_tokens: EndTokens = None,
        thinking: Markers = False,
    ) -> "Grammar":
        """JSON that is valid under a schema: a dict, JSON text or a pydantic model."""
        text = _checked("schema", schema_text(schema))
        try:
            # As json.dumps writes it. Given free whitespace, a model may never write anything else.
            definition = llguidance.LLMatcher.grammar_from_json_schema(
                text, {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
            )
        except ValueError as error:
            raise ValueError(f"this schema cannot be compiled: {error}") from None
        return cls("schema", definition, tokenizer, end_tokens, thinking)

    @classmethod
    def regex(
        cls,
        pattern: str,
        tokenizer: Tokenizer,
        *,
        end_tokens: EndTokens = None,
        thinking: Markers = False,
    ) -> "Grammar":
        """A text that the pattern matches whole, in the syntax of Rust's regex crate."""
        definition = llguidance.LLMatcher.grammar_from_regex(_checked("pattern", pattern))
        return cls("pattern", definition, tokenizer, end_tokens, thinking)

    @classmethod
    def choice(
        cls,
        choices: Iterable[str],
        tokenizer: Tokenizer,
        *,
        end_tokens: EndTokens = None,
        thinking: Markers = False,
    ) -> "Grammar":
        """Exactly one of these texts."""
        if isinstance(choices, str | bytes) or not isinstance(choices, Iterable):
            raise TypeError(f"choices must be a list of texts, but is {choices!r:.60}")
        literals, size = [], 0
        for text in choices:
            size += len(_checked("each of choices", text)) + 1
            check_size("choices", size)
            literals.append(json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f"))
        if not literals:
            raise ValueError("choices must hold at least one text, but is empty")
        # As one lexeme they share a trie. As a rule, each would be an item of the parser.
        definition = f"start: CHOICE\nCHOICE: {' | '.join(literals)}"
        return cls("choice", definition, tokenizer, end_tokens, thinking)

    @classmethod
    def lark(
        cls,
        grammar: str,
        tokenizer: Tokenizer,
        *,
        end_tokens: EndTokens = None,
        thinking: Markers = False,
    ) -> "Grammar":
        """A text of a context-free grammar, in llguidance's form of Lark's syntax."""
        definition = llguidance.LLMatcher.grammar_from_lark(_checked("grammar", grammar))
        if sum(map(grammar.count, ":([")) > RECURSION_LIMIT:
            raise ValueError(
                f"grammar is over the limit of {RECURSION_LIMIT:,} rules and groups, counted by "
                "its colons and opening brackets"
            )
        return cls("Lark grammar", definition, tokenizer, end_tokens, thinking)

    @property
    def end_tokens(self) -> tuple[int, ...]:
        """The ids that end a complete text. The loop must stop at each of them."""
        return self._compiled.vocabulary.end_tokens

    @property
    def thinking(self) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        """The ids that start and end the thinking, or None if the grammar applies at once."""
        return self._thinking

    def matcher(self, prompt: Sequence[int] = ()) -> Matcher:
        """A fresh matcher for one request. `Sampler.start` calls this."""
        return Matcher(self._compiled, self._thinking, prompt)

    def __repr__(self) -> str:
        return f"<Grammar of a {self._kind}, for {self._compiled.vocabulary.size} token ids>"


def _checked(name: str, text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a text, but is {text!r:.60}")
    check_size(name, len(text))
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} holds the lone surrogate {text[error.start]!a}") from None
    return text


def _thinking(given: Markers, tokenizer: Tokenizer, vocabulary: Vocabulary) -> Thinking | None:
    if given is False or given is None:
        return None
    if given is True:
        return _own_thinking(tokenizer, vocabulary)
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise TypeError(f"thinking must be True, False or (start, end), but is {given!r:.60}")
    start, end = (_marker(marker, vocabulary) for marker in given)
    if not start or not end or start == end or set(start + end) & set(vocabulary.end_tokens):
        raise ValueError(
            "thinking's start and end must differ, and each be one token or more with no end "
            f"token among them, but are {list(start)} and {list(end)}"
        )
    return Thinking(start, end)


def _own_thinking(tokenizer: Tokenizer, vocabulary: Vocabulary) -> Thinking:
    if start := getattr(tokenizer, "think_start_tokens", None):  # mlx-lm knows several kinds
        return Thinking(tuple(start), tuple(getattr(tokenizer, "think_end_tokens", ())))
    markers = Thinking(_marker("<think>", vocabulary), _marker("</think>", vocabulary))
    if len(markers.start) != 1 or len(markers.end) != 1:
        raise ValueError(
            "thinking=True needs a tokenizer with the tokens <think> and </think>: for another "
            "model, pass thinking=(start, end)"
        )
    return markers


def _marker(marker: Marker, vocabulary: Vocabulary) -> tuple[int, ...]:
    if isinstance(marker, str):
        return tuple(vocabulary.tables.tokenize_str(marker, parse_special=True))
    return vocabulary.checked("thinking", marker if isinstance(marker, Iterable) else [marker])
