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
_SAMPLE = inspect.unwrap(GenerationMixin._sample).__code__


@dataclass(frozen=True)
class Window:
    """Whisper's own `generate` calls transformers' usual one for every 30 s of audio."""

    config: GenerationConfig  # the same object for all windows of a call
    clips: list[bool]  # which of the call's rows are still in the batch
    copies: int
    temperatures: tuple[float | None, ...]


@dataclass(frozen=True)
class Caller:
    model: PreTrainedModel
    config: GenerationConfig  # the merged one: each call has its own, which lives as long as it
    prompt: torch.Tensor  # the ids [rows, length] that decoding starts from
    mask: torch.Tensor | None  # their attention mask
    processors: tuple[Processor, ...]  # those given as logits_processor=
    assistant: PreTrainedModel | None  # the one given as assistant_model=
    drafter: PreTrainedModel | None  # the model that is drafting for this call right now
    keywords: frozenset[str]  # the names of the settings that were passed
    source: torch.Tensor | None  # what an encoder read
    source_mask: torch.Tensor | None
    unfinished: torch.Tensor | None  # 0 for each row that gets padding from now on
    window: Window | None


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
    drafter = unfinished = None
    stack = _stack()
    for frame in stack:
        if frame.f_code is _SAMPLE and drafter is None:
            names = frame.f_locals
            padded = names["has_eos_stopping_criteria"]
            unfinished = names["unfinished_sequences"] if padded else None
        if frame.f_code is not _GENERATE:
            continue
        names = frame.f_locals
        if isinstance(names.get("custom_generate"), str):  # it has handed over to another loop
            return None
        model, config = names["self"], names["generation_config"]
        if config.is_assistant:
            drafter, unfinished = model, None
            continue
        has_encoder, inputs = model.config.is_encoder_decoder, names["model_kwargs"]
        return Caller(
            model,
            config,
            names["input_ids"],
            inputs.get("decoder_attention_mask" if has_encoder else "attention_mask"),
            tuple(names["logits_processor"]),
            names["assistant_model"],
            drafter,
            frozenset(names["kwargs"]),
            names["inputs_tensor"] if has_encoder else None,
            inputs.get("attention_mask"),
            unfinished,
            _window(stack) if model.config.model_type == "whisper" else None,
        )
    return None


def _window(stack: Iterator[FrameType]) -> Window | None:
    for frame in stack:
        if frame.f_code.co_name == "generate_with_fallback":
            names = frame.f_locals
            rows = len(names["seek"])
            clips = [row in names["batch_idx_map"] for row in range(rows)]
            copies = rows // names["batch_size"]
            return Window(names["generation_config"], clips, copies, tuple(names["temperatures"]))
    return None


def _stack() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    frame = frame and frame.f_back
    while frame:
        yield frame
        frame = frame.f_back
