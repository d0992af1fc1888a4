"""The `generate` call that a bare SamplerLogitsProcessor is running in.

transformers hands a processor ids and scores only. They do not say where a call starts (its prompt
may be the last call's output), which ids are padding, or whether beams are on, so those facts are
read from `generate`'s frame on the stack. Nothing there is changed. `hf.generate` makes the call
itself, and needs none of this.
"""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

import torch
import transformers
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel

from tokensampler.hf.stateful import Processor

_GENERATE = inspect.unwrap(GenerationMixin.generate).__code__


@dataclass(frozen=True)
class Caller:
    model: PreTrainedModel
    config: GenerationConfig  # the merged one: each call has its own, which lives as long as it
    prompt: torch.Tensor  # the ids [rows, length] that decoding starts from
    mask: torch.Tensor | None  # their attention mask
    processors: tuple[Processor, ...]  # those given as logits_processor=
    assistant: PreTrainedModel | None  # the one given as assistant_model=
    drafter: PreTrainedModel | None  # the model that is drafting for this call right now


def find_caller() -> Caller | None:
    """None in a loop that is not transformers' own."""
    try:
        return _read_frames()
    except KeyError as error:
        raise RuntimeError(
            f"SamplerLogitsProcessor cannot tell where this call started: generate in transformers "
            f"{transformers.__version__} has no variable {error}. Use tokensampler.hf.generate"
        ) from None


def _read_frames() -> Caller | None:
    drafter = None
    for frame in _stack():
        if frame.f_code is not _GENERATE:
            continue
        names = frame.f_locals
        if isinstance(names["custom_generate"], str):  # it has handed over to someone's own loop
            return None
        model, config = names["self"], names["generation_config"]
        if config.is_assistant:
            drafter = model
            continue
        side = "decoder_" if model.config.is_encoder_decoder else ""
        return Caller(
            model,
            config,
            names["input_ids"],
            names["model_kwargs"].get(f"{side}attention_mask"),
            tuple(names["logits_processor"]),
            names["assistant_model"],
            drafter,
        )
    return None


def _stack() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    frame = frame and frame.f_back
    while frame:
        yield frame
        frame = frame.f_back
