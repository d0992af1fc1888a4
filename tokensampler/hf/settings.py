"""Settings of `generate` that would do nothing, or the wrong thing, beside a sampler."""

from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig

from tokensampler.presets.generation_config import SAMPLING_SETTINGS
from tokensampler.sampler import Sampler
from tokensampler.stages import LogitBias, RepetitionPenalty, Temperature

# Other ways to choose tokens, each with the value that turns it off.
OTHER_STRATEGIES = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "diversity_penalty": 0.0,
    "length_penalty": 1.0,
    "early_stopping": False,
    "penalty_alpha": None,
    "dola_layers": None,
    "constraints": None,
    "force_words_ids": None,
    "assistant_ensemble_weight": None,
}
_NO_CONTINUOUS_BATCHING = "continuous batching never calls the sampler"
_NEVER = {
    "watermarking_config": "it would run after the draw; make the watermark's processor the "
    "sampler's last stage, with hf.wrap",
    "continuous_batching_config": _NO_CONTINUOUS_BATCHING,
    "custom_generate": "another decoding loop need not call the sampler",
}
_CHECKED_IN_A_PROCESSOR = ("num_beams", "assistant_ensemble_weight", "watermarking_config")


def flatten(kwargs: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """The keywords, with what `generation_config` changes in the model's own spelled out."""
    flat = dict(kwargs)
    config, own = flat.pop("generation_config", None), model.generation_config
    if config is None:
        return flat
    if not isinstance(config, GenerationConfig):
        raise TypeError(f"generation_config must be a GenerationConfig, but is {config!r}")
    changed = {
        name: value
        for name, value in vars(config).items()
        if value is not None and not name.startswith("_") and value != getattr(own, name, value)
    }
    return {**changed, **flat}


def refuse_ignored(settings: Mapping[str, Any], sampler: Sampler) -> None:
    """Raise ValueError naming each setting that the sampler would make pointless."""
    problems = []
    for name, value in settings.items():
        if value is not None and (why := _why_ignored(name, value, sampler)):
            problems.append(f"{name}={value!r:.60} ({why})")
    if problems:
        raise ValueError(f"a sampler cannot be combined with {' or '.join(problems)}")


def refuse_in_processor(config: Any, sampler: Sampler) -> None:
    """Of a merged config, in which a model's default temperature and the like are no fault."""
    refuse_ignored({name: getattr(config, name, None) for name in _CHECKED_IN_A_PROCESSOR}, sampler)


def _why_ignored(name: str, value: Any, sampler: Sampler) -> str | None:
    if name in SAMPLING_SETTINGS:
        return f"it would do nothing; give {name} to the Sampler"
    if name in OTHER_STRATEGIES and value != OTHER_STRATEGIES[name]:
        return f"the sampler draws one token a row; pass {name}={OTHER_STRATEGIES[name]}"
    if name == "do_sample" and not value and Temperature(0) not in sampler.stages:
        return "the sampler would still sample; for greedy, use Sampler(temperature=0)"
    if name == "cache_implementation" and str(value).startswith("paged"):
        return _NO_CONTINUOUS_BATCHING
    return _NEVER.get(name)


def applied_twice(config: Any, sampler: Sampler) -> list[str]:
    """Edits in the config that the sampler makes too, as one from `from_generation_config` does."""
    names = []
    penalizes = any(isinstance(stage, RepetitionPenalty) for stage in sampler.stages)
    if penalizes and config.repetition_penalty not in (None, 1):
        names.append("repetition_penalty")
    if bias := config.sequence_bias:
        pairs = list(bias.items() if isinstance(bias, Mapping) else bias)
        single = {ids[0]: amount for ids, amount in pairs if len(ids) == 1}
        if len(single) == len(pairs) and LogitBias(single) in sampler.stages:
            names.append("sequence_bias")
    return names
