"""The chain that Sampler's keywords stand for, in each peer's order."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from tokensampler import stages
from tokensampler.operations import Kind
from tokensampler.stages.base import Stage
from tokensampler.stages.settings import WINDOW, token_ids

Value = Literal["number", "count", "flag", "ids", "sequences", "bias"]


class Keyword(NamedTuple):
    kind: Value
    help: str


def _keyword_of(stage: type[Stage]) -> Keyword:
    first = dataclasses.fields(stage)[0]
    kind: Any = first.name  # what holds no numbers is named for what it holds
    if "rule" in first.metadata:
        kind = "count" if first.metadata["rule"].integer else "number"
    return Keyword(kind, (inspect.getdoc(stage) or "").partition("\n")[0])


_CLASSES: list[type[Stage]] = [getattr(stages, name) for name in stages.__all__]
_STAGES = {
    stage._keyword or stage._op.keyword: stage
    for stage in sorted(_CLASSES, key=lambda stage: (stage._op, stage._keyword))
    if stage._op.keyword
}
# Keywords that set a field of every stage that has it.
_OPTIONS = {
    "penalty_window": ("window", Keyword("count", "Penalise only so many of the last tokens.")),
    "penalize_prompt": ("penalize_prompt", Keyword("flag", "Penalise the prompt's tokens too.")),
    "end_tokens": (
        "end_tokens",
        Keyword("ids", "The end tokens, for min_tokens and XTC."),
    ),
    "xtc_threshold": ("threshold", Keyword("number", "The probability from which XTC drops.")),
    "min_tokens_to_keep": ("min_tokens_to_keep", Keyword("count", "The fewest that a cut keeps.")),
}
KEYWORDS = {name: _keyword_of(stage) for name, stage in _STAGES.items()} | {
    name: keyword for name, (_, keyword) in _OPTIONS.items()
}

_EDITS = " ".join(name for name, stage in _STAGES.items() if stage._op.kind == Kind.EDIT)
_LATE_CUTS = "epsilon_cutoff eta_cutoff"
EDIT_KEYWORDS = (*_EDITS.split(), "penalty_window", "penalize_prompt", "end_tokens")

# A stage that a peer lacks stands where it is among its neighbours in the peer that has it.
ORDERS = {
    "transformers": f"{_EDITS} temperature top_n_sigma top_h top_k top_p min_p typical_p "
    f"{_LATE_CUTS} xtc_probability",
    "mlx-lm": f"{_EDITS} top_n_sigma top_h top_p min_p typical_p {_LATE_CUTS} xtc_probability "
    "top_k temperature",
    "llama.cpp": f"{_EDITS} top_n_sigma top_h top_k typical_p top_p min_p {_LATE_CUTS} "
    "xtc_probability temperature",
    "vllm": f"{_EDITS} temperature top_n_sigma top_h min_p top_k top_p typical_p {_LATE_CUTS} "
    "xtc_probability",
}


def stages_from_keywords(order: str, keywords: Mapping[str, Any]) -> tuple[Stage, ...]:
    """Every value given is checked, also those of stages that are off and so left out."""
    if not isinstance(order, str) or order not in ORDERS:
        raise ValueError(f"order must be one of {', '.join(map(repr, ORDERS))}, but is {order!r}")
    options = _checked_options(keywords)
    chain = []
    for name in ORDERS[order].split():
        if keywords.get(name) is not None:
            fields = set(_STAGES[name].__dataclass_fields__)
            if _STAGES[name] is stages.NoRepeatNGram:  # which is no penalty
                fields.remove("window")
            make: Callable[..., Stage] = _STAGES[name]
            stage = make(keywords[name], **{key: options[key] for key in fields & options.keys()})
            if not stage._is_off():
                chain.append(stage)
    return tuple(chain)


def _checked_options(keywords: Mapping[str, Any]) -> dict[str, Any]:
    given = {field: keywords.get(name) for name, (field, _) in _OPTIONS.items()}
    options = {field: value for field, value in given.items() if value is not None}
    options["window"] = WINDOW.check("penalty_window", options.get("window"))
    options["end_tokens"] = token_ids("end_tokens", options.get("end_tokens", ()))
    for stage in stages.XTC, stages.PresencePenalty:
        stage(0, **{key: options[key] for key in stage.__dataclass_fields__ if key in options})
    return options


def plain_copy(value: Any) -> Any:
    """A copy of a keyword's value that holds no array, for `Sampler.replace` to use again."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {plain_copy(key): plain_copy(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(plain_copy, value))
    if isinstance(value, set | frozenset):
        return set(map(plain_copy, value))
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | range):
        return list(map(plain_copy, value))
    return value
