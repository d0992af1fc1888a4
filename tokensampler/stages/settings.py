"""Checks of settings. An error names the setting, the value given and what is allowed."""

import math
import numbers
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tokensampler.plan import VOCABULARY_LIMIT

Setting: TypeAlias = Any
"""A number, or a sequence or array with one for each row. None turns a stage off for that row."""

UNLIMITED = 2.0**53  # a count that no row or history reaches


@dataclass(frozen=True)
class Rule:
    allowed: str
    accepts: Callable[[Any], bool]
    off: float | None = None  # what None stands for, where it is allowed
    integer: bool = False

    def check(self, name: str, value: Setting) -> Setting:
        """The value as a plain number, None, or nested tuples of those."""
        checked = self._check(name, value)
        try:
            empty = np.array(self.as_numbers(checked)).size == 0
        except ValueError:
            raise ValueError(f"{name} must be rectangular, but is {value!r}") from None
        if empty:
            raise ValueError(f"{name} must have a value for each row, but is empty")
        return checked

    def as_numbers(self, value: Setting) -> Setting:
        """A checked value as a plan holds it."""
        if isinstance(value, tuple):
            return tuple(map(self.as_numbers, value))
        if value is None:
            return self.off
        return float(min(value, UNLIMITED) if self.integer else value)

    def _check(self, name: str, value: Setting) -> Setting:
        if hasattr(value, "tolist"):
            value = value.tolist()
        if isinstance(value, list | tuple | range):
            return tuple(self._check(name, item) for item in value)
        if value is None and self.off is not None:
            return None
        problem = f"{name} must be {self.allowed}, but is {value!r}"
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(problem)
        number: Any = value
        finite = abs(number) <= 1e300
        if not finite or (self.integer and number % 1) or not self.accepts(number):
            raise ValueError(problem)
        return int(number) if self.integer else float(number)


def share(off: float | None = None) -> Rule:
    return Rule("from 0 to 1", lambda x: 0 <= x <= 1, off)


def positive_share(off: float | None = None) -> Rule:
    return Rule("above 0 and at most 1", lambda x: 0 < x <= 1, off)


def not_negative(off: float | None = None) -> Rule:
    return Rule("a finite number, 0 or more", lambda x: x >= 0, off)


COUNT = Rule("a whole number, 1 or more", lambda x: x >= 1, integer=True)
WINDOW = Rule("a whole number, 0 or more, or None for all", lambda x: x >= 0, UNLIMITED, True)


def token_ids(name: str, ids: Any) -> tuple[int, ...]:
    if hasattr(ids, "tolist"):
        ids = ids.tolist()
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise TypeError(f"{name} must be a collection of token ids, but is {ids!r}")
    ids = tuple(ids)
    for token in ids:
        if isinstance(token, bool) or not isinstance(token, int | np.integer):
            raise TypeError(f"{name} must hold integer token ids, but holds {token!r}")
        if not 0 <= token < VOCABULARY_LIMIT:
            raise ValueError(f"{name} must hold token ids from 0 to 2^24 - 1, but holds {token}")
    return tuple(map(int, ids))


def prompt_ids(prompt: Any) -> tuple[int, ...] | None:
    """One prompt, which may come as the [1, n] array that return_tensors= gives."""
    if len(getattr(prompt, "shape", ())) == 2 and prompt.shape[0] == 1:
        prompt = prompt[0]
    return None if prompt is None else token_ids("prompt", prompt)


def bias_amount(name: str, amount: Any) -> float:
    problem = f"{name} must hold finite numbers, or -inf to ban a token, but holds {amount!r}"
    if isinstance(amount, bool) or not isinstance(amount, numbers.Real):
        raise TypeError(problem)
    value: Any = amount.item() if isinstance(amount, np.generic) else amount
    if not (abs(value) <= 1e300 or value == -math.inf):
        raise ValueError(problem)
    return float(value)
