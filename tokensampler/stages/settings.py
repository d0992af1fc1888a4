"""Checks of settings. An error names the setting, the value given and what is allowed."""

import itertools
import math
import numbers
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from tokensampler.plan import UNLIMITED, VOCABULARY_LIMIT

LONGEST_SEQUENCE = 256  # a search for sequences takes up to the history's length times this


@dataclass(frozen=True)
class Rule:
    allowed: str
    accepts: Callable[[Any], bool]
    off: float | None = None  # what None stands for, where it is allowed
    integer: bool = False
    boolean: bool = False  # takes True and False, and no number

    def check(self, name: str, value: Any) -> Any:
        """The value as a plain number, None, or nested tuples of those."""
        checked = self._check(name, value)
        try:
            empty = np.array(self.as_numbers(checked)).size == 0
        except ValueError:
            raise ValueError(f"{name} must be rectangular, but is {value!r}") from None
        if empty:
            raise ValueError(f"{name} must have a value for each row, but is empty")
        return checked

    def as_numbers(self, value: Any) -> Any:
        """A checked value as a plan holds it."""
        if isinstance(value, tuple):
            return tuple(map(self.as_numbers, value))
        if value is None:
            return self.off
        return float(min(value, UNLIMITED) if self.integer else value)

    def _check(self, name: str, value: Any) -> Any:
        if hasattr(value, "tolist"):
            value = value.tolist()
        if isinstance(value, list | tuple | range):
            return tuple(self._check(name, item) for item in value)
        if value is None and self.off is not None:
            return None
        problem = f"{name} must be {self.allowed}, but is {value!r}"
        if isinstance(value, bool) != self.boolean or not isinstance(value, numbers.Real):
            raise TypeError(problem)
        if self.boolean:
            return value
        number: Any = value
        finite = abs(number) <= 1e300
        if not finite or (self.integer and number % 1) or not self.accepts(number):
            raise ValueError(problem)
        return int(number) if self.integer else float(number)


FLAG = Rule("True or False", lambda _: True, boolean=True)
SHARE = Rule("from 0 to 1", lambda x: 0 <= x <= 1)
POSITIVE_SHARE = Rule("above 0 and at most 1", lambda x: 0 < x <= 1)
NOT_NEGATIVE = Rule("a finite number, 0 or more", lambda x: x >= 0)
COUNT = Rule("a whole number, 1 or more", lambda x: x >= 1, integer=True)
LENGTH = Rule("a whole number, 0 or more", lambda x: x >= 0, integer=True)
WINDOW = Rule("a whole number, 0 or more, or None for all", lambda x: x >= 0, UNLIMITED, True)


def token_ids(name: str, ids: Any) -> tuple[int, ...]:
    if hasattr(ids, "tolist"):
        ids = ids.tolist()
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise TypeError(f"{name} must be a collection of token ids, but is {ids!r}")
    ids = tuple(ids)
    if set(map(type, ids)) == {int} and 0 <= min(ids) <= max(ids) < VOCABULARY_LIMIT:
        return cast(tuple[int, ...], ids)
    for token in ids:
        if isinstance(token, bool) or not isinstance(token, int | np.integer):
            raise TypeError(f"{name} must hold integer token ids, but holds {token!r}")
        if not 0 <= token < VOCABULARY_LIMIT:
            raise ValueError(f"{name} must hold token ids from 0 to 2^24 - 1, but holds {token}")
    return tuple(map(int, ids))


def token_sequence(name: str, ids: Any) -> tuple[int, ...]:
    """Some ids in order, or one by itself."""
    sequence = token_ids(name, [ids] if isinstance(ids, int | np.integer) else ids)
    if not sequence:
        raise ValueError(f"{name} must each hold a token id, but one is empty")
    if len(sequence) > LONGEST_SEQUENCE:
        raise ValueError(
            f"{name} must each hold at most {LONGEST_SEQUENCE} ids, but one holds {len(sequence)}"
        )
    return sequence


def token_sequences(
    name: str, given: Any, takes_bare_ids: bool = True
) -> tuple[tuple[int, ...], ...]:
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TypeError(f"{name} must be token ids or sequences of them, but is {given!r}")
    given = list(given)
    if not takes_bare_ids and any(isinstance(ids, int | np.integer) for ids in given):
        raise TypeError(
            f"{name} must be a list of sequences of ids, such as [[1, 2]] for one phrase or "
            f"[[1], [2]] for two tokens, but is {given!r:.60}"
        )
    return tuple(sorted({token_sequence(name, ids) for ids in given}))


def as_step_ids(sequences: Iterable[Any]) -> tuple[int, ...]:
    return tuple(itertools.chain.from_iterable((*sequence, -1) for sequence in sequences))


def prompt_ids(prompt: Any, name: str = "prompt") -> tuple[int, ...] | None:
    """One sequence, which may come as the [1, n] array that return_tensors= gives."""
    if len(getattr(prompt, "shape", ())) == 2 and prompt.shape[0] == 1:
        prompt = prompt[0]
    if isinstance(prompt, list | tuple) and set(map(type, prompt)) != {int}:
        # Tokens as a step gives them, each an array of its own.
        prompt = [x.item() if tuple(getattr(x, "shape", [0])) in ((), (1,)) else x for x in prompt]
    return None if prompt is None else token_ids(name, prompt)


def bias_amount(name: str, amount: Any) -> float:
    problem = f"{name} must hold finite numbers, or -inf to ban a token, but holds {amount!r}"
    if isinstance(amount, bool) or not isinstance(amount, numbers.Real):
        raise TypeError(problem)
    value: Any = amount.item() if isinstance(amount, np.generic) else amount
    if not (abs(value) <= 1e300 or value == -math.inf):
        raise ValueError(problem)
    return float(value)
