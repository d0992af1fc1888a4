"""The sampler as the last logits processor of transformers' `generate`."""

import warnings
import weakref

import torch
from transformers import LogitsProcessor

import tokensampler as ts
from tokensampler.hf.caller import Caller, find_caller
from tokensampler.hf.decoding import Decoding, Loop
from tokensampler.hf.drafts import DRAFT_SETTINGS, asks_what_is_forbidden, share_ids
from tokensampler.hf.histories import Trail
from tokensampler.hf.requests import Requests
from tokensampler.hf.settings import applied_twice, refuse_in_processor


class SamplerLogitsProcessor(LogitsProcessor):  # type: ignore[misc]
    """Draws with the sampler and masks every other token. Put it last, with `do_sample=False`.

    Each `generate` call starts at position 0, so one processor serves any number of calls and
    threads. The sampler's own position is neither read nor moved.
    """

    def __init__(self, sampler: ts.Sampler) -> None:
        if not isinstance(sampler, ts.Sampler):
            raise TypeError(f"sampler must be a tokensampler.Sampler, but is {sampler!r:.60}")
        self._sampler = sampler
        self._requests = Requests(sampler)
        self._calls: dict[int, Decoding] = {}  # those in progress, by the id of their config
        self._own_loop: tuple[Decoding, Trail] | None = None

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """For ids [rows, length] and scores [rows, V]: 0 at each row's token, -inf elsewhere."""
        _check_tensors(input_ids, scores)
        caller = find_caller()
        if caller is None:
            return self._decoding_of_own_loop(input_ids, scores).choose(input_ids, scores)
        config, drafter = caller.config, caller.drafter
        if drafter is not None and not share_ids(drafter, caller.model):
            return scores  # it drafts unaided, and the sampler verifies
        if config.prompt_lookup_num_tokens and asks_what_is_forbidden(scores):
            return scores
        if id(config) not in self._calls:
            self._calls[id(config)] = self._begin(caller, scores)
            weakref.finalize(config, self._calls.pop, id(config))
        decoding = self._calls[id(config)]
        if drafter is None or config.do_sample:
            return decoding.choose(input_ids, scores)
        return decoding.propose(input_ids, scores)

    def _decoding_of_own_loop(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Decoding:
        ids = input_ids.to("cpu", torch.int64, copy=True).numpy()
        if self._own_loop and self._own_loop[1].leads_to(ids):
            self._own_loop[1].last = ids
        else:
            self._own_loop = (
                Decoding(self._requests, Loop(input_ids, free=True), scores),
                Trail(ids),
            )
        return self._own_loop[0]

    def _begin(self, caller: Caller, scores: torch.Tensor) -> Decoding:
        config = caller.config
        refuse_in_processor(config, self._sampler)
        if any(each is self for each in caller.processors[:-1]):
            raise ValueError(
                "SamplerLogitsProcessor must be last in logits_processor, since it leaves one "
                f"token, but {type(caller.processors[-1]).__name__} comes after it"
            )
        if twice := applied_twice(config, self._sampler):
            warnings.warn(
                f"transformers and the sampler both apply {' and '.join(twice)}: pass "
                f"{twice[0]}=None to generate, or use tokensampler.hf.generate",
                stacklevel=2,
            )
        drafts = caller.assistant is not None or any(
            getattr(config, name, None) for name in DRAFT_SETTINGS
        )
        loop = Loop(caller.prompt, caller.mask, config.num_return_sequences, drafts, free=drafts)
        return Decoding(self._requests, loop, scores)

    def __repr__(self) -> str:
        return f"SamplerLogitsProcessor({self._sampler})"

    def __reduce__(self) -> tuple[type["SamplerLogitsProcessor"], tuple[ts.Sampler]]:
        return SamplerLogitsProcessor, (self._sampler,)


def _check_tensors(input_ids: object, scores: object) -> None:
    if not isinstance(input_ids, torch.Tensor) or not isinstance(scores, torch.Tensor):
        raise TypeError(
            "input_ids and scores must be torch tensors, but are "
            f"{type(input_ids).__name__} and {type(scores).__name__}"
        )
    if input_ids.ndim != 2 or scores.ndim != 2 or len(input_ids) != len(scores):
        raise ValueError(
            "input_ids must be [rows, length] and scores [rows, V], but their shapes are "
            f"{tuple(input_ids.shape)} and {tuple(scores.shape)}"
        )
