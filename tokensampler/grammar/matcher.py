"""Where one request stands in a grammar.

A text is the thinking, if there is any, then the answer, then end tokens. llguidance's parser sees
only the answer. It never recovers from an error, so after one it is made again from the tokens.
"""

from collections.abc import Sequence
from typing import NamedTuple

import llguidance
import numpy as np
from numpy.typing import NDArray

from tokensampler.grammar.vocabulary import Vocabulary

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Thinking(NamedTuple):
    """The ids that open and close a model's thinking."""

    start: tuple[int, ...]
    end: tuple[int, ...]

    def is_open(self, prompt: Sequence[int]) -> bool:
        for stop in range(len(prompt), 0, -1):
            for marker, opens in (self.end, False), (self.start, True):
                if prompt[stop - 1] == marker[-1] and _ends_in(prompt, stop, marker):
                    return opens
        return False


class Compiled:
    """A parser at the start of the answer, which each request copies."""

    def __init__(self, definition: str, vocabulary: Vocabulary) -> None:
        self.definition, self.vocabulary = definition, vocabulary
        self.parser = llguidance.LLMatcher(
            vocabulary.tables, definition, log_level=0, limits=_LIMITS
        )
        words = np.frombuffer(self.parser.compute_bitmask(), np.int32)  # some faults show only here
        self.first_mask = words[: (vocabulary.size + 31) // 32]
        if self.parser.is_error():
            raise ValueError(_cause(self.parser))

    def __reduce__(self) -> tuple[type["Compiled"], tuple[str, Vocabulary]]:
        return Compiled, (self.definition, self.vocabulary)


class Matcher:
    """What a Generation asks for masks. See `tokensampler.typing.Matcher`."""

    _parser: llguidance.LLMatcher

    def __init__(self, compiled: Compiled, thinking: Thinking | None, prompt: Sequence[int]):
        self._compiled = compiled
        self._vocabulary = compiled.vocabulary
        self._thinking = thinking
        self._opened_by_prompt = thinking is not None and thinking.is_open(prompt)
        self._tokens: list[int] = []
        self._answer: int | None = None if thinking else 0  # its index in the tokens, once known
        self._end: int | None = None  # the index of the first end token
        self._attach(compiled.parser.deep_copy())

    @property
    def finished(self) -> bool:
        """Whether the text is complete and its end token written."""
        return self._end is not None

    @property
    def is_thinking(self) -> bool:
        """Whether the thinking has started and not yet ended."""
        return self._answer is None and (self._opened_by_prompt or bool(self._tokens))

    def mask(self) -> NDArray[np.int32]:
        """The bitmask of the tokens that may come next. The next call refills it."""
        if self._end is not None:
            self._mask.fill(0)
            self._flip(self._vocabulary.end_tokens)
        elif self._answer is not None or self._thinking is None:
            self._parser.unsafe_compute_mask_ptr(self._address, self._mask.nbytes)
            if self._parser.is_error():
                raise self._dead_end()
        elif not self._opening(self._thinking):
            # An end token here would leave the request without an answer.
            self._mask.fill(-1)
            self._flip(self._vocabulary.end_tokens)
            self._flip(range(self._vocabulary.size, 32 * self._mask.size))
        else:
            # At the first token, the model may also answer without thinking.
            self._mask[:] = 0 if self._tokens else self._compiled.first_mask
            self._flip([self._thinking.start[len(self._tokens)]])
        return self._mask

    def append(self, ids: Sequence[int]) -> None:
        """Move past these tokens. If one is not allowed, raise ValueError and stay."""
        length, vocabulary = len(self._tokens), self._vocabulary
        for token in ids:
            if not 0 <= token < vocabulary.size:
                allowed = False
            elif self._answer is None or self._end is not None or token in vocabulary.end_tokens:
                allowed = self._take_at_an_edge(token)
            else:
                allowed = self._parser.consume_token(token)
            if not allowed:
                error = ValueError(self._refusal(token))
                self.rewind(len(self._tokens) - length)
                raise error
            self._tokens.append(token)

    def rewind(self, count: int) -> None:
        if not 0 <= count <= len(self._tokens):
            raise ValueError(f"count must be from 0 to {len(self._tokens)}, but is {count}")
        parsed, length = self._parsed(), len(self._tokens) - count
        del self._tokens[length:]
        if self._end is not None and length <= self._end:
            self._end = None
        if self._thinking and self._answer is not None and length < max(self._answer, 1):
            self._answer = None
        # Lexemes with stop= or max_tokens= cannot be rolled back.
        if self._parser.is_error() or not self._parser.rollback(len(parsed) - len(self._parsed())):
            self._parser = self._replayed()

    def copy(self) -> "Matcher":
        other = Matcher.__new__(Matcher)
        vars(other).update(vars(self), _tokens=self._tokens.copy())
        other._attach(self._parser.deep_copy())
        return other

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_parser": None, "_mask": None, "_address": None}

    def __setstate__(self, saved: dict[str, object]) -> None:
        vars(self).update(saved)
        self._attach(self._replayed())

    def _attach(self, parser: llguidance.LLMatcher) -> None:
        self._parser = parser
        self._mask = np.zeros_like(self._compiled.first_mask)
        self._address = self._mask.ctypes.data

    def _take_at_an_edge(self, token: int) -> bool:
        """Note what a token before the answer or at its end does, unless it is not allowed."""
        is_end = token in self._vocabulary.end_tokens
        if self._end is not None:
            return is_end
        thinking, index = self._thinking, len(self._tokens)
        if thinking is not None and self._answer is None:
            if not self._opening(thinking):
                recent = [*self._tokens[-len(thinking.end) :], token]
                if not is_end and _ends_in(recent, len(recent), thinking.end):
                    self._answer = index + 1
                return not is_end
            if index > 0 or token == thinking.start[0]:
                return token == thinking.start[index]
        if is_end and self._parser.is_accepting():
            self._end = index
        elif is_end or not self._parser.consume_token(token):
            return False
        if self._answer is None:
            self._answer = 0
        return True

    def _opening(self, thinking: Thinking) -> bool:
        """Whether the thinking's start is not yet whole."""
        return not self._opened_by_prompt and len(self._tokens) < len(thinking.start)

    def _parsed(self) -> range:
        """The indices of the tokens that the parser has taken."""
        if self._answer is None:
            return range(0)
        return range(self._answer, len(self._tokens) if self._end is None else self._end)

    def _replayed(self) -> llguidance.LLMatcher:
        parser = self._compiled.parser.deep_copy()
        for index in self._parsed():
            parser.consume_token(self._tokens[index])
        return parser

    def _dead_end(self) -> ValueError:
        cause, self._parser = _cause(self._parser), self._replayed()
        return ValueError(f"the grammar cannot go on after {self._recent_text()!r}: {cause}")

    def _flip(self, ids: Sequence[int]) -> None:
        words = self._mask.view(np.uint32)
        for token in ids:
            words[token >> 5] ^= 1 << (token & 31)

    def _refusal(self, token: int) -> str:
        known = 0 <= token < self._vocabulary.size
        text = repr(self._vocabulary.tables.decode_str([token])) if known else "not the tokenizer's"
        return f"the grammar does not allow token {token} ({text}) after {self._recent_text()!r}"

    def _recent_text(self) -> str:
        return self._vocabulary.tables.decode_str(self._tokens[-16:])


def _ends_in(tokens: Sequence[int], stop: int, marker: tuple[int, ...]) -> bool:
    return stop >= len(marker) and tuple(tokens[stop - len(marker) : stop]) == marker


def _cause(parser: llguidance.LLMatcher) -> str:
    """llguidance's message, which can quote all of a long grammar."""
    message = parser.get_error().replace("<non-verbose/>", "").strip()
    if message.startswith("NoExtension"):
        return "it allows no token, and no end either"
    lines = message.splitlines()[:8]
    return "\n".join(
        line if len(line) <= 200 else f"{line[:120]} ... {line[-60:]}" for line in lines
    )
