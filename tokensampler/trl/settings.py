"""The sampler of a trainer, which may hold only what the trainer's update can score.

The update takes the model's scores over one temperature, and normalizes them over the ids that the
rollout kept. That follows any stage that only removes tokens, and none that reweights them.
"""

import dataclasses
import math

from transformers import GenerationConfig

import tokensampler as ts
from tokensampler.hf.hooks import is_hook
from tokensampler.hf.settings import refuse_ignored
from tokensampler.settings import SAMPLING_SETTINGS
from tokensampler.trl import seam

_REWEIGHTS = (
    *(ts.RepetitionPenalty, ts.PresencePenalty, ts.FrequencyPenalty, ts.DRY),
    *(ts.DynamicTemperature, ts.AdaptiveP),
)
_ADVICE = "the update would score the tokens under another distribution than the one sampled"


def sampler_for(trainer: seam.Trainer, sampler: ts.Sampler | None) -> ts.Sampler:
    """The one given or the trainer's own, checked and with a seed."""
    if sampler is not None and not isinstance(sampler, ts.Sampler):
        raise TypeError(f"sampler must be a tokensampler.Sampler or None, but is {sampler!r:.60}")
    asked = _set_in(seam.generation_config(trainer))
    settings = _set_in(trainer.model.generation_config) | asked  # as `generate` merges them
    if "suppress_tokens" not in (trainer.args.generation_kwargs or {}):
        # These are the model's format, such as its image token. `generate` goes on masking them.
        settings.pop("suppress_tokens", None)
    others = {name: value for name, value in settings.items() if name not in SAMPLING_SETTINGS}
    refuse_ignored(others, [ts.Sampler()])
    if sampler is None:
        sampler = ts.Sampler.from_generation_config(settings, seed=None)
    else:
        _refuse_unused(asked, sampler)
        edits = ts.Sampler.from_generation_config(others, top_k=None).stages
        sampler = sampler.replace(stages=[*edits, *sampler.stages])
    _refuse_unscorable(sampler, seam.scoring_temperature(trainer))
    return sampler.replace(seed=trainer.args.seed if sampler.seed is None else sampler.seed)


def removes_tokens(sampler: ts.Sampler) -> bool:
    has_cut = any(not isinstance(stage, ts.Temperature) for stage in sampler.stages)
    return has_cut or sampler.vocab_size is not None


def without_sampling(config: GenerationConfig) -> dict[str, object]:
    """The keywords of `generate` that still apply beside the sampler."""
    known, settings = vars(GenerationConfig()), _set_in(config)
    return {k: v for k, v in settings.items() if k in known and k not in SAMPLING_SETTINGS}


def _set_in(config: GenerationConfig) -> dict[str, object]:
    settings = {name: value for name, value in vars(config).items() if value is not None}
    return {k: v for k, v in settings.items() if not k.startswith(("_", "transformers_version"))}


def _reweights(stage: object) -> bool:
    if isinstance(stage, ts.LogitBias):
        return any(amount not in (0, -math.inf) for amount in dict(stage.bias).values())
    return is_hook(stage) or isinstance(stage, _REWEIGHTS)


def _refuse_unscorable(sampler: ts.Sampler, temperature: float) -> None:
    for stage in filter(_reweights, sampler.stages):
        raise ValueError(
            f"with {stage!r}, {_ADVICE}. Take it out of the sampler, the trainer's settings or "
            "the model's generation config: a rollout may have a temperature, cuts and masks"
        )
    if not _is_for_any_batch(sampler):
        raise ValueError(f"TRL makes the batches, so {sampler!r} cannot have values for each row")
    stages = [stage for stage in sampler.stages if isinstance(stage, ts.Temperature)]
    own = math.prod(1 if stage.value is None else _main_value(stage) for stage in stages)
    if not own or not math.isclose(own, temperature):
        raise ValueError(
            f"the sampler has temperature={own} and the trainer temperature={temperature}, so "
            f"{_ADVICE}: give both the same, above 0"
        )
    if sampler.thinking and sampler.thinking.sampler:
        _refuse_unscorable(sampler.thinking.sampler, temperature)


def _is_for_any_batch(sampler: ts.Sampler) -> bool:
    try:
        return sampler.split(1)[0] is sampler
    except ValueError:
        return False


def _refuse_unused(asked: dict[str, object], sampler: ts.Sampler) -> None:
    """A given sampler takes the place of the trainer's cuts, so it has to have them."""
    for name in sorted(asked.keys() & SAMPLING_SETTINGS.keys() - {"temperature"}):
        for cut in ts.Sampler().replace(**{name: asked[name]}).stages:
            alike = [_main_value(stage) for stage in sampler.stages if type(stage) is type(cut)]
            if _main_value(cut) not in alike:
                raise ValueError(
                    f"the trainer's {name}={asked[name]!r} would do nothing beside this sampler: "
                    f"give {name} to the sampler alone"
                )


def _main_value(stage: object) -> float:
    assert isinstance(stage, ts.Stage)
    value: float = getattr(stage, dataclasses.fields(stage)[0].name)
    return value
