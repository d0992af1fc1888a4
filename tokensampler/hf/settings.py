"""Settings of `generate` that would do nothing, or the wrong thing, beside a sampler."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from transformers import GenerationConfig, PreTrainedModel

from tokensampler import Sampler, Temperature
from tokensampler.hf.edits import applied_twice
from tokensampler.settings import SAMPLING_SETTINGS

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
_NO_FALLBACK = (
    "Whisper's fallback would only draw the same tokens again; leave it out, and transcribe a clip "
    "that fails once more with a hotter Sampler"
)
# transformers puts the processors for these after ours, which has left only one token by then.
AFTER_THE_DRAW = {
    "watermarking_config": "it would run after the draw; pass None, and make the watermark's "
    "processor the sampler's last stage, with hf.wrap",
    "no_repeat_ngram_window_size": "its ban would come after the draw; pass None, and make its "
    "processor a stage of the sampler, with hf.wrap",
}
_NEVER = {
    **AFTER_THE_DRAW,
    "continuous_batching_config": _NO_CONTINUOUS_BATCHING,
    "custom_generate": "another decoding loop need not call the sampler",
}
# Models whose own loop does not draw one token a row from the last logits processor's scores.
_OWN_LOOPS = {
    "csm": "its depth decoder draws all codebooks but the first, and calls no logits processor",
    "dia": "its generate drops the logits processors that it is given",
    "diffusion_gemma": "it denoises a whole block of tokens at once, with a sampler of its own",
}


class GenerateKeywords:
    """The keywords of a call to `generate`. Indexing falls back on the model's own config.

    Attributes:
        given: the keywords, with what `generation_config=` changes in the model's spelled out.
    """

    def __init__(self, model: PreTrainedModel, kwargs: Mapping[str, object]) -> None:
        self.model = model
        architecture = getattr(model, "config", None)
        self.has_encoder: bool = getattr(architecture, "is_encoder_decoder", False)
        self.model_type: str | None = getattr(architecture, "model_type", None)
        self.given: dict[str, Any] = dict(kwargs)
        config, own = self.given.pop("generation_config", None), model.generation_config
        if config is None:
            return
        if not isinstance(config, GenerationConfig):
            raise TypeError(f"generation_config must be a GenerationConfig, but is {config!r}")
        unset = vars(GenerationConfig())  # transformers 4 has defaults where 5 has None
        for name, value in vars(config).items():
            if (
                value not in (None, unset.get(name))
                and not name.startswith("_")
                and value != getattr(own, name, value)
            ):
                self.given.setdefault(name, value)

    def __getitem__(self, name: str) -> Any:
        return self.given.get(name, getattr(self.model.generation_config, name, None))

    @property
    def ends(self) -> list[int]:
        if self.model_type == "blip":  # its generate passes this one on
            return id_list(self.model.config.text_config.sep_token_id)
        return id_list(self["eos_token_id"])

    @property
    def pad(self) -> int | None:
        return next(iter(id_list(self["pad_token_id"]) or self.ends), None)

    def mask_for(self, prompt: torch.Tensor) -> torch.Tensor | None:
        """The attention mask given for the decoder's ids, or the one that transformers infers."""
        if self.has_encoder:
            return self["decoder_attention_mask"]
        if self["attention_mask"] is None and self.pad not in (None, *self.ends):
            return prompt != self.pad
        return self["attention_mask"]


def id_list(setting: int | Sequence[int] | torch.Tensor | None) -> list[int]:
    return [] if setting is None else list(torch.as_tensor(setting).reshape(-1).tolist())


def give_way(arguments: GenerateKeywords, samplers: Sequence[Sampler]) -> None:
    """Turn off the defaults that the samplers replace, and refuse those that they would void."""
    refuse_ignored({name: arguments[name] for name in AFTER_THE_DRAW}, samplers)
    given, own = arguments.given, arguments.model.generation_config
    twice = [applied_twice(own, sampler) for sampler in samplers]
    for name in {name for names in twice for name in names} - given.keys():
        if not all(name in names for names in twice):
            raise ValueError(
                f"the model's generation config sets {name}, which only some of the samplers "
                f"replace: give it to each sampler that should have it, and pass {name}=None"
            )
        given[name] = None
    for name, off in {**dict.fromkeys(SAMPLING_SETTINGS), **OTHER_STRATEGIES}.items():
        if arguments[name] not in (None, off):
            given[name] = off
    given["do_sample"] = False


def refuse_ignored(settings: Mapping[str, object], samplers: Sequence[Sampler]) -> None:
    """Raise ValueError naming each setting that the samplers would make pointless."""
    problems = []
    for name, value in settings.items():
        if value is not None and (why := _why_ignored(name, value, samplers)):
            problems.append(f"{name}={value!r:.60} ({why})")
    if problems:
        raise ValueError(f"a sampler cannot be combined with {' or '.join(problems)}")


def _why_ignored(name: str, value: object, samplers: Sequence[Sampler]) -> str | None:
    if name == "temperature" and isinstance(value, list | tuple):
        return _NO_FALLBACK
    if name in SAMPLING_SETTINGS and value != SAMPLING_SETTINGS[name]:
        return f"it would do nothing; give {name} to the Sampler"
    if name in OTHER_STRATEGIES and value not in _off_values(name):
        return f"the sampler draws one token a row; pass {name}={OTHER_STRATEGIES[name]}"
    if name == "do_sample" and not value and any(Temperature(0) not in s.stages for s in samplers):
        return "the sampler would still sample; for greedy, use Sampler(temperature=0)"
    if name == "cache_implementation" and str(value).startswith("paged"):
        return _NO_CONTINUOUS_BATCHING
    return _NEVER.get(name)


def _off_values(name: str) -> tuple[object, ...]:
    off = OTHER_STRATEGIES[name]
    return (0, []) if off is None and name != "assistant_ensemble_weight" else (off,)


def refuse_own_loop(model: PreTrainedModel) -> None:
    kind = getattr(getattr(model, "config", None), "model_type", "")
    if kind in _OWN_LOOPS:
        raise ValueError(f"a sampler cannot run in {type(model).__name__}: {_OWN_LOOPS[kind]}")


def refuse_old_whisper() -> None:
    """Only a Whisper that reports its progress lets each clip keep its seed."""
    generate = transformers.WhisperForConditionalGeneration.generate
    if "monitor_progress" not in inspect.signature(generate).parameters:
        raise ValueError(
            f"a sampler cannot follow Whisper in transformers {transformers.__version__}: "
            "upgrade to transformers 5"
        )


def refuse_in_whisper(config: GenerationConfig, temperatures: Sequence[float | None]) -> None:
    """Of the merged config of one window, with the temperatures that Whisper would try."""
    refuse_old_whisper()
    rated = config.logprob_threshold is not None
    if len(temperatures) > 1 and (rated or config.compression_ratio_threshold is not None):
        raise ValueError(
            f"a sampler cannot be combined with temperature={temperatures} ({_NO_FALLBACK})"
        )
    if rated and temperatures[0] != 0:
        raise ValueError(
            "beside a sampler, logprob_threshold needs temperature=0.0, but it is "
            f"{temperatures[0]}: give the temperature to the Sampler"
        )
