"""The texts that a request may write, as a value that any number of requests can share."""

import codecs
import dataclasses
import json
from collections.abc import Iterable, Sequence
from itertools import chain, takewhile
from typing import Any, NamedTuple, TypeAlias

import llguidance

from tokensampler.controls.markers import Marker, Markers, check_text, markers_of
from tokensampler.controls.phases import Phases
from tokensampler.controls.spelling import spelling_of
from tokensampler.grammar import schema as schemas
from tokensampler.grammar.free_text import FreeText
from tokensampler.grammar.lark import Lark, quoted
from tokensampler.grammar.matcher import Compiled, GrammarMatcher, ThoughtMarkers
from tokensampler.grammar.schema import RECURSION_LIMIT, Schema, check_size
from tokensampler.grammar.tools import calls_rule, check_each, parameters_of, reply_rule
from tokensampler.grammar.vocabulary import FastTokenizer, Vocabulary, ids_below, vocabulary_of
from tokensampler.replies.calls import ToolCall
from tokensampler.replies.finder import CallFinder, CallRules
from tokensampler.replies.formats import call_format
from tokensampler.replies.parts import PartSorter
from tokensampler.replies.validity import JsonObject

EndTokens: TypeAlias = int | Iterable[int] | None
Thought: TypeAlias = bool | tuple[Marker, Marker]


class ParsedReply(NamedTuple):
    """What `Grammar.read` finds in a reply."""

    reasoning: str
    content: str
    calls: list[ToolCall]


class Grammar:
    """Made by `json_schema`, `tools`, `regex`, `choice` or `lark`, which also take:

    Args:
        tokenizer: the model's, from transformers or from `mlx_lm.load`.
        end_tokens: the ids that may end a complete text. By default, the tokenizer's.
        thinking: let the model think first, and apply the grammar to what follows. Give the start
            and the end of the thinking, as texts or as ids, or True for the tokenizer's own.
    """

    _calls: CallRules | None = None
    _free_text: FreeText | None = None

    def __init__(
        self,
        kind: str,
        definition: str,
        tokenizer: FastTokenizer,
        end_tokens: EndTokens,
        thinking: Thought,
    ) -> None:
        vocabulary = vocabulary_of(tokenizer, end_tokens)
        self._kind = kind
        self._markers = _markers(thinking, tokenizer, vocabulary)
        try:
            self._compiled = Compiled(definition, vocabulary, kind in ("schema", "list of tools"))
        except ValueError as error:
            raise ValueError(f"this {kind} cannot be compiled: {error}") from None
        if self._markers and self._compiled.parser.validate_tokens([self._markers.start[0]]):
            raise ValueError(
                f"thinking starts with token {self._markers.start[0]}, and so may a text of this "
                f"{kind}: the two cannot be told apart"
            )

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved)
        if "_thinking" in saved:  # from a release that kept only the markers' ids
            ids = vars(self).pop("_thinking")
            self._markers = ids and Markers(*ids)

    @classmethod
    def json_schema(
        cls,
        schema: Schema,
        tokenizer: FastTokenizer,
        *,
        end_tokens: EndTokens = None,
        thinking: Thought = False,
        max_digits: int | None = None,
    ) -> "Grammar":
        """JSON that is valid under a schema: a dict, JSON text or a pydantic model.

        `max_digits` bounds each integer and number, so that a model cannot write digits for ever.
        """
        schemas.check_max_digits(max_digits)
        text = _checked("schema", schemas.schema_text(schema, max_digits))
        try:
            definition = llguidance.LLMatcher.grammar_from_json_schema(text, schemas.SPACING)
            return cls("schema", definition, tokenizer, end_tokens, thinking)
        except ValueError:
            _check_schema("this schema", json.loads(text))
            raise

    @classmethod
    def tools(
        cls,
        tools: Sequence[JsonObject],
        tokenizer: FastTokenizer,
        *,
        required: bool = False,
        parallel: bool = True,
        answer: Schema | None = None,
        format: str | None = None,
        end_tokens: EndTokens = None,
        thinking: Thought = False,
        max_digits: int | None = None,
    ) -> "Grammar":
        """Free text, in which each call names one of OpenAI's `tools` and fits its parameters.

        Args:
            required: the reply is one call or more, with no free text.
            parallel: whether a call may follow another. If not, the first ends the reply.
            answer: a schema. The reply is either calls or JSON under it, with no free text.
            format: the name of the model's way to write a call. By default, its chat template's.
            max_digits: as for `json_schema`.
        """
        for name, value in ("required", required), ("parallel", parallel):
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, but is {value!r:.60}")
        schemas.check_max_digits(max_digits)
        parameters = parameters_of(tools, max_digits)
        vocabulary = vocabulary_of(tokenizer, end_tokens)
        form, lark = call_format(tokenizer, format), Lark(vocabulary)
        block = calls_rule(lark, parameters, form, parallel)
        answer_rule = None
        if answer is not None:
            schema = json.loads(_checked("answer", schemas.schema_text(answer, max_digits)))
            _check_schema("answer", schema)
            schemas.check_ends(schema)
            answer_rule = None if required else lark.json(schema)
        is_free = not required and answer is None
        start = f"{block}{'*' if parallel else '?'}"
        if not is_free:
            start = reply_rule(block, form, parallel, answer_rule)
        try:
            grammar = cls("list of tools", lark.definition(start), tokenizer, end_tokens, thinking)
        except ValueError:
            check_each(parameters)
            raise
        grammar._calls = CallRules(form.start, form.end, form, parameters, only_first=not is_free)
        if is_free:
            parser = grammar._compiled.parser
            grammar._free_text = FreeText(form.start, spelling_of(tokenizer), vocabulary, parser)
        return grammar

    @classmethod
    def regex(
        cls,
        pattern: str,
        tokenizer: FastTokenizer,
        *,
        end_tokens: EndTokens = None,
        thinking: Thought = False,
    ) -> "Grammar":
        """A text that the pattern matches whole, in the syntax of Rust's regex crate."""
        definition = llguidance.LLMatcher.grammar_from_regex(_checked("pattern", pattern))
        return cls("pattern", definition, tokenizer, end_tokens, thinking)

    @classmethod
    def choice(
        cls,
        choices: Iterable[str],
        tokenizer: FastTokenizer,
        *,
        end_tokens: EndTokens = None,
        thinking: Thought = False,
    ) -> "Grammar":
        """Exactly one of these texts."""
        if isinstance(choices, str | bytes) or not isinstance(choices, Iterable):
            raise TypeError(f"choices must be a list of texts, but is {choices!r:.60}")
        literals, size = [], 0
        for text in choices:
            size += len(_checked("each of choices", text)) + 1
            check_size("choices", size)
            literals.append(quoted(text))
        if not literals:
            raise ValueError("choices must hold at least one text, but is empty")
        # In one lexeme the choices share a trie. In a grammar rule, each would be a parser's item.
        definition = f"start: CHOICE\nCHOICE: {' | '.join(literals)}"
        return cls("choice", definition, tokenizer, end_tokens, thinking)

    @classmethod
    def lark(
        cls,
        grammar: str,
        tokenizer: FastTokenizer,
        *,
        end_tokens: EndTokens = None,
        thinking: Thought = False,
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
        return ThoughtMarkers(self._markers.start, self._markers.end) if self._markers else None

    def matcher(self, prompt: Sequence[int] = ()) -> GrammarMatcher:
        """A fresh matcher for one request. `Sampler.start` calls this."""
        return GrammarMatcher(self._compiled, self._markers, prompt, self._free_text)

    def read(self, ids: Iterable[int], prompt: Iterable[int] = ()) -> ParsedReply:
        """The thought, the other text and the calls of the ids that were generated after `prompt`.

        It reads up to the first end token. A call that was cut short is left in the content.
        """
        vocabulary, markers = self._compiled.vocabulary, self._markers
        spell = vocabulary.tables.decode_bytes
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        start, end = (spell(list(x)).decode(errors="replace") for x in self.thinking or ((), ()))
        phases = Phases(markers, list(map(int, _row(prompt)))) if markers else None
        sorter = PartSorter(phases, start, end)
        reply = list(takewhile(lambda token: token not in self.end_tokens, _row(ids)))
        pieces = []
        for token in ids_below(vocabulary.size, "ids", reply):
            pieces += sorter.add(token, decoder.decode(spell([token])))
        pieces += [*sorter.flush(), (sorter.part, decoder.decode(b"", final=True))]
        reasoning = "".join(text for part, text in pieces if part == "thinking")
        finder = CallFinder(self._calls)
        found = finder.add("".join(text for part, text in pieces if part == "answer"))
        found += finder.finish(is_cut=True)
        content = "".join(each for each in found if isinstance(each, str))
        return ParsedReply(reasoning, content, [x for x in found if isinstance(x, ToolCall)])

    def __repr__(self) -> str:
        return f"<Grammar of a {self._kind}, for {self._compiled.vocabulary.size} token ids>"


def _checked(name: str, text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a text, but is {text!r:.60}")
    check_size(name, len(text))
    return check_text(name, text)


def _row(ids: Iterable[int]) -> Iterable[int]:
    """One sequence, which may come as the [1, n] array that return_tensors= gives."""
    return chain.from_iterable(ids) if getattr(ids, "shape", ())[:-1] == (1,) else ids  # type: ignore[arg-type]


def _check_schema(name: str, schema: JsonObject) -> None:
    if cause := schemas.fault(schema):
        raise ValueError(f"{name} cannot be compiled: {cause}") from None


def _markers(given: Thought, tokenizer: FastTokenizer, vocabulary: Vocabulary) -> Markers | None:
    """The thought's markers, which count only as their own ids.

    In another split, one token could hold both the marker's end and the answer's start, and the
    parser takes only whole tokens.
    """
    if given is False or given is None:
        return None
    if given is True:
        markers = markers_of(tokenizer)
        if not markers.start:
            raise ValueError(
                "thinking=True needs a tokenizer with markers that are known, such as <think> and "
                "</think>: for another model, pass thinking=(start, end)"
            )
        # A grammar's text comes only after the end marker, so a call does not end the thought.
        return dataclasses.replace(markers, are_texts=False, call_message=())
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise TypeError(f"thinking must be True, False or (start, end), but is {given!r:.60}")
    start, end = (_marker(marker, vocabulary) for marker in given)
    if not start or not end or start == end or set(start + end) & set(vocabulary.end_tokens):
        raise ValueError(
            "thinking's start and end must differ, and each be one token or more with no end "
            f"token among them, but are {list(start)} and {list(end)}"
        )
    return markers_of(tokenizer, (start, end), "thinking")


def _marker(marker: Marker, vocabulary: Vocabulary) -> tuple[int, ...]:
    if isinstance(marker, str):
        return tuple(vocabulary.tables.tokenize_str(marker, parse_special=True))
    return ids_below(vocabulary.size, "thinking", marker)
