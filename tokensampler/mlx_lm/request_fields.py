"""The sampler that a request to the server asks for. Each error names the request's field.

mlx-lm's fields keep mlx-lm's meaning and order. Stages that it lacks take the keyword of Sampler
as their field, or else the name that llama.cpp's server gives them.
"""

import dataclasses
import functools
import secrets
from collections.abc import Mapping
from typing import Any

from tokensampler.backends.request import key_part
from tokensampler.presets.keywords import stages_from_keywords
from tokensampler.sampler import Sampler
from tokensampler.stages import (
    DRY,
    XTC,
    AdaptiveP,
    AllowedTokens,
    DynamicTemperature,
    FrequencyPenalty,
    Mirostat,
    PresencePenalty,
    RepetitionPenalty,
    Temperature,
    TopP,
)
from tokensampler.stages.base import Stage
from tokensampler.stages.settings import NOT_NEGATIVE

_TOKEN_FIELDS = ("logit_bias", "banned_tokens", "allowed_tokens")
_CUT_FIELDS = (
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "epsilon_cutoff",
    "eta_cutoff",
    "top_h",
    "top_n_sigma",
    "xtc_probability",
    "xtc_threshold",
    "min_tokens_to_keep",
)
_PENALTIES = {
    "repetition": RepetitionPenalty,
    "presence": PresencePenalty,
    "frequency": FrequencyPenalty,
}
# What the servers that clients are written for take as "off" or "all", and we would refuse.
_MEANS_NONE = {
    "top_p": 0,
    "repetition_penalty": 0,
    "repetition_context_size": 0,
    "presence_context_size": 0,
    "frequency_context_size": 0,
    "top_n_sigma": -1,
    "dry_penalty_last_n": -1,
    "adaptive_target": -1,
}
_DEFAULT_BREAKERS = ("\n", ":", '"', "*")
_MOST_BREAKERS, _LONGEST_BREAKER = 64, 40


@dataclasses.dataclass(frozen=True)
class Sampling:
    """A request's checked settings. They pickle, so every rank gets the same, seed included."""

    stages: tuple[Stage, ...]
    breakers: tuple[str, ...]
    seed: int

    def sampler(self, tokenizer: Any) -> Sampler:
        """The sampler, with the ids that depend on the model's tokenizer filled in."""
        stages, vocab_size = [], _vocab_size(tokenizer)
        for stage in self.stages:
            if isinstance(stage, AllowedTokens) and min(stage.ids) >= vocab_size:
                raise ValueError(
                    f"allowed_tokens must hold an id below {vocab_size}, the size of the "
                    f"vocabulary, but its lowest is {min(stage.ids)}"
                )
            if isinstance(stage, XTC):
                spared = [*tokenizer.encode("\n"), *tokenizer.eos_token_ids]
                stage = dataclasses.replace(stage, special_tokens=spared)
            elif isinstance(stage, DRY):
                stage = dataclasses.replace(stage, breakers=_breaker_ids(tokenizer, self.breakers))
            stages.append(stage)
        return Sampler(stages=stages, seed=self.seed, vocab_size=vocab_size)


def read_sampling(body: Mapping[str, Any]) -> Sampling:
    """The settings in a request's JSON, to which the server's defaults have been added."""
    fields = {
        name: value
        for name, value in body.items()
        if value is not None and (name not in _MEANS_NONE or value != _MEANS_NONE[name])
    }
    try:
        edits, cuts, scaling = _edits(fields), _cuts(fields), _temperature(fields)
        greedy = scaling == Temperature(0)  # as in mlx-lm, whatever the cuts
        stages = (*edits, *([] if greedy else cuts), scaling, *_memory(fields))
        seed = _one(fields, "seed", secrets.randbits(64))
        return Sampling(stages, _breakers(fields), int(key_part("seed", seed)))
    except TypeError as error:
        raise ValueError(str(error)) from None


def _one(fields: Mapping[str, Any], name: str, default: Any = None) -> Any:
    """A field that a Sampler would also take as a list, with a value for each row."""
    value = fields.get(name, default)
    if isinstance(value, list):
        raise ValueError(f"{name} must be one number, but is a list")
    return value


def _stage(kind: Any, fields: Mapping[str, Any], **names: str) -> list[Stage]:
    """The stage with each setting from the named field. Without the first field there is none."""
    settings = {
        setting: kind.__dataclass_fields__[setting].metadata["rule"].check(name, _one(fields, name))
        for setting, name in names.items()
        if name in fields
    }
    return [kind(**settings)] if next(iter(names)) in settings else []


def _edits(fields: Mapping[str, Any]) -> list[Stage]:
    stages = list(stages_from_keywords("mlx-lm", {n: fields.get(n) for n in _TOKEN_FIELDS}))
    for name, kind in _PENALTIES.items():
        penalty = _stage(kind, fields, penalty=f"{name}_penalty", window=f"{name}_context_size")
        stages += penalty if fields.get(f"{name}_penalty") else []
    dry = _stage(
        DRY,
        fields,
        multiplier="dry_multiplier",
        base="dry_base",
        allowed_length="dry_allowed_length",
        window="dry_penalty_last_n",
    )
    return stages + (dry if fields.get("dry_multiplier") else [])


def _cuts(fields: Mapping[str, Any]) -> list[Stage]:
    keywords = {name: _one(fields, name) for name in _CUT_FIELDS}
    if keywords["xtc_threshold"] == 0 and not keywords["xtc_probability"]:
        del keywords["xtc_threshold"]  # clients send both as 0 for off
    return [
        dataclasses.replace(stage, keep_ties=True) if isinstance(stage, TopP | XTC) else stage
        for stage in stages_from_keywords("mlx-lm", keywords)
    ]


def _temperature(fields: Mapping[str, Any]) -> Stage:
    fixed = Temperature(_one(fields, "temperature", 0))
    spread = NOT_NEGATIVE.check("dynatemp_range", _one(fields, "dynatemp_range", 0))
    exponent = NOT_NEGATIVE.check("dynatemp_exponent", _one(fields, "dynatemp_exponent", 1))
    if not spread:
        return fixed
    high = NOT_NEGATIVE.check("temperature + dynatemp_range", fixed.value + spread)
    return DynamicTemperature(max(fixed.value - spread, 0), high, exponent)


def _memory(fields: Mapping[str, Any]) -> list[Stage]:
    version = fields.get("mirostat", 0)
    if version not in (0, 2):
        raise ValueError(f"mirostat must be 2, or 0 for off, but is {version!r}")
    with_tau = {"mirostat_tau": Mirostat.tau, **fields}
    mirostat = _stage(Mirostat, with_tau, tau="mirostat_tau", eta="mirostat_eta")
    adaptive = _stage(AdaptiveP, fields, target="adaptive_target", decay="adaptive_decay")
    if version and adaptive:
        raise ValueError("mirostat and adaptive_target each steer the draw, so give only one")
    return mirostat if version else adaptive


def _breakers(fields: Mapping[str, Any]) -> tuple[str, ...]:
    name = "dry_sequence_breakers"
    breakers = check_texts(name, fields.get(name, list(_DEFAULT_BREAKERS)))
    if len(breakers) > _MOST_BREAKERS or not all(0 < len(b) <= _LONGEST_BREAKER for b in breakers):
        raise ValueError(
            f"{name} must be at most {_MOST_BREAKERS} strings of 1 to {_LONGEST_BREAKER} characters"
        )
    return breakers


def check_texts(name: str, texts: Any) -> tuple[str, ...]:
    """A list of strings that a tokenizer can take: JSON also lets half a surrogate pair in."""
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise ValueError(f"{name} must be a list of strings, but is {texts!r}")
    try:
        "".join(texts).encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} must be valid Unicode: {error.reason}") from None
    return tuple(texts)


@functools.lru_cache(maxsize=1)
def _vocab_size(tokenizer: Any) -> int:
    """A model's ids beyond its tokenizer's have no text, and mlx-lm's detokenizer fails on them."""
    return int(max(len(tokenizer), *(token + 1 for token in tokenizer.eos_token_ids), 1))


@functools.lru_cache(maxsize=1)
def _token_texts(tokenizer: Any) -> list[str]:
    return list(tokenizer.batch_decode([[token] for token in range(len(tokenizer))]))


@functools.lru_cache(maxsize=8)
def _breaker_ids(tokenizer: Any, breakers: tuple[str, ...]) -> tuple[Any, ...]:
    """Every token whose text holds a breaker, and the ids that each breaker is encoded as."""
    texts = _token_texts(tokenizer)
    holding = (token for b in breakers for token, text in enumerate(texts) if b in text)
    encoded = (tuple(tokenizer.encode(b, add_special_tokens=False)) for b in breakers)
    return (*holding, *filter(None, encoded))
