"""Phrases that stay out of the text, however it is spelled."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tokensampler.controls.base import Control, NoTokenizer
from tokensampler.controls.markers import Markers, check_text, markers_of
from tokensampler.controls.search import NOT_TEXT, Search, shared_search
from tokensampler.typing import Tokenizer

MOST_PHRASES = 10_000
LONGEST_PHRASE = 256  # characters


@dataclass(frozen=True, init=False, repr=False)
class BannedPhrases(Control):
    """Mask each token that would complete one of these phrases in the generated text.

    It holds for any split into tokens, and inside a longer word. The tokens before the last are
    free, so a word can be left half written. Special tokens and markers are no part of the text.

    Args:
        phrases: up to 10,000 texts of up to 256 characters.
        tokenizer: the model's, from transformers or from `mlx_lm.load`.
        ignore_case: compare the texts as `str.casefold` gives them.
    """

    phrases: tuple[str, ...]
    ignore_case: bool
    _markers: Markers

    def __init__(
        self, phrases: Iterable[str], tokenizer: Tokenizer, *, ignore_case: bool = True
    ) -> None:
        if not isinstance(ignore_case, bool):
            raise TypeError(
                f"BannedPhrases' ignore_case must be True or False, but is {ignore_case!r:.60}"
            )
        texts = _checked(phrases)
        vars(self).update(phrases=texts, ignore_case=ignore_case, _markers=markers_of(tokenizer))
        # Building the search is slow. In the first step it would hold up the rest of a batch.
        _ = self._search

    def __repr__(self) -> str:
        shown = ", ".join(map(repr, self.phrases[:8]))
        more = f", and {len(self.phrases) - 8:,} more" if self.phrases[8:] else ""
        return f"BannedPhrases([{shown}{more}]{'' if self.ignore_case else ', ignore_case=False'})"

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_search"}

    @classmethod
    def from_data(
        cls, data: Mapping[str, Any], tokenizer: Tokenizer | None, **more: Any
    ) -> "BannedPhrases":
        return cls(tokenizer=NoTokenizer() if tokenizer is None else tokenizer, **data, **more)

    @functools.cached_property
    def _search(self) -> Search:
        return shared_search(self.phrases, self.ignore_case, self._markers)


def _checked(phrases: Iterable[str]) -> tuple[str, ...]:
    name = "BannedPhrases' phrases"
    if isinstance(phrases, str | bytes | Mapping) or not isinstance(phrases, Iterable):
        raise TypeError(f"{name} must be a list of texts, but is {phrases!r:.60}")
    texts = list(itertools.islice(phrases, MOST_PHRASES + 1))
    if len(texts) > MOST_PHRASES:
        raise ValueError(f"{name} must be at most {MOST_PHRASES:,} texts, but are more")
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(f"{name} must be a list of texts, but holds {text!r:.60}")
        if not 0 < len(text) <= LONGEST_PHRASE:
            raise ValueError(
                f"{name} must each have 1 to {LONGEST_PHRASE} characters, but one has {len(text):,}"
            )
        if NOT_TEXT in check_text(name, text):
            raise ValueError(
                f"{name} must not hold U+FFFD, which stands for bytes that are no text"
            )
    return tuple(sorted(set(map(str, texts))))
