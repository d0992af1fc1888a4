"""The text between tool calls. It is watched for the marker that opens one, and not parsed."""

import llguidance

from tokensampler.controls.bitmasks import Words
from tokensampler.controls.spelling import Spelling
from tokensampler.grammar.vocabulary import Vocabulary


class FreeText:
    """A marker counts in any split into tokens. A text's `tail` is its end that may begin one."""

    def __init__(
        self, marker: str, spelling: Spelling, vocabulary: Vocabulary, parser: llguidance.LLMatcher
    ) -> None:
        self._marker, self._spelling, self._vocabulary = marker.encode(), spelling, vocabulary
        self._opener = vocabulary.tables.tokenize_str(marker, parse_special=True)
        self.masks: dict[bytes, Words] = {}  # for each tail
        # A token can run past the marker's end, and then its rest must be the start of a call.
        first, last = self._marker[0], self._marker[-1]
        crossing = [token for token, text in enumerate(spelling.tokens) if last in text]
        # While no marker has begun, only a token that holds its first byte, or an end, matters.
        starting = (token for token, text in enumerate(spelling.tokens) if first in text)
        self.notable = frozenset([*starting, *vocabulary.end_tokens])
        for tail in (self._marker[:size] for size in range(len(self._marker))):
            fed = ((token, self.after(tail, token)[1]) for token in crossing)
            banned = [token for token, ids in fed if ids and parser.validate_tokens(ids) < len(ids)]
            self.masks[tail] = vocabulary.mask_without(banned)

    def after(self, tail: bytes, token: int) -> tuple[bytes, list[int]]:
        """The tail after this token and, if it opens a call, the ids to give to the parser."""
        text = tail + self._spelling[token]
        _, marker, rest = text.partition(self._marker)
        if marker:
            return b"", self._opener + self._vocabulary.tables.tokenize_bytes(rest)
        ends = (text[start:] for start in range(len(text) + 1))
        return next(end for end in ends if self._marker.startswith(end)), []
