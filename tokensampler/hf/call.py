"""The logits processor of `hf.generate`, which knows the call because it made it."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import cast

import torch
from transformers import GenerationMixin, PreTrainedModel, StopStringCriteria

from tokensampler.hf.decoding import Decoding, Loop
from tokensampler.hf.drafts import DRAFT_SETTINGS, asks_what_is_forbidden, share_ids, without_stops
from tokensampler.hf.histories import Trail, starts_with
from tokensampler.hf.requests import Requests
from tokensampler.hf.settings import Arguments


class Call:
    """One call of a model's `generate`. The ids of its first step are the prompt.

    Attributes:
        decoding: the loop in progress, or None before the first draw.
    """

    def __init__(
        self,
        requests: Requests,
        arguments: Arguments,
        copies: int,
        stops: StopStringCriteria | None,
    ) -> None:
        self._requests, self._arguments = requests, arguments
        self._copies, self._stops = copies, stops
        # transformers asks for the signature of `processor.__call__` at every step. Working it out
        # from a method costs as much as the draw, so this one has it ready.
        ready = functools.partial(Call.__call__, cast(Call, weakref.proxy(self)))
        vars(ready)["__signature__"] = inspect.signature(ready)
        vars(self)["__call__"] = ready
        self._stock = _is_stock(arguments.model)
        self._looks_up = bool(arguments["prompt_lookup_num_tokens"])
        self._drafts = arguments["assistant_model"] is not None or any(
            arguments[name] for name in DRAFT_SETTINGS
        )
        self._drafter: PreTrainedModel | None = None  # the model that is drafting right now
        self._trail: Trail | None = None
        self.decoding: Decoding | None = None

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self._drafter is not None:
            if not share_ids(self._drafter, self._arguments.model):
                return scores  # it drafts unaided, and the sampler verifies
            scores = self._decoding_for(input_ids, scores).propose(input_ids, scores)
            return self._vetted(input_ids, scores, scores.argmax(dim=1))
        if self._looks_up and asks_what_is_forbidden(scores):
            return self._vetted(input_ids, scores, input_ids.unique())
        return self._decoding_for(input_ids, scores).choose(input_ids, scores)

    def as_drafter(self, model: PreTrainedModel) -> PreTrainedModel:
        """The model, but with a `generate` that tells this processor that it is drafting."""

        def generate(*args: object, **kwargs: object) -> object:
            self._drafter = model
            try:
                return model.generate(*args, **kwargs)
            finally:
                self._drafter = None

        return with_generate(model, generate)

    def _vetted(self, ids: torch.Tensor, scores: torch.Tensor, tried: torch.Tensor) -> torch.Tensor:
        return scores if self._stops is None else without_stops(self._stops, ids, scores, tried)

    def _decoding_for(self, ids: torch.Tensor, scores: torch.Tensor) -> Decoding:
        if self.decoding is None or not (self._stock or self._continues(ids)):
            self.decoding = Decoding(self._requests, self._loop(ids), scores)
            self._trail = Trail(ids.cpu().numpy().copy())
        return self.decoding

    def _continues(self, input_ids: torch.Tensor) -> bool:
        """A model with a `generate` of its own may run several loops in it."""
        assert self._trail is not None
        ids = input_ids.cpu().numpy().copy()
        if self._drafts:
            return starts_with(ids, self._trail.first)
        continues, self._trail.last = self._trail.is_next_step(ids), ids
        return continues

    def _loop(self, prompt: torch.Tensor) -> Loop:
        arguments = self._arguments
        record = bool(arguments["output_scores"] and arguments["return_dict_in_generate"])
        argmax_only = self._stock and not (record or self._drafts or arguments["do_sample"])
        mask = self._mask(prompt)
        return Loop(
            prompt, mask, self._copies, self._drafts, record=record, argmax_only=argmax_only
        )

    def _mask(self, prompt: torch.Tensor) -> torch.Tensor | None:
        """The prompt's attention mask, as transformers has it by now."""
        arguments = self._arguments
        pad, ends = arguments.pad, arguments.ends
        if arguments.is_whisper:  # it pads the text of earlier windows itself
            return prompt != pad
        mask = arguments["decoder_attention_mask" if arguments.has_encoder else "attention_mask"]
        if mask is None:
            inferred = not arguments.has_encoder and pad is not None and pad not in ends
            return prompt != pad if inferred else None
        if arguments.has_encoder and mask.shape[1] == prompt.shape[1] - 1:
            mask = torch.cat([torch.ones_like(mask[:, :1]), mask], dim=1)  # for the start token
        elif not self._stock:
            mask = mask[:, : prompt.shape[1]]  # BLIP drops the end of its prompt
        return mask.repeat_interleave(max(len(prompt) // len(mask), 1), dim=0)


def with_generate(model: PreTrainedModel, generate: Callable[..., object]) -> PreTrainedModel:
    """A model with the same weights and another `generate`."""
    stand_in = copy.copy(model)
    vars(stand_in)["generate"] = generate  # a compiled model would pass a plain assignment on
    return stand_in


def _is_stock(model: PreTrainedModel) -> bool:
    """Whether it runs transformers' usual loop, once."""
    return "generate" not in vars(model) and all(
        getattr(type(model), name, None) is getattr(GenerationMixin, name, False)
        for name in ("generate", "_sample")
    )
