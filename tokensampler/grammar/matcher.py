"""Where one request stands in a grammar.

A text is the thinking, if there is any, then the answer, then end tokens. llguidance's parser sees
only the answer, less any free text. It never recovers from an error, so after one it is made again.
"""

import bisect
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import llguidance
import numpy as np

from tokensampler.controls.bitmasks import Words, of_ids
from tokensampler.controls.markers import Markers
from tokensampler.controls.phases import Phases
from tokensampler.grammar.free_text import FreeText
from tokensampler.grammar.schema import SCHEMA_LIMITS
from tokensampler.grammar.vocabulary import Vocabulary

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class ThoughtMarkers(NamedTuple):
    """The ids that open and close a model's thinking."""

    start: tuple[int, ...]
    end: tuple[int, ...]


class Compiled:
    """A parser at the start of the answer, which each request copies."""

    def __init__(self, definition: str, vocabulary: Vocabulary, of_schemas: bool = False) -> None:
        self.definition, self.vocabulary, self.of_schemas = definition, vocabulary, of_schemas
        limits = SCHEMA_LIMITS if of_schemas else _LIMITS
        self.parser = llguidance.LLMatcher(
            vocabulary.tables, definition, log_level=0, limits=limits
        )
        # An end token inside the thought would end the text before its answer.
        self.thought_mask = vocabulary.mask_without(vocabulary.end_tokens)
        self.first_mask = np.zeros_like(self.thought_mask)
        # llguidance reports some faults of a grammar only when it makes the first mask.
        _fill(self.first_mask, self.first_mask.ctypes.data, self.parser, vocabulary)
        if self.parser.is_error():
            raise ValueError(_cause(self.parser))

    def __reduce__(self) -> tuple[type["Compiled"], tuple[str, Vocabulary, bool]]:
        return Compiled, (self.definition, self.vocabulary, self.of_schemas)


@dataclass(frozen=True, slots=True)
class _State:
    """Where a text stands after a token, apart from the parser and the thought."""

    tail: bytes | None = None  # in free text, its last bytes if they may begin a call's marker
    opening: int | None = None  # while the thought may start, how many ids of its marker have come
    is_over: bool = False


_PARSING, _OVER = _State(), _State(is_over=True)


class GrammarMatcher:
    """What a Generation asks for masks. See `tokensampler.typing.Matcher`.

    Attributes:
        phases: the tracker of the thought, or None if the grammar applies at once.
    """

    def __init__(
        self,
        compiled: Compiled,
        markers: Markers | None,
        prompt: Sequence[int],
        free_text: FreeText | None = None,
    ) -> None:
        self._compiled, self._vocabulary, self._free_text = compiled, compiled.vocabulary, free_text
        self.phases = None if markers is None else Phases(markers, prompt)
        self._tokens: list[int] = []
        self._parsed: list[tuple[int, int]] = []  # the parser's ids, each after its position
        may_open = self.phases is not None and self.phases.phase != "thinking"
        self._states = [_State(tail=b"") if free_text else _State(opening=0 if may_open else None)]
        self._parser = compiled.parser.deep_copy()
        self._make_mask()

    @property
    def finished(self) -> bool:
        """Whether the text is complete and its end token written."""
        return self._states[-1].is_over

    @property
    def is_thinking(self) -> bool:
        """Whether the thinking has started and not yet ended."""
        return bool(self.phases and (self.phases.phase == "thinking" or self._states[-1].opening))

    def mask(self) -> Words:
        """The bitmask of the tokens that may come next. It holds until the next call."""
        state, mask = self._states[-1], self._mask
        if self.phases and self.phases.place.part == "thinking":
            mask[...] = self._compiled.thought_mask
        elif state.tail is not None and self._free_text:
            return self._free_text.masks[state.tail]
        elif state.is_over:
            mask[...] = of_ids(self._vocabulary.end_tokens, len(mask))
        elif state.opening is not None and self.phases:
            mask[...] = of_ids([self.phases.markers.start[state.opening]], len(mask))
            if not state.opening:  # the model may also answer without thinking
                mask |= self._compiled.first_mask
        else:
            _fill(mask, self._address, self._parser, self._vocabulary)
            if self._parser.is_error():
                cause, self._parser = _cause(self._parser), self._replayed()
                raise ValueError(f"the grammar cannot go on after {self._recent_text()!r}: {cause}")
        return mask

    def append(self, ids: Sequence[int]) -> None:
        """Move past these tokens. If one is not allowed, raise ValueError and stay."""
        length, phases = len(self._tokens), self.phases
        for token in ids:
            state = self._take(token)
            if state is None:
                error = ValueError(self._refusal(token))
                self.rewind(len(self._tokens) - length)
                raise error
            # Once the parser has begun the answer, nothing in it opens a thought.
            if phases and phases.take(token) and self._parsed and phases.place.part != "answer":
                phases.place = phases.place._replace(part="answer", held="")
            self._states.append(state)
            self._tokens.append(token)

    def rewind(self, count: int) -> None:
        if not 0 <= count <= len(self._tokens):
            raise ValueError(f"count must be from 0 to {len(self._tokens)}, but is {count}")
        length = len(self._tokens) - count
        kept = bisect.bisect_left(self._parsed, length, key=lambda entry: entry[0])
        extra = len(self._parsed) - kept
        del self._tokens[length:], self._states[length + 1 :], self._parsed[kept:]
        if self.phases:
            self.phases.rewind(count)
        # llguidance cannot roll back a lexeme with stop= or max_tokens=, so parse the ids again.
        if self._parser.is_error() or not self._parser.rollback(extra):
            self._parser = self._replayed()

    def copy(self) -> "GrammarMatcher":
        other = GrammarMatcher.__new__(GrammarMatcher)
        vars(other).update(vars(self), phases=self.phases and self.phases.copy())
        for name in "_tokens", "_parsed", "_states":
            setattr(other, name, getattr(self, name).copy())
        other._parser = self._parser.deep_copy()
        other._make_mask()
        return other

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_parser": None, "_mask": None, "_address": None}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        if "_states" in saved:
            vars(self).update(saved)
            self._parser = self._replayed()
            self._make_mask()
        else:  # from a release that kept only the markers' ids, and whether the prompt was open
            markers = saved["_thinking"] and Markers(*saved["_thinking"])
            prompt = markers.start if saved["_opened_by_prompt"] else ()
            GrammarMatcher.__init__(self, saved["_compiled"], markers, prompt)
            self.append(saved["_tokens"])

    def _make_mask(self) -> None:
        self._mask = np.zeros_like(self._compiled.first_mask)
        self._address = self._mask.ctypes.data  # which takes microseconds to ask for

    def _take(self, token: int) -> _State | None:
        """The state after a token, or None if it is not allowed. This moves the parser."""
        state, free_text, phases = self._states[-1], self._free_text, self.phases
        if not 0 <= token < self._vocabulary.size:
            return None
        if free_text and token not in free_text.notable and state.tail == b"":
            return state  # the token cannot begin a call, so nothing changes
        is_end = token in self._vocabulary.end_tokens
        if state.is_over or (phases and phases.place.part == "thinking"):
            return state if is_end == state.is_over else None
        if phases and state.opening is not None:
            start = phases.markers.start
            if token == start[state.opening]:
                return _State(opening=state.opening + 1 if state.opening + 1 < len(start) else None)
            if state.opening:
                return None
        if is_end:
            return _OVER if self._parser.is_accepting() else None
        ids = [token]
        if free_text and state.tail is not None:
            tail, ids = free_text.after(state.tail, token)
            if not ids:
                return _State(tail)
        for each in ids:
            if not self._parser.consume_token(each):
                return None
            self._parsed.append((len(self._tokens), each))
        # Where there is free text, the parser takes any number of calls, so it accepts between two.
        is_free = free_text and self._parser.is_accepting() and not self._parser.is_stopped()
        return _State(tail=b"") if is_free else _PARSING

    def _replayed(self) -> llguidance.LLMatcher:
        parser = self._compiled.parser.deep_copy()
        for _, token in self._parsed:
            parser.consume_token(token)
        return parser

    def _refusal(self, token: int) -> str:
        known = 0 <= token < self._vocabulary.size
        text = repr(self._vocabulary.tables.decode_str([token])) if known else "not the tokenizer's"
        said = f"the grammar does not allow token {token} ({text}) after {self._recent_text()!r}"
        is_limit = re.search("too (many|complex)|max(imum)? is", self._parser.get_error(), re.I)
        return f"{said}: {_cause(self._parser)}" if is_limit else said

    def _recent_text(self) -> str:
        return self._vocabulary.tables.decode_str(self._tokens[-16:])


Matcher, Thinking = GrammarMatcher, ThoughtMarkers  # the names that stored pickles use


def _fill(mask: Words, address: int, parser: llguidance.LLMatcher, vocabulary: Vocabulary) -> None:
    """Write the parser's mask, and correct it where a forced text spells a special token.

    llguidance then allows only that token, which its own parser refuses: it takes only plain text.
    """
    parser.unsafe_compute_mask_ptr(address, mask.nbytes)
    if np.count_nonzero(mask) > len(vocabulary.end_tokens) or parser.is_error():
        return
    word = int(mask.astype(bool).argmax())
    token = 32 * word + (int(mask[word]) & 0xFFFFFFFF).bit_length() - 1
    if vocabulary.tables.is_special_token(token) and not parser.validate_tokens([token]):
        forced = parser.compute_ff_bytes().decode(errors="ignore")
        if plain := vocabulary.tables.greedy_tokenize(forced)[:1]:
            mask[...] = of_ids(plain, len(mask))


def _cause(parser: llguidance.LLMatcher) -> str:
    """llguidance's message, which can quote all of a long grammar."""
    message = parser.get_error().replace("<non-verbose/>", "").strip()
    if message.startswith("NoExtension"):
        return "it allows no token, and no end either"
    lines = message.splitlines()[:8]
    return "\n".join(
        line if len(line) <= 200 else f"{line[:120]} ... {line[-60:]}" for line in lines
    )
