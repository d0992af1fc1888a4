"""Stages that change some scores. Ids beyond the row are passed over."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from tokensampler.plan import Op, Step
from tokensampler.stages.base import Stage, main_setting, setting, switch
from tokensampler.stages.settings import (
    COUNT,
    NOT_NEGATIVE,
    WINDOW,
    Rule,
    as_step_ids,
    bias_amount,
    token_ids,
    token_sequences,
)
from tokensampler.typing import Setting

__all__ = [
    "DRY",
    "AllowedTokens",
    "BannedTokens",
    "FrequencyPenalty",
    "LogitBias",
    "PresencePenalty",
    "RepetitionPenalty",
]

_FACTOR = Rule("a finite number above 0", lambda x: x > 0)
_AMOUNT = Rule("a finite number", lambda _: True)
_BASE = Rule("a finite number, 1 or more", lambda x: x >= 1)


def _window() -> Any:
    return setting(WINDOW, default=None)


def _penalize_prompt() -> Any:
    return switch(default=True, name="penalize_prompt")


class _Penalty(Stage):
    """It reads the last `window` tokens of the history, or all of it for None.

    With `penalize_prompt=False` it reads only those of them that were generated.
    """

    def _step(self) -> Step:
        step = super()._step()
        needed = self._op.settings.index("window") + 1
        return (
            step if any(step.settings[needed:]) else step._replace(settings=step.settings[:needed])
        )


@dataclass(frozen=True, repr=False)
class RepetitionPenalty(_Penalty):
    """For each token seen, divide a positive score by `penalty` and multiply a negative one.

    With `normalized`, multiply its log-probability, so that an offset of the row does not matter.
    """

    _op = Op.REPETITION_PENALTY
    penalty: Setting = main_setting(_op, _FACTOR)
    window: Setting = _window()
    penalize_prompt: bool = _penalize_prompt()
    normalized: bool = switch()


@dataclass(frozen=True, repr=False)
class PresencePenalty(_Penalty):
    """Subtract `penalty` from the score of each token seen."""

    _op = Op.PRESENCE_PENALTY
    penalty: Setting = main_setting(_op, _AMOUNT)
    window: Setting = _window()
    penalize_prompt: bool = _penalize_prompt()


@dataclass(frozen=True, repr=False)
class FrequencyPenalty(_Penalty):
    """Subtract `penalty` from a token's score for each time that it was seen."""

    _op = Op.FREQUENCY_PENALTY
    penalty: Setting = main_setting(_op, _AMOUNT)
    window: Setting = _window()
    penalize_prompt: bool = _penalize_prompt()


@dataclass(frozen=True, repr=False)
class DRY(_Penalty):
    """Subtract multiplier * base^(length - allowed_length) from a token that extends a repeat.

    A breaker is a token id or a sequence of ids, and no repeat reaches back across one.
    """

    _op = Op.DRY
    multiplier: Setting = main_setting(_op, NOT_NEGATIVE)
    base: Setting = setting(_BASE, default=1.75)
    allowed_length: Setting = setting(COUNT, default=2)
    window: Setting = _window()
    breakers: Collection[int | Sequence[int]] = field(default=(), kw_only=True)
    penalize_prompt: bool = _penalize_prompt()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("breakers", token_sequences("DRY's breakers", self.breakers))

    def _step(self) -> Step:
        return super()._step()._replace(ids=as_step_ids(self.breakers))


@dataclass(frozen=True, repr=False)
class LogitBias(Stage):
    """Add `bias[id]` to the score of each id. -inf bans the token."""

    _op = Op.BIAS
    # It is kept as sorted pairs, so that it cannot change. An id may be text, as JSON spells it.
    bias: Mapping[int, float] | Mapping[str, float] | tuple[tuple[int, float], ...]

    def __post_init__(self) -> None:
        pairs: Any = self.bias
        if isinstance(pairs, tuple) and all(isinstance(p, tuple) and len(p) == 2 for p in pairs):
            pairs = dict(pairs)
        if not isinstance(pairs, Mapping):
            raise TypeError(f"logit_bias must map token ids to numbers, but is {self.bias!r}")
        ids = token_ids("logit_bias", map(_id_from_json, pairs))
        if len(set(ids)) < len(ids):
            raise ValueError(f"logit_bias must name each id once, but is {self.bias!r:.60}")
        amounts = [bias_amount("logit_bias", amount) for amount in pairs.values()]
        self._set("bias", tuple(sorted(zip(ids, amounts, strict=True))))

    def __repr__(self) -> str:
        return f"LogitBias({self._as_dict()})"

    def _step(self) -> Step:
        bias = self._as_dict()
        return Step(self._op, (), tuple(bias), tuple(bias.values()))

    def _as_dict(self) -> dict[int, float]:
        return dict(cast("tuple[tuple[int, float], ...]", self.bias))


def _id_from_json(key: object) -> object:
    return int(key) if isinstance(key, str) and re.fullmatch("[0-9]{1,9}", key) else key


@dataclass(frozen=True, repr=False)
class BannedTokens(Stage):
    """Mask these ids."""

    _op, _keyword = Op.BIAS, "banned_tokens"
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
