"""The `generate` call that a bare SamplerLogitsProcessor is running in.

transformers hands a processor ids and scores only. They do not say where a call starts (its prompt
may be the last call's output), which ids are padding, or whether beams are on, so those facts are
read from `generate`'s frame on the stack. Nothing there is changed. `hf.generate` makes the call
itself, and needs none of this.
"""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

import transformers
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel

from tokensampler.hf.decoding import LoopFacts
from tokensampler.hf.drafts import DRAFT_SETTINGS
from tokensampler.hf.settings import id_list
from tokensampler.hf.stateful import Processor

_GENERATE = inspect.unwrap(GenerationMixin.generate).__code__
_SAMPLE = inspect.unwrap(GenerationMixin._sample).__code__


class Caller(NamedTuple):
    loop: LoopFacts
    model: PreTrainedModel
    config: GenerationConfig  # the merged one of this loop
    call: GenerationConfig  # an object that lives as long as the call, with all its loops
    processors: tuple[Processor, ...]  # those given as logits_processor=
    keywords: frozenset[str]  # the names of the settings that were passed
    drafter: PreTrainedModel | None  # the model that is drafting for this call right now
    ended: list[int]  # the rows that get padding from now on
    temperatures: tuple[float | None, ...] = ()  # those that Whisper would try in turn


def find_caller(processor: Processor) -> Caller | None:
    """None in a loop that is not transformers' own."""
    try:
        return _read_frames(processor)
    except KeyError as error:
        raise RuntimeError(
            f"SamplerLogitsProcessor cannot tell where this call started: generate in transformers "
            f"{transformers.__version__} has no variable {error}. Use tokensampler.hf.generate"
        ) from None


def _read_frames(processor: Processor) -> Caller | None:
    drafter, going, stack = None, [], _stack()
    for frame in stack:
        if frame.f_code is _SAMPLE and drafter is None:
            names = frame.f_locals
            if names["has_eos_stopping_criteria"]:
                going = names["unfinished_sequences"].tolist()
        if frame.f_code is not _GENERATE:
            continue
        names = frame.f_locals
        if isinstance(names.get("custom_generate"), str):  # it has handed over to another loop
            return None
        model, config = names["self"], names["generation_config"]
        if config.is_assistant:
            drafter, going = model, []
            continue
        has_encoder, inputs = model.config.is_encoder_decoder, names["model_kwargs"]
        processors, keywords = tuple(names["logits_processor"]), frozenset(names["kwargs"])
        drafts = names["assistant_model"] is not None or any(
            getattr(config, name, None) for name in DRAFT_SETTINGS
        )
        loop = LoopFacts(
            names["input_ids"],
            inputs.get("decoder_attention_mask" if has_encoder else "attention_mask"),
            config.num_return_sequences,
            drafts,
            # Ours is not in the list if another processor calls it, which may overrule it.
            free=drafts and processor not in processors,
            samples=config.do_sample,
            ends=tuple(id_list(config.eos_token_id)) if drafts else (),
            source=names["inputs_tensor"] if has_encoder else None,
            source_mask=inputs.get("attention_mask"),
        )
        ended = [row for row, flag in enumerate(going) if not flag]
        caller = Caller(loop, model, config, config, processors, keywords, drafter, ended)
        return _in_window(caller, stack) if model.config.model_type == "whisper" else caller
    return None


def _in_window(caller: Caller, stack: Iterator[FrameType]) -> Caller:
    """Whisper's own `generate` calls transformers' usual one for every 30 s of audio."""
    for frame in stack:
        if frame.f_code.co_name == "generate_with_fallback":
            names = frame.f_locals
            rows, temperatures = len(names["seek"]), tuple(names["temperatures"])
            loop = caller.loop._replace(
                clips=[row in names["batch_idx_map"] for row in range(rows)],
                copies=rows // names["batch_size"],
                rated=caller.config.logprob_threshold is not None,
            )
            call = names["generation_config"]
            return caller._replace(loop=loop, call=call, temperatures=temperatures)
    return caller


def _stack() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    frame = frame and frame.f_back
    while frame:
        yield frame
        frame = frame.f_back
