"""Stages that drop tokens. Each measures what earlier stages left, and keeps at least one."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from tokensampler.plan import Op, Step
from tokensampler.stages.base import Stage, main_setting, setting, switch
from tokensampler.stages.settings import (
    COUNT,
    FLAG,
    NOT_NEGATIVE,
    POSITIVE_SHARE,
    SHARE,
    Rule,
    token_ids,
)
from tokensampler.typing import Setting

__all__ = ["XTC", "Epsilon", "Eta", "MinP", "PLess", "TopH", "TopK", "TopNSigma", "TopP", "Typical"]

_TOP_K = Rule("a whole number, or 0, -1 or None for off", lambda k: k >= -1, integer=True)
_TOP_P = Rule(
    "above 0 and at most 1 (0 means 'off' to some samplers and 'top token' to others: "
    "use top_p=1 or top_k=1)",
    lambda p: 0 < p <= 1,
)


def _fewest() -> Any:
    return setting(COUNT, "min_tokens_to_keep", default=1, kw_only=True)


@dataclass(frozen=True, repr=False)
class TopK(Stage):
    """Keep exactly the k best tokens, lower ids first among equals, unless `keep_ties`."""

    _op = Op.TOP_K
    k: Setting = main_setting(_op, _TOP_K)
    keep_ties: bool = switch()


@dataclass(frozen=True, repr=False)
class TopP(Stage):
    """Keep the fewest best tokens whose probabilities add up to p."""

    _op = Op.TOP_P
    p: Setting = main_setting(_op, _TOP_P)
    min_tokens_to_keep: Setting = _fewest()
    keep_ties: bool = switch()


@dataclass(frozen=True, repr=False)
class MinP(Stage):
    """Keep the tokens that are at least p times as likely as the best one."""

    _op = Op.MIN_P
    p: Setting = main_setting(_op, SHARE)
    min_tokens_to_keep: Setting = _fewest()


@dataclass(frozen=True, repr=False)
class Typical(Stage):
    """Keep the tokens whose surprise is nearest to the entropy, until they add up to p."""

    _op = Op.TYPICAL
    p: Setting = main_setting(_op, POSITIVE_SHARE)
    min_tokens_to_keep: Setting = _fewest()
    keep_ties: bool = switch()


@dataclass(frozen=True, repr=False)
class Epsilon(Stage):
    """Keep the tokens whose probability is at least e."""

    _op = Op.EPSILON
    e: Setting = main_setting(_op, SHARE)
    min_tokens_to_keep: Setting = _fewest()


@dataclass(frozen=True, repr=False)
class Eta(Stage):
    """Keep the tokens whose probability is at least min(e, sqrt(e) * exp(-entropy))."""

    _op = Op.ETA
    e: Setting = main_setting(_op, SHARE)
    min_tokens_to_keep: Setting = _fewest()


@dataclass(frozen=True, repr=False)
class TopH(Stage):
    """Of the 100 best tokens, keep the best ones that make up at most h of their entropy."""

    _op = Op.TOP_H
    h: Setting = main_setting(_op, POSITIVE_SHARE)


@dataclass(frozen=True, repr=False)
class TopNSigma(Stage):
    """Keep the scores within n standard deviations of the best one. 0 is off."""

    _op = Op.TOP_N_SIGMA
    n: Setting = main_setting(_op, NOT_NEGATIVE)


@dataclass(frozen=True, repr=False)
class PLess(Stage):
    """Keep the tokens whose probability is at least the sum of the squared probabilities.

    `on` is True or False, or one of those for each row.
    """

    _op = Op.P_LESS
    on: Setting = main_setting(_op, FLAG, default=True)


@dataclass(frozen=True, repr=False)
class XTC(Stage):
    """With some probability, drop all tokens that reach the threshold but the least likely.

    Ids in `special_tokens` and `end_tokens` are never dropped. Nothing is dropped if fewer than
    `min_tokens_to_keep` would be left.
    """

    _op = Op.XTC
    probability: Setting = main_setting(_op, SHARE)
    threshold: Setting = setting(POSITIVE_SHARE, "xtc_threshold", default=0.1)
    min_tokens_to_keep: Setting = _fewest()
    keep_ties: bool = switch()
    special_tokens: Collection[int] = field(default=(), kw_only=True)
    end_tokens: Collection[int] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in "special_tokens", "end_tokens":
            self._set(name, tuple(sorted(set(token_ids(f"XTC's {name}", getattr(self, name))))))

    def _step(self) -> Step:
        return super()._step()._replace(ids=tuple(sorted({*self.special_tokens, *self.end_tokens})))
