"""transformers' generation configs, in our names. transformers is not imported."""

import difflib
import json
import numbers
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokensampler.settings import values
from tokensampler.settings.chain import CUTS
from tokensampler.settings.dialects import SERVER, TRANSFORMERS
from tokensampler.settings.table import KEYWORDS
from tokensampler.stages.settings import LENGTH

FILE_NAME = "generation_config.json"
FILE_LIMIT = 1 << 22  # bytes: enough for any config, and a file of weights is refused unread

# What transformers applies only if do_sample is true, each with the value that changes nothing.
SAMPLING_SETTINGS = {
    **dict.fromkeys(("temperature", "top_h", "top_p", "typical_p"), 1),
    **dict.fromkeys(("top_k", "min_p", "epsilon_cutoff", "eta_cutoff"), 0),
}
_FOR_SAMPLING = [
    name
    for name in KEYWORDS
    if name in {*CUTS, "temperature", "xtc_threshold", "min_tokens_to_keep"}
]
_TRANSLATED = ("do_sample", "bad_words_ids", "min_new_tokens", "suppress_tokens")
_FOLLOWED = {*TRANSFORMERS.names, *_TRANSLATED} - {"seed"}
# A near miss of one of these is refused as a misspelling. Three names are left out, since harmless
# keys such as max_tokens are near misses of them.
_MISSPELLABLE = sorted(_FOLLOWED - {"min_tokens", "min_new_tokens", "end_tokens"})
# A key that marks each of the files that lie beside a generation config.
_OTHER_FILES = {
    "model_type": "model",
    "weight_map": "model",
    "tokenizer_class": "tokenizer",
    "added_tokens": "tokenizer",
}


def read_config(config: Any) -> dict[str, Any]:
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
    settings = {name: values.whole(value) for name, value in config.items() if value is not None}
    described = next((kind for name, kind in _OTHER_FILES.items() if name in settings), None)
    if described and settings.keys().isdisjoint(_FOLLOWED):
        raise ValueError(
            f"config describes a {described} and holds no sampling setting: pass the model's "
            f"generation_config, or its {FILE_NAME}"
        )
    return settings


def overridden(saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """What generate() would follow of a config. An override of None turns a setting off."""
    known = (*_FOLLOWED, *TRANSFORMERS.unsupported, *saved, "eos_token_id")
    if unknown := [name for name in overrides if name not in known]:
        raise TypeError(
            f"from_generation_config has no setting {', '.join(unknown)}: it takes those of a "
            "generation config, and the keywords of Sampler but for order and stages"
        )
    config = {**saved, **overrides}
    if "min_tokens" in overrides or "min_new_tokens" in overrides:  # two names for one setting
        config |= {name: overrides.get(name) for name in ("min_tokens", "min_new_tokens")}
    if problems := _not_honoured(config):
        raise ValueError(
            f"a Sampler cannot honour {'; '.join(problems.values())}. To go on without, pass "
            + ", ".join(_switched_off(name) for name in problems)
        )
    if not _samples(config):
        _point_out_unused(config, overrides)
    if config.get("top_k", 0) is None:
        config["top_k"] = 0
    followed = {name: config.get(name) for name in config.keys() & {*_FOLLOWED, "eos_token_id"}}
    return dict(sorted(followed.items())) | {"do_sample": _samples(config)}


def in_our_names(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config as settings for `Settings.read`. A sampling setting implies an absent do_sample."""
    settings = _renamed(config)
    words = _bad_words(config)
    _extend(settings, "banned_tokens", [ids[0] for ids in words if len(ids) == 1])
    _extend(settings, "banned_sequences", [ids for ids in words if len(ids) > 1])
    if settings.keys() & {"min_tokens", "xtc_probability"} and (ends := _end_tokens(config)):
        settings["end_tokens"] = ends
    if _samples(config) if config.get("do_sample") is not None else unused_if_greedy(config):
        return settings
    greedy = {name: value for name, value in settings.items() if name not in _FOR_SAMPLING}
    return greedy | {"temperature": 0, "top_k": 0}


def server_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `tokensampler serve` that a config stands for."""
    overridden(config, {"do_sample": True})  # it refuses what no stage follows
    fields = {
        SERVER.names[name]: value
        for name, value in _renamed(config).items()
        if name in SERVER.names and name != "seed"
    }
    _extend(fields, "banned_sequences", _bad_words(config))
    if "sequence_bias" in config:
        own = values.biases("logit_bias", config.get("logit_bias", []))
        fields["logit_bias"] = [*map(list, own), *_renamed(config)["sequence_bias"]]
    if "do_sample" in config:
        fields["temperature"] = config.get("temperature", 1) if _samples(config) else 0
    if "repetition_penalty" in config and "penalty_window" not in fields:
        fields.setdefault("repetition_context_size", 0)  # transformers has no window
    if "max_new_tokens" in config:
        fields["max_tokens"] = config["max_new_tokens"]
    return fields


def _renamed(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in our names. bad_words_ids, do_sample and eos_token_id are left out."""
    dropped = (*_TRANSLATED, "eos_token_id")
    settings = {name: v for name, v in config.items() if v is not None and name not in dropped}
    if (fewest := _min_tokens(config)) is not None:
        settings["min_tokens"] = fewest
        settings.pop("min_length", None)  # as in generate(), min_new_tokens takes its place
    if (suppressed := config.get("suppress_tokens")) is not None:
        _extend(settings, "banned_tokens", list(values.ids("suppress_tokens", suppressed)))
    if "sequence_bias" in settings:
        pairs = _sequence_bias(settings["sequence_bias"])
        if any(len(ids) != 1 for ids in pairs):
            raise ValueError("sequence_bias is supported only for sequences of one token")
        settings["sequence_bias"] = [[token, amount] for (token,), amount in pairs.items()]
    return settings


def _extend(settings: dict[str, Any], name: str, more: list[Any]) -> None:
    if more:
        settings[name] = [*KEYWORDS[name].check(name, settings.get(name, ())), *more]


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
    """The settings that no stage can follow, each with its text for the error."""
    problems = {}
    for name, value in settings.items():
        if value is None:
            continue
        if name == "min_length" and _min_tokens(settings) is not None:
            continue  # as in generate(), min_new_tokens takes its place
        if name in TRANSFORMERS.unsupported:
            if value not in TRANSFORMERS.unsupported[name]:
                problems[name] = f"{name}={value!r:.60}"
        elif name in ("min_new_tokens", "min_tokens"):
            if LENGTH.check(name, value) and not _end_tokens(settings):
                problems[name] = f"{name}={value!r:.60} with no eos_token_id or end_tokens"
        elif name == "sequence_bias":
            if any(len(ids) != 1 for ids in _sequence_bias(value)):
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
    names = [name for name in _FOR_SAMPLING if settings.get(name) is not None]
    return [] if settings.get("temperature") == 0 else names


def _point_out_unused(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
    """Without do_sample, refuse overrides that ask for sampling, and warn of a config that does."""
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


def _sequence_bias(value: Any) -> dict[tuple[int, ...], Any]:
    try:
        pairs = value.items() if isinstance(value, Mapping) else value
        return {values.ids("sequence_bias", ids): bias for ids, bias in pairs}
    except (TypeError, ValueError) as error:
        form = "[[[id, ...], bias], ...]"
        raise ValueError(
            f"sequence_bias must have the form {form}, but is {value!r:.60}"
        ) from error


def _bad_words(config: Mapping[str, Any]) -> list[list[int]]:
    """generate() never bans an end token as a bad word."""
    if config.get("bad_words_ids") is None:
        return []
    ends = [(end,) for end in _end_tokens({"eos_token_id": config.get("eos_token_id")})]
    words = values.sequences("bad_words_ids", config["bad_words_ids"])
    return [list(ids) for ids in words if ids not in ends]


def _end_tokens(settings: Mapping[str, Any]) -> tuple[int, ...]:
    for name in "end_tokens", "eos_token_id":
        if (ids := settings.get(name)) is not None:
            return values.ids(name, [ids] if isinstance(ids, numbers.Real) else ids)
    return ()


def _min_tokens(settings: Mapping[str, Any]) -> Any:
    ours, theirs = settings.get("min_tokens"), settings.get("min_new_tokens")
    if ours is not None and theirs is not None and ours != theirs:
        raise ValueError(f"min_tokens={ours!r} and min_new_tokens={theirs!r} must not differ")
    return theirs if ours is None else ours
