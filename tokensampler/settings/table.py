"""Every setting, under our own name for it: what it holds, and which stage it goes to."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from tokensampler import stages
from tokensampler.settings import values
from tokensampler.stages.base import Stage
from tokensampler.stages.settings import LENGTH, NOT_NEGATIVE, Rule

Form = Literal[
    "number", "count", "flag", "ids", "sequences", "bias", "text", "texts", "order", "loop"
]


class Entry(NamedTuple):
    form: Form
    check: Callable[[str, Any], Any]  # gives the value in a plain form, or names its fault
    help: str


def _ruled(rule: Rule, help: str) -> Entry:
    if rule.boolean:
        return Entry("flag", rule.check, help)
    return Entry("count" if rule.integer else "number", rule.check, help)


def _entry(field: dataclasses.Field[Any], help: str) -> Entry:
    """The entry for a field of a stage. A field with no rule is told by its name."""
    if "rule" in field.metadata:
        return _ruled(field.metadata["rule"], help)
    if "switch" in field.metadata:
        return Entry("flag", values.flag, help)
    if field.name == "bias":
        return Entry("bias", values.biases, help)
    if field.name == "sequences":
        return Entry("sequences", values.sequences, help)
    return Entry("ids", values.ids, help)


def _main_entry(stage: type[Stage]) -> Entry:
    return _entry(dataclasses.fields(stage)[0], (inspect.getdoc(stage) or "").partition("\n")[0])


_CLASSES: list[type[Stage]] = [getattr(stages, name) for name in stages.__all__]
# The stages whose line in the table of operations gives them a keyword.
DECLARED = {
    stage._keyword or stage._op.keyword: stage
    for stage in sorted(_CLASSES, key=lambda stage: (stage._op, stage._keyword))
    if stage._op.keyword
}
# Each setting that is the first argument of a stage, which it turns on.
STAGES: dict[str, type[Stage]] = {
    **DECLARED,
    "dry_multiplier": stages.DRY,
    "adaptive_target": stages.AdaptiveP,
    "sequence_bias": stages.LogitBias,
}


def _having(field: str) -> tuple[str, ...]:
    return tuple(name for name, stage in STAGES.items() if field in stage.__dataclass_fields__)


class Option(NamedTuple):
    """A setting that fills a field of some stages. Of two for one field, the later wins."""

    field: str
    stages: tuple[str, ...]
    help: str


PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_DRY, _XTC = ("dry_multiplier",), ("xtc_probability",)
_KEYWORD_OPTIONS = {
    "penalty_window": Option("window", PENALTIES, "Penalise only so many of the last tokens."),
    "penalize_prompt": Option(
        "penalize_prompt", _having("penalize_prompt"), "Penalise the prompt's tokens too."
    ),
    "end_tokens": Option(
        "end_tokens", _having("end_tokens"), "The end tokens, for min_tokens and XTC."
    ),
    "xtc_threshold": Option("threshold", _XTC, "The probability from which XTC drops."),
    "min_tokens_to_keep": Option(
        "min_tokens_to_keep", _having("min_tokens_to_keep"), "The fewest that a cut keeps."
    ),
}
OPTIONS = _KEYWORD_OPTIONS | {
    **{
        name.replace("penalty", "context_size"): Option("window", (name,), f"The window of {name}.")
        for name in PENALTIES
    },
    "repetition_normalized": Option("normalized", PENALTIES[:1], "Penalise log-probabilities."),
    "min_p_keeps": Option("min_tokens_to_keep", ("min_p",), "The fewest that min-p keeps."),
    "xtc_special_tokens": Option("special_tokens", _XTC, "The ids that XTC never drops."),
    "no_repeat_ngram_window": Option("window", ("no_repeat_ngram_size",), "How far back to look."),
    "dry_base": Option("base", _DRY, "The factor by which DRY grows with each token."),
    "dry_allowed_length": Option("allowed_length", _DRY, "The length from which DRY acts."),
    "dry_penalty_last_n": Option("window", _DRY, "How many of the last tokens DRY reads."),
    "adaptive_decay": Option("decay", ("adaptive_target",), "How slowly adaptive-p forgets."),
}

_MIROSTAT = stages.Mirostat.__dataclass_fields__
_MODE = Rule("2, or 0 for off", lambda x: x in (0, 2), integer=True)
_SEED = Rule("a whole number from -2^63 to 2^64 - 1", lambda x: -(2**63) <= x < 2**64, integer=True)
# The settings that `chain` reads by name.
_OTHERS = {
    "seed": _ruled(_SEED, "The seed."),
    "samplers": Entry("order", values.order, "The stages in order, by llama.cpp's names."),
    "dynatemp_range": _ruled(NOT_NEGATIVE, "How far the temperature may move with the entropy."),
    "dynatemp_exponent": _ruled(NOT_NEGATIVE, "The power of the entropy that moves it."),
    "mirostat": _ruled(_MODE, "2 for Mirostat 2."),
    "mirostat_tau": _entry(_MIROSTAT["tau"], "The surprise that Mirostat aims at, in bits."),
    "mirostat_eta": _entry(_MIROSTAT["eta"], "How fast Mirostat learns."),
    "dry_sequence_breakers": Entry("texts", values.breakers, "Texts that end a repeat for DRY."),
    "bad_words": Entry("texts", values.phrases, "Ban the ids that these are encoded as."),
    "begin_suppress_tokens": Entry("ids", values.ids, "Mask these ids at the first position."),
    "ban_eos_token": Entry("flag", values.flag, "Mask the model's end tokens."),
    "ignore_eos": Entry("flag", values.flag, "The model's end tokens do not end the text."),
    "stop_token_ids": Entry("ids", values.ids, "More ids that end the text."),
    "thinking_budget": _ruled(LENGTH, "End the thinking after so many tokens."),
    "reasoning_budget_message": Entry("text", values.message, "Write this before that end."),
    "banned_strings": Entry("texts", values.phrases, "Keep these out of the text, in any case."),
    "repetition_detection": Entry("loop", values.loop, "End a thought or a text that repeats."),
}

ENTRIES: Mapping[str, Entry] = {
    **{name: _main_entry(stage) for name, stage in STAGES.items()},
    **{
        name: _entry(STAGES[option.stages[0]].__dataclass_fields__[option.field], option.help)
        for name, option in OPTIONS.items()
    },
    **_OTHERS,
}
KEYWORDS = {name: ENTRIES[name] for name in (*DECLARED, *_KEYWORD_OPTIONS)}
