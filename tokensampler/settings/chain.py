"""The stages that checked settings stand for."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tokensampler import stages
from tokensampler.controls.markers import markers_of
from tokensampler.controls.phrases import BannedPhrases
from tokensampler.controls.thinking import Thinking
from tokensampler.operations import Kind
from tokensampler.settings.dialects import ORDERS, Dialect
from tokensampler.settings.reading import Settings
from tokensampler.settings.table import DECLARED, ENTRIES, OPTIONS, STAGES
from tokensampler.settings.values import STEPS, Biases
from tokensampler.settings.vocabulary import breaker_ids, eos_tokens, vocab_size
from tokensampler.stages.base import Stage
from tokensampler.typing import Tokenizer

DEFAULT_BREAKERS = ("\n", ":", '"', "*")
CUTS = {name for name, stage in STAGES.items() if stage._op.kind == Kind.CUT}
_MOVABLE = set(itertools.chain(*STEPS.values()))  # the others run whatever `samplers` lists
_MEMORY = ("mirostat", "adaptive_target")


def sampler_arguments(
    settings: Settings, dialect: Dialect, tokenizer: Tokenizer | None = None
) -> dict[str, Any]:
    """The arguments of Sampler: `stages`, and those of the others that the settings hold."""
    settings = settings.over(Settings(dict(dialect.defaults)))
    chain = _Builder(settings, dialect, tokenizer).stages()
    seed = settings.get("seed")
    return {"stages": chain, "seed": None if seed is None else seed % (1 << 64)}


def stages_from_keywords(order: str, keywords: Mapping[str, object]) -> list[Stage]:
    """The chain of Sampler's keywords. The options of stages that are off are checked too."""
    if not isinstance(order, str) or order not in ORDERS:
        raise ValueError(f"order must be one of {', '.join(map(repr, ORDERS))}, but is {order!r}")
    checked = {
        name: value if name in DECLARED else ENTRIES[name].check(name, value)
        for name, value in keywords.items()
    }
    return _Builder(Settings(checked), ORDERS[order], None).stages()


def end_tokens(settings: Settings, tokenizer: Tokenizer | None) -> tuple[int, ...]:
    """The ids at which the text ends."""
    if settings.get("end_tokens") is not None:
        return tuple(settings.get("end_tokens"))
    own = () if tokenizer is None or settings.get("ignore_eos") else eos_tokens(tokenizer)
    return (*own, *(settings.get("stop_token_ids") or ()))


class _Builder:
    def __init__(self, settings: Settings, dialect: Dialect, tokenizer: Tokenizer | None) -> None:
        self._settings, self._dialect, self._tokenizer = settings, dialect, tokenizer
        self._get = settings.get
        self._mirostat_is_alone = dialect.mirostat_runs_alone and bool(self._get("mirostat"))
        self._dynatemp_range = None if self._mirostat_is_alone else self._get("dynatemp_range")

    def stages(self) -> list[Stage]:
        if self._get("mirostat") and self._get("adaptive_target") is not None:
            problem = "and adaptive_target each steer the draw: give only one"
            raise self._settings.error("mirostat", problem)
        chain = self._thinking()
        for name in self._order():
            if name == "temperature" and self._dynatemp_range:
                name = "dynatemp_range"
            if (value := self._get(name)) is not None:
                with self._settings.blaming(name):
                    stage = self._stage(name, value)
                if stage is not None and not stage._is_off():
                    is_tempered = name == "p_less" and self._dialect.tempers_p_less
                    chain += self._tempered(stage) if is_tempered else [stage]
        return chain

    def _tempered(self, cut: Stage) -> list[Stage]:
        """The cut on tempered scores. The inverse temperature then restores them for the rest."""
        given = np.array(self._get("temperature"), np.float64)
        scale = np.where(given > 0, given, 1)  # a greedy row has no inverse, and needs none
        if (scale == 1).all():
            return [cut]
        return [stages.Temperature(scale.tolist()), cut, stages.Temperature((1 / scale).tolist())]

    def _thinking(self) -> list[Stage]:
        """A Thinking holds the budget, and lets a loop limit end a thought instead of the text."""
        budget, tokenizer = self._get("thinking_budget"), self._tokenizer
        if budget is None and (tokenizer is None or not self._get("repetition_detection")):
            return []
        with self._settings.blaming("thinking_budget"):
            thinks = bool(markers_of(self._need()).start)
            if budget is not None and not thinks:
                raise ValueError(
                    "thinking_budget needs a model that thinks, with <think> or the like"
                )
        with self._settings.blaming("reasoning_budget_message"):
            message = self._get("reasoning_budget_message") or ""
            return [Thinking(self._need(), budget=budget, message=message)] if thinks else []

    def _order(self) -> list[str]:
        order = self._dialect.order
        listed = ("temperature",) if self._mirostat_is_alone else self._get("samplers")
        if listed is not None:
            names = [*(name for name in order if name not in {*_MOVABLE, *listed}), *listed]
            return [n for n in names if n not in _MEMORY] + [n for n in _MEMORY if n in names]
        is_greedy = self._dialect.greedy_skips_cuts and self._get("temperature") == 0
        skipped = CUTS if is_greedy and not self._dynatemp_range else ()
        return [name for name in order if name not in skipped]

    def _stage(self, name: str, value: Any) -> Stage | None:
        """The stage that this setting turns on, unless it has nothing to do."""
        options = self._options(name)
        match name:
            case "logit_bias" | "sequence_bias" if isinstance(value, Biases):
                return stages.LogitBias(self._summed(value)) if value else None
            case "banned_tokens" | "banned_sequences" if value == ():
                return None
            case "allowed_tokens" if self._tokenizer is not None and value:
                if min(value) >= (size := vocab_size(self._tokenizer)):
                    raise ValueError(f"{name} must hold an id below {size}, the vocabulary's size")
            case "bad_words":
                return stages.BannedSequences.from_phrases(value, self._need()) if value else None
            case "ban_eos_token":
                return stages.BannedTokens(eos_tokens(self._need())) if value else None
            case "begin_suppress_tokens":
                return stages.MinTokens(1, value) if value else None
            case "min_tokens" if "end_tokens" not in options and self._dialect.name != "Sampler":
                options["end_tokens"] = end_tokens(self._settings, self._tokenizer)
                if value and not options["end_tokens"]:
                    self._need("tokenizer=, or end_tokens")
                    return None  # there is no end token to mask
            case "dry_multiplier" if value:
                texts = self._get("dry_sequence_breakers")
                if texts := DEFAULT_BREAKERS if texts is None else texts:
                    options["breakers"] = breaker_ids(self._need(), texts)
            case "xtc_probability" if value and self._dialect.xtc_spares_newline:
                newline = self._need().encode("\n", add_special_tokens=True)
                stops = self._get("stop_token_ids") or ()
                options["special_tokens"] = [*newline, *eos_tokens(self._need()), *stops]
            case "dynatemp_range":
                middle, exponent = self._get("temperature"), self._get("dynatemp_exponent")
                middle = 1 if middle is None else middle
                low, high = max(middle - value, 0), middle + value
                return stages.DynamicTemperature(low, high, **_given(exponent=exponent))
            case "mirostat":
                options = _given(tau=self._get("mirostat_tau"), eta=self._get("mirostat_eta"))
                return stages.Mirostat(**options) if value else None
            case "banned_strings":
                return BannedPhrases(value, self._need()) if value else None
            case "repetition_detection":
                ends = end_tokens(self._settings, self._tokenizer)
                if not ends:
                    self._need("tokenizer=, or stop_token_ids")
                    raise ValueError(f"{name} needs a token that ends the text, but none does")
                limit: Stage = dataclasses.replace(value, end_tokens=ends)
                return limit
        make: Callable[..., Stage] = STAGES[name]
        if _is_zero(value) and 0 in STAGES[name]._op.off:
            # Even a stage that is off would check its options, and refuse that 0.
            options = {}
        return make(value, **options)

    def _options(self, stage: str) -> dict[str, Any]:
        options = dict(self._dialect.fields.get(stage, {}))
        for name, option in OPTIONS.items():
            if stage in option.stages and name in self._settings.values:
                options[option.field] = value = self._get(name)
                # A dialect's `Span` lets an invalid 0 through for a stage that is off. This is on.
                if _is_zero(value) and not _is_zero(self._get(stage)):
                    with self._settings.blaming(name):
                        ENTRIES[name].check(name, value)
        return _given(**options)

    def _summed(self, biases: Biases) -> dict[int, float]:
        """A text stands for each of its tokens."""
        sums: dict[int, float] = collections.defaultdict(float)
        encode = functools.cache(lambda text: self._need().encode(text, add_special_tokens=False))
        for key, amount in biases:
            ids = [key] if isinstance(key, int) else encode(key)
            for token in ids:
                sums[token] += amount
        return sums

    def _need(self, what: str = "tokenizer=") -> Tokenizer:
        """The tokenizer, for a setting that cannot do without. `what` is what the user can pass."""
        if self._tokenizer is None:
            raise ValueError(f"it needs a tokenizer, so pass {what}")
        return self._tokenizer


def _is_zero(value: object) -> bool:
    return isinstance(value, int | float) and value == 0


def _given(**options: object) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
