"""The `generate` call that a logits processor is running in.

transformers hands a processor ids and scores only. They do not say where a call starts (its prompt
may be the last call's output), which ids are padding, or whether beams are on, so those facts are
read from `generate`'s frame on the stack. Nothing there is changed.
"""

import inspect
from dataclasses import dataclass
from typing import Any

from transformers import GenerationMixin

_GENERATE = inspect.unwrap(GenerationMixin.generate).__code__


@dataclass(frozen=True)
class Caller:
    model: Any
    config: Any  # the merged GenerationConfig: each call has its own, which lives as long as it
    prompt: Any  # the ids [rows, length] that decoding starts from
    mask: Any  # their attention mask, or None
    processors: tuple[Any, ...]  # those given as logits_processor=
    assistant: Any  # the model that is drafting for this call right now, or None


def find_caller() -> Caller | None:
    """None in a loop of the user's own."""
    assistant = None
    frame = inspect.currentframe()
    while frame:
        if frame.f_code is _GENERATE and "input_ids" in (names := frame.f_locals):
            model, config = names["self"], names["generation_config"]
            if config.is_assistant:
                assistant = model
            else:
                side = "decoder_" if model.config.is_encoder_decoder else ""
                mask = names["model_kwargs"].get(f"{side}attention_mask")
                processors = tuple(names.get("logits_processor") or ())
                return Caller(model, config, names["input_ids"], mask, processors, assistant)
        frame = frame.f_back
    return None
