"""Stages that forbid or force tokens by what came before."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from tokensampler.plan import Op, Step
from tokensampler.stages.base import Stage, main_setting, setting
from tokensampler.stages.settings import (
    LENGTH,
    WINDOW,
    as_step_ids,
    token_ids,
    token_sequence,
    token_sequences,
)
from tokensampler.typing import Setting, Tokenizer

__all__ = ["BannedSequences", "MinTokens", "NoRepeatNGram", "ThinkingBudget"]


@dataclass(frozen=True, repr=False)
class BannedSequences(Stage):
    """Mask each token that would complete one of these sequences of ids."""

    _op = Op.BANNED_SEQUENCES
    sequences: Collection[Sequence[int]]

    def __post_init__(self) -> None:
        name = "banned_sequences"
        self._set("sequences", token_sequences(name, self.sequences, takes_bare_ids=False))

    @classmethod
    def from_phrases(cls, phrases: Iterable[str], tokenizer: Tokenizer) -> "BannedSequences":
        """Ban the ids that each phrase is encoded as, with and without a leading space."""
        texts = list(phrases) if isinstance(phrases, Iterable) else [phrases]
        if isinstance(phrases, str) or not all(isinstance(text, str) for text in texts):
            raise TypeError(f"phrases must be a list of texts, but is {phrases!r:.60}")
        if not all(text.strip(" ") for text in texts):
            raise ValueError("phrases must each hold some text, but one is empty")
        forms = (space + text.lstrip(" ") for text in texts for space in ("", " "))
        return cls([tuple(tokenizer.encode(form, add_special_tokens=False)) for form in forms])

    def _step(self) -> Step:
        return Step(self._op, (), as_step_ids(self.sequences))


@dataclass(frozen=True, repr=False)
class NoRepeatNGram(Stage):
    """Mask each token that would repeat n tokens in a row from the last `window`. 0 is off."""

    _op = Op.NO_REPEAT_NGRAM
    n: Setting = main_setting(_op, LENGTH)
    window: Setting = setting(WINDOW, default=None)


@dataclass(frozen=True, repr=False)
class MinTokens(Stage):
    """Mask the end tokens for the first n positions, unless nothing else is left."""

    _op = Op.MIN_TOKENS
    n: Setting = main_setting(_op, LENGTH)
    end_tokens: Collection[int] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("end_tokens", tuple(sorted(set(token_ids("end_tokens", self.end_tokens)))))
        if not self.end_tokens and not self._is_off():
            raise ValueError("min_tokens must come with end_tokens, the ids that end a text")

    def _step(self) -> Step:
        return super()._step()._replace(ids=tuple(self.end_tokens))


@dataclass(frozen=True, repr=False)
class ThinkingBudget(Stage):
    """Force the ids `end` once n tokens have been generated since the ids `start`.

    The start may be in the prompt, and repeating it gains no tokens. The end is forced whatever
    its score, unless a grammar's mask forbids it or the row does not have its id.
    """

    _op = Op.THINKING_BUDGET
    n: Setting = setting(LENGTH)
    start: Sequence[int] = field(kw_only=True)
    end: Sequence[int] = field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in "start", "end":
            self._set(name, token_sequence(f"ThinkingBudget's {name}", getattr(self, name)))
        if self.start == self.end:
            raise ValueError(f"ThinkingBudget's start and end must differ, but both are {self.end}")

    def _step(self) -> Step:
        return super()._step()._replace(ids=as_step_ids([self.start, self.end]))
