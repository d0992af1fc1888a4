"""The sampler as the last logits processor of transformers' `generate`."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from transformers import LogitsProcessor, PreTrainedModel

import tokensampler as ts
from tokensampler.caller import warn
from tokensampler.hf.call import GenerateCall, check_tensors
from tokensampler.hf.caller import Caller, find_caller
from tokensampler.hf.decoding import LoopFacts
from tokensampler.hf.edits import applied_twice, applied_unseen, warn_of_unseen
from tokensampler.hf.histories import Trail
from tokensampler.hf.requests import Requests, Sample
from tokensampler.hf.settings import (
    AFTER_THE_DRAW,
    refuse_ignored,
    refuse_in_whisper,
    refuse_own_loop,
)
from tokensampler.typing import Ids, Key

# A processor sees the config with the model's defaults merged in, and its temperature is no fault.
_CHECKED = ("num_beams", "assistant_ensemble_weight", *AFTER_THE_DRAW)


class SamplerLogitsProcessor(LogitsProcessor):  # type: ignore[misc]
    """Draws with the sampler and masks every other token. Put it last, with `do_sample=False`.

    Each `generate` call starts at position 0, so one processor serves any number of calls and
    threads. The sampler's own position is neither read nor moved. `by_prompt`, `stream` and
    `generated` are as in `hf.generate` and hold for every call, but the input ids must already
    end in `generated`.
    """

    def __init__(
        self,
        sampler: ts.Sampler,
        *,
        by_prompt: bool = False,
        stream: Key | None = None,
        generated: Ids | None = None,
    ) -> None:
        if not isinstance(sampler, ts.Sampler):
            raise TypeError(f"sampler must be a tokensampler.Sampler, but is {sampler!r:.60}")
        self._sampler = sampler
        self._requests = Requests(sampler, None, stream, generated, by_prompt)
        options = {"by_prompt": by_prompt or None, "stream": stream, "generated": generated}
        self._options: dict[str, Any] = {k: v for k, v in options.items() if v is not None}
        # Keyed by the id of the call's config. An entry goes when that config is freed.
        self._calls: dict[int, GenerateCall] = {}
        self._own_loop: tuple[GenerateCall, LoopFacts, Trail] | None = None
        self._rows: list[Sample] = []
        self._has_warned = False

    @property
    def seeds(self) -> list[int]:
        """Each row's seed in the call that began last, whether it was given or taken."""
        return [row.seed for row in self._rows]

    @property
    def streams(self) -> list[int]:
        """Each row's stream in the call that began last."""
        return [row.stream for row in self._rows]

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """For ids [rows, length] and scores [rows, V]: 0 at each row's token, -inf elsewhere."""
        check_tensors(input_ids, scores)
        caller = find_caller(self)
        if caller is None:
            return self._in_own_loop(input_ids, scores)
        call = self._calls.get(id(caller.call))
        if call is None:
            self._check(caller)
            looks_up = bool(caller.config.prompt_lookup_num_tokens)
            call = self._calls[id(caller.call)] = self._begin(caller.model, looks_up)
            weakref.finalize(caller.call, self._calls.pop, id(caller.call))
        call.drafter = caller.drafter
        if call.decoding and caller.ended:
            call.decoding.end(caller.ended)
        return call.process(input_ids, scores, lambda _: caller.loop)

    def _in_own_loop(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        ids = input_ids.to("cpu", torch.int64, copy=True).numpy()
        if not (self._own_loop and self._own_loop[2].leads_to(ids)):
            self._own_loop = self._begin(None, False), LoopFacts(input_ids, free=True), Trail(ids)
        call, loop, trail = self._own_loop
        trail.last = ids
        return call.process(input_ids, scores, lambda _: loop)

    def _begin(self, model: PreTrainedModel | None, looks_up: bool) -> GenerateCall:
        call = GenerateCall(self._requests, model, looks_up)
        self._rows = call.samples  # which its first draw fills
        return call

    def _check(self, caller: Caller) -> None:
        config, own = caller.config, caller.model.generation_config
        refuse_own_loop(caller.model)
        refuse_ignored({name: getattr(config, name, None) for name in _CHECKED}, [self._sampler])
        if caller.loop.clips:
            refuse_in_whisper(config, caller.temperatures)
        if any(each is self for each in caller.processors[:-1]):
            raise ValueError(
                "SamplerLogitsProcessor must be last in logits_processor, since it leaves one "
                f"token, but {type(caller.processors[-1]).__name__} comes after it"
            )
        if twice := applied_twice(config, self._sampler):
            warn(
                f"transformers and the sampler both apply {' and '.join(twice)}: pass "
                f"{twice[0]}=None to generate, or use tokensampler.hf.generate"
            )
        unseen = [
            name
            for name in applied_unseen(caller.model, self._sampler)
            if name not in caller.keywords and getattr(config, name) == getattr(own, name)
        ]
        if unseen and not self._has_warned:
            self._has_warned = True
            warn_of_unseen(own, unseen)

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self._options.items())
        return f"SamplerLogitsProcessor({self._sampler}{options})"

    def __reduce__(self) -> tuple[Callable[..., "SamplerLogitsProcessor"], tuple[ts.Sampler]]:
        return functools.partial(SamplerLogitsProcessor, **self._options), (self._sampler,)
