"""The chain that a transformers generation config stands for. transformers is not imported."""

import dataclasses
import difflib
import json
import numbers
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokensampler.presets.keywords import EDIT_KEYWORDS, KEYWORDS, stages_from_keywords
from tokensampler.stages import MinTokens, Temperature, TopK, Typical
from tokensampler.stages.base import Stage
from tokensampler.stages.settings import LENGTH, token_ids, token_sequence

FILE_NAME = "generation_config.json"
FILE_LIMIT = 1 << 22  # bytes: enough for any config, and a file of weights is refused unread
DEFAULT_TOP_K = 50

# What transformers applies only if do_sample is true.
SAMPLING_SETTINGS = (
    *("temperature", "top_h", "top_k", "top_p", "min_p", "typical_p"),
    *("epsilon_cutoff", "eta_cutoff"),
)

# Settings that change which token comes next and that no stage follows, with their off values.
_BEYOND_US: dict[str, Any] = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "dola_layers": [],
    "constraints": [],
    "force_words_ids": [],
    "guidance_scale": 1,
    "watermarking_config": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "min_length": 0,  # it counts the prompt
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "forced_decoder_ids": [],
    "exponential_decay_length_penalty": None,
    # Not transformers' own, but some configs carry them for other engines.
    "mirostat": 0,
    "mirostat_mode": 0,
    "dry_multiplier": 0,
    "dynatemp_range": 0,
    "repeat_penalty": 1,
    "tfs": 1,
    "tfs_z": 1,
    "top_a": 0,
}
_FOLLOWED = (
    *KEYWORDS,
    *("do_sample", "sequence_bias", "bad_words_ids", "min_new_tokens"),
    *("suppress_tokens", "begin_suppress_tokens"),
)
# The others are too like harmless keys, such as max_tokens.
_MISSPELLABLE = sorted({*_FOLLOWED} - {"min_tokens", "min_new_tokens", "end_tokens"})
# A key that marks each of the files that lie beside a generation config.
_OTHER_FILES = {
    "model_type": "model",
    "weight_map": "model",
    "tokenizer_class": "tokenizer",
    "added_tokens": "tokenizer",
}


def read_settings(config: Any) -> dict[str, Any]:
    """The settings that are not None in a GenerationConfig, dict, JSON file or model folder."""
    if isinstance(config, str | os.PathLike):
        config = _read_file(Path(config).expanduser())
    elif hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise TypeError(
            "config must be a GenerationConfig, a dict, a JSON file or a model folder, "
            f"but got {type(config).__name__}"
        )
    settings = {name: value for name, value in config.items() if value is not None}
    described = next((kind for name, kind in _OTHER_FILES.items() if name in settings), None)
    if described and settings.keys().isdisjoint(_FOLLOWED):
        raise ValueError(
            f"config describes a {described} and holds no sampling setting: pass the model's "
            f"generation_config, or its {FILE_NAME}"
        )
    return settings


def sampling_stages(settings: Mapping[str, Any]) -> list[Stage]:
    """The stages that follow the edits, with transformers' defaults and its rule for ties."""
    if not _samples(settings):
        return [Temperature(0)]
    keywords = {"top_k": DEFAULT_TOP_K, **settings}
    keywords = {name: keywords.get(name) for name in KEYWORDS if name not in EDIT_KEYWORDS}
    if keywords["xtc_probability"] is not None:
        keywords["end_tokens"] = _end_tokens(settings)
    return [
        dataclasses.replace(stage, keep_ties=True) if isinstance(stage, TopK | Typical) else stage
        for stage in stages_from_keywords("transformers", keywords)
    ]


def stages_from_config(saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> list[Stage]:
    """The whole chain. An override of None turns a setting off, as it does in generate()."""
    known = (*_FOLLOWED, *_BEYOND_US, *saved, "eos_token_id")
    if unknown := [name for name in overrides if name not in known]:
        raise TypeError(
            f"from_generation_config has no setting {', '.join(unknown)}: it takes those of a "
            "generation config, and the keywords of Sampler but for order and stages"
        )
    settings = {**saved, **overrides}
    if "min_tokens" in overrides or "min_new_tokens" in overrides:  # two names for one setting
        settings |= {name: overrides.get(name) for name in ("min_tokens", "min_new_tokens")}
    if problems := _not_honoured(settings):
        raise ValueError(
            f"a Sampler cannot honour {'; '.join(problems.values())}. To go on without, pass "
            + ", ".join(_switched_off(name) for name in problems)
        )
    if not _samples(settings):
        _point_out_unused(settings, overrides)
    return [*_edit_stages(settings), *sampling_stages(settings)]


def _read_file(path: Path) -> dict[str, Any]:
    if path.is_dir():
        path /= FILE_NAME
    if not path.exists():
        raise FileNotFoundError(
            f"there is no file {str(path)!r}: config must be a JSON file or a folder that holds "
            f"{FILE_NAME} (for a model's name, pass GenerationConfig.from_pretrained(name))"
        )
    with path.open("rb") as file:
        data = file.read(FILE_LIMIT + 1)
    if len(data) > FILE_LIMIT:
        raise ValueError(f"{str(path)!r} is over {FILE_LIMIT >> 20} MiB, too large for a config")
    try:
        settings = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{str(path)!r} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{str(path)!r} must hold a JSON object, but holds {settings!r:.60}")
    return settings


def _samples(settings: Mapping[str, Any]) -> bool:
    do_sample = settings.get("do_sample")
    if do_sample not in (None, True, False):
        raise TypeError(f"do_sample must be true or false, but is {do_sample!r}")
    return bool(do_sample)


def _not_honoured(settings: Mapping[str, Any]) -> dict[str, str]:
    """Each such setting's name, and how to show it."""
    problems = {}
    for name, value in settings.items():
        if value is None:
            continue
        if name == "min_length" and _min_tokens(settings) is not None:
            continue  # as in generate(), min_new_tokens takes its place
        if name in _BEYOND_US:
            if value != _BEYOND_US[name]:
                problems[name] = f"{name}={value!r:.60}"
        elif name in ("min_new_tokens", "min_tokens"):
            if LENGTH.check(name, value) and not _end_tokens(settings):
                problems[name] = f"{name}={value!r:.60} with no eos_token_id or end_tokens"
        elif name == "sequence_bias":
            if any(len(ids) != 1 for ids, _ in _sequences(name, value)):
                problems[name] = f"{name} with a sequence that is not one token"
        elif name not in _FOLLOWED and (meant := _misspelling_of(str(name))):
            problems[name] = f"{name!r}, which looks like a misspelling of {meant}"
        elif isinstance(value, Mapping) and not value.keys().isdisjoint(_FOLLOWED):
            problems[name] = f"{name!r}, whose settings are not at the top level"
    return problems


def _misspelling_of(name: str) -> str | None:
    if name == "temp":  # as mlx-lm and llama.cpp call it
        return "temperature"
    return next(iter(difflib.get_close_matches(name.lower(), _MISSPELLABLE, 1, cutoff=0.8)), None)


def _switched_off(name: str) -> str:
    return f"{name}=None" if name.isidentifier() else f"**{{{name!r}: None}}"


def unused_if_greedy(settings: Mapping[str, Any]) -> list[str]:
    """The settings that ask for sampling."""
    names = [n for n in KEYWORDS if n not in EDIT_KEYWORDS and settings.get(n) is not None]
    return [] if settings.get("temperature") == 0 else names


def _point_out_unused(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
    """Greedy was not asked for in so many words, yet there are settings for sampling."""
    if "do_sample" in overrides:
        return
    for given, refuse in (overrides, True), (settings, False):
        if not (names := unused_if_greedy(given)):
            continue
        problem = (
            f"without do_sample the config is greedy, so {', '.join(names)} would do nothing: "
            "pass do_sample=True to sample, or do_sample=False"
        )
        if refuse:
            raise ValueError(problem)
        if "do_sample" not in settings and "temperature" not in overrides:
            warnings.warn(problem, stacklevel=4)


def _sequences(name: str, value: Any) -> list[tuple[tuple[int, ...], Any]]:
    """The entries of sequence_bias, or of a list of sequences, as (token ids, bias)."""
    try:
        if name != "sequence_bias":
            return [(token_sequence(name, token_ids(name, ids)), None) for ids in value]
        pairs = value.items() if isinstance(value, Mapping) else value
        return [(token_ids(name, ids), bias) for ids, bias in pairs]
    except (TypeError, ValueError) as error:
        form = "[[[id, ...], bias], ...]" if name == "sequence_bias" else "[[id, ...], ...]"
        raise ValueError(f"{name} must have the form {form}, but is {value!r:.60}") from error


def _end_tokens(settings: Mapping[str, Any]) -> tuple[int, ...]:
    for name in "end_tokens", "eos_token_id":
        if (ids := settings.get(name)) is not None:
            return token_ids(name, [ids] if isinstance(ids, numbers.Integral) else ids)
    return ()


def _min_tokens(settings: Mapping[str, Any]) -> Any:
    ours, theirs = settings.get("min_tokens"), settings.get("min_new_tokens")
    if ours is not None and theirs is not None and ours != theirs:
        raise ValueError(f"min_tokens={ours!r} and min_new_tokens={theirs!r} must not differ")
    return theirs if ours is None else ours


def _edit_stages(settings: Mapping[str, Any]) -> list[Stage]:
    def entries(name: str) -> list[tuple[tuple[int, ...], Any]]:
        return [] if settings.get(name) is None else _sequences(name, settings[name])

    def ids(name: str) -> tuple[int, ...]:
        return () if settings.get(name) is None else token_ids(name, settings[name])

    keywords = {name: settings.get(name) for name in EDIT_KEYWORDS}
    if (fewest := _min_tokens(settings)) is not None:
        keywords |= {"min_tokens": fewest, "end_tokens": _end_tokens(settings)}

    ends = settings.get("eos_token_id")  # generate() never bans one as a bad word
    ends = ends if isinstance(ends, list | tuple) else [ends]
    bad_words = [words for words, _ in entries("bad_words_ids")]
    single = [words[0] for words in bad_words if len(words) == 1 and words[0] not in ends]
    longer = [words for words in bad_words if len(words) > 1]
    keywords["banned_tokens"] = [*ids("banned_tokens"), *ids("suppress_tokens"), *single] or None
    own = [words for words, _ in entries("banned_sequences")]
    keywords["banned_sequences"] = [*own, *longer] or None

    bias = {token: amount for (token,), amount in entries("sequence_bias")}
    first = ids("begin_suppress_tokens")
    return [
        *stages_from_keywords("transformers", {"logit_bias": bias or None}),
        *stages_from_keywords("transformers", keywords),
        *([MinTokens(1, first)] if first else []),
    ]
