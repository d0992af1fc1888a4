"""Stages that change some scores. Ids beyond the row are passed over."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tokensampler.plan import Op, Step
from tokensampler.stages.base import Stage, setting
from tokensampler.stages.settings import (
    COUNT,
    WINDOW,
    Rule,
    Setting,
    bias_amount,
    not_negative,
    token_ids,
)

_FACTOR = Rule("a finite number above 0", lambda x: x > 0, off=1)
_AMOUNT = Rule("a finite number", lambda _: True, off=0)
_BASE = Rule("a finite number, 1 or more", lambda x: x >= 1)
_LONGEST_BREAKER = 256  # the search takes up to the history's length times this


def _window() -> Any:
    return setting(WINDOW, default=None)


class HistoryStage(Stage):
    """A stage that reads the last `window` tokens of the history, or all of it for None."""


@dataclass(frozen=True, repr=False)
class RepetitionPenalty(HistoryStage):
    """For each token seen, divide a positive score by `penalty` and multiply a negative one."""

    _op = Op.REPETITION_PENALTY
    penalty: Setting = setting(_FACTOR, "repetition_penalty")
    window: Setting = _window()


@dataclass(frozen=True, repr=False)
class PresencePenalty(HistoryStage):
    """Subtract `penalty` from the score of each token seen."""

    _op = Op.PRESENCE_PENALTY
    penalty: Setting = setting(_AMOUNT, "presence_penalty")
    window: Setting = _window()


@dataclass(frozen=True, repr=False)
class FrequencyPenalty(HistoryStage):
    """Subtract `penalty` from a token's score for each time that it was seen."""

    _op = Op.FREQUENCY_PENALTY
    penalty: Setting = setting(_AMOUNT, "frequency_penalty")
    window: Setting = _window()


@dataclass(frozen=True, repr=False)
class DRY(HistoryStage):
    """Subtract multiplier * base^(length - allowed_length) from a token that extends a repeat.

    A breaker is a token id or a sequence of ids, and no repeat reaches back across one.
    """

    _op = Op.DRY
    multiplier: Setting = setting(not_negative(off=0))
    base: Setting = setting(_BASE, default=1.75)
    allowed_length: Setting = setting(COUNT, default=2)
    window: Setting = _window()
    breakers: Collection[Any] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        name = "DRY's breakers"
        given = self.breakers.tolist() if hasattr(self.breakers, "tolist") else self.breakers
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise TypeError(f"{name} must be token ids or sequences of them, but is {given!r}")
        breakers = {token_ids(name, [b] if isinstance(b, int | np.integer) else b) for b in given}
        if () in breakers:
            raise ValueError(f"{name} must each hold a token id, but one is empty")
        if (longest := max(map(len, breakers), default=0)) > _LONGEST_BREAKER:
            raise ValueError(
                f"{name} must each hold at most {_LONGEST_BREAKER} ids, but one holds {longest}"
            )
        self._set("breakers", tuple(sorted(breakers)))

    def _step(self) -> Step:
        return super()._step()._replace(ids=tuple(i for b in self.breakers for i in (*b, -1)))


@dataclass(frozen=True, repr=False)
class LogitBias(Stage):
    """Add `bias[id]` to the score of each id. -inf bans the token."""

    _op = Op.BIAS
    bias: Any  # a mapping, which is kept as sorted pairs so that it cannot change

    def __post_init__(self) -> None:
        pairs = self.bias
        if isinstance(pairs, tuple) and all(isinstance(p, tuple) and len(p) == 2 for p in pairs):
            pairs = dict(pairs)
        if not isinstance(pairs, Mapping):
            raise TypeError(f"logit_bias must map token ids to numbers, but is {self.bias!r}")
        ids = token_ids("logit_bias", pairs.keys())
        amounts = [bias_amount("logit_bias", amount) for amount in pairs.values()]
        self._set("bias", tuple(sorted(zip(ids, amounts, strict=True))))

    def __repr__(self) -> str:
        return f"LogitBias({dict(self.bias)})"

    def _step(self) -> Step:
        return Step(self._op, (), tuple(i for i, _ in self.bias), tuple(b for _, b in self.bias))


@dataclass(frozen=True, repr=False)
class BannedTokens(Stage):
    """Mask these ids."""

    _op = Op.BIAS
    ids: Collection[int]

    def __post_init__(self) -> None:
        self._set("ids", tuple(sorted(set(token_ids("banned_tokens", self.ids)))))

    def _step(self) -> Step:
        return Step(self._op, (), tuple(self.ids), (-math.inf,) * len(self.ids))


@dataclass(frozen=True, repr=False)
class AllowedTokens(Stage):
    """Mask every id but these."""

    _op = Op.ALLOW
    ids: Collection[int]

    def __post_init__(self) -> None:
        self._set("ids", tuple(sorted(set(token_ids("allowed_tokens", self.ids)))))
        if not self.ids:
            raise ValueError("allowed_tokens must hold at least one token id, but is empty")

    def _step(self) -> Step:
        return Step(self._op, (), tuple(self.ids))
