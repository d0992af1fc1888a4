"""Our settings in vLLM's SamplingParams: putting them there, admitting them, and their seed."""

import dataclasses
import json
from typing import Any

import tokensampler as ts
from tokensampler.settings import Settings
from tokensampler.vllm import settings
from tokensampler.vllm.interface import SamplingParams
from tokensampler.vllm.settings import KEY, Description
from tokensampler.vllm.tokenizers import ByteTokenizer

# vLLM gives copy i of a request with n > 1 the seed plus i, and no other sign of which it is.
_FIRST_SEED = "tokensampler_first_seed"
_SEED_LIMIT = 1 << 62  # vLLM's seeds are int64. Below this, there is room to count the copies.

# These run after the processor, when one token is left. Each has the values that mean off.
_IDLE: dict[str, tuple[object, ...]] = {
    "temperature": (1,),
    "top_p": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
}
# vLLM applies these itself. Each is refused beside its twin among our stages, as both would act.
_TWINS: dict[str, tuple[object, type[ts.Stage]]] = {
    "repetition_penalty": (1, ts.RepetitionPenalty),
    "presence_penalty": (0, ts.PresencePenalty),
    "frequency_penalty": (0, ts.FrequencyPenalty),
    "logit_bias": ({}, ts.LogitBias),
    "allowed_token_ids": ([], ts.AllowedTokens),
    "bad_words": ([], ts.BannedSequences),
    "min_tokens": (0, ts.MinTokens),
    "thinking_token_budget": (None, ts.ThinkingBudget),
    "repetition_detection": (None, ts.RepetitionLimit),
}
_FROM_THE_MODEL = (
    "vLLM's server takes what a request leaves out from the model's generation_config.json, "
    "unless it runs with --generation-config vllm"
)
_BYTES = ByteTokenizer()


def sampling_params(
    sampler: ts.Sampler, *, seed: int | None = None, **kwargs: Any
) -> SamplingParams:
    """vLLM's SamplingParams for a request whose tokens the sampler draws.

    The engine needs `logits_processors=["tokensampler.vllm:Processor"]`.

    Args:
        sampler: one without hooks or controls of your own, and with one value for each setting.
        seed: replaces the sampler's.
        kwargs: other arguments of SamplingParams, such as `max_tokens`, `n` or `stop`.
    """
    if not isinstance(sampler, ts.Sampler):
        raise TypeError(f"sampler must be a tokensampler.Sampler, but is {sampler!r:.60}")
    extra = dict(kwargs.pop("extra_args", None) or {})
    if KEY in extra:
        raise ValueError(f"extra_args must not hold {KEY!r}, which is made from the sampler")
    written = settings.write(sampler)
    seed = sampler.start(seed=seed).seed
    vllm_seed = None if seed is None else seed % _SEED_LIMIT
    extra[KEY] = json.dumps(written | {"seed": None if seed == vllm_seed else seed})
    params = SamplingParams(seed=vllm_seed, extra_args=extra, **kwargs)
    admit(params)
    return params


def asks_for_us(params: SamplingParams) -> bool:
    return KEY in (params.extra_args or ())


def admit(params: SamplingParams) -> None:
    """Refuse what cannot be honoured, and note the seed from which vLLM will count the copies."""
    given = settings.read(params.extra_args[KEY])
    _refuse_idle(params)
    _refuse_twins(params, given.sampler(_BYTES))
    _check_seeds(params, given)
    if params.n > 1 or _FIRST_SEED in params.extra_args:
        params.extra_args = {**params.extra_args, _FIRST_SEED: params.seed}


def settings_of(params: SamplingParams) -> Description:
    """An admitted request's settings, which know the tokens at which vLLM will stop it."""
    stops = {"ignore_eos": params.ignore_eos, "stop_token_ids": params.stop_token_ids}
    given = settings.read(params.extra_args[KEY])
    return dataclasses.replace(given, settings=given.settings.over(Settings(stops)))


def key_of(params: SamplingParams, given: Description) -> tuple[int | None, int]:
    """The seed and the stream of an admitted request, or of one of its copies."""
    first = params.extra_args.get(_FIRST_SEED, params.seed)
    seed = first if (own := given.settings.get("seed")) is None else own
    return None if seed is None else seed % (1 << 64), 0 if first is None else params.seed - first


def _refuse_idle(params: SamplingParams) -> None:
    idle = {
        name: value for name, off in _IDLE.items() if (value := getattr(params, name)) not in off
    }
    if idle:
        given = ", ".join(f"{name}={value}" for name, value in idle.items())
        off = ", ".join(f"{name}={_IDLE[name][0]}" for name in idle)
        raise ValueError(
            f"vLLM's {given} would do nothing, since {KEY} leaves it one token: put that in "
            f"{KEY}'s settings, and give vLLM {off}. {_FROM_THE_MODEL}"
        )
    if params.trace_decode_token_ids:
        raise ValueError(f"trace_decode_token_ids would replace the tokens that {KEY} draws")
    if params.watermarking:
        raise ValueError(f"watermarking would do nothing, since {KEY} leaves vLLM one token")


def _refuse_twins(params: SamplingParams, sampler: ts.Sampler) -> None:
    stages = settings.every_stage(sampler)
    kinds = set(map(type, stages))
    if any(isinstance(stage, ts.Thinking) and stage.budget is not None for stage in stages):
        kinds.add(ts.ThinkingBudget)
    for name, (off, kind) in _TWINS.items():
        if kind in kinds and getattr(params, name) not in (None, off):
            hint = f". {_FROM_THE_MODEL}" if name == "repetition_penalty" else ""
            raise ValueError(
                f"vLLM's {name} and {KEY}'s {kind.__name__} would both act: give only one{hint}"
            )


def _check_seeds(params: SamplingParams, given: Description) -> None:
    seed, own = params.seed, given.settings.get("seed")
    if seed is not None and not -(1 << 63) <= seed <= (1 << 63) - params.n:
        raise ValueError(f"vLLM's seed must be from -2^63 to 2^63 - n, but is {seed}")
    if own is None:
        return
    if seed is None and params.n > 1:
        raise ValueError("n above 1 needs vLLM's own seed, by which it tells the copies apart")
    if seed is not None and (own - seed) % _SEED_LIMIT:
        raise ValueError(f"vLLM's seed is {seed}, but {KEY}'s is {own}: give only one")
