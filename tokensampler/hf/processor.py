"""The sampler as the last logits processor of transformers' `generate`."""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from transformers import GenerationConfig, LogitsProcessor

import tokensampler as ts
from tokensampler.hf.caller import Caller, find_caller
from tokensampler.hf.decoding import Decoding, Loop, Windows
from tokensampler.hf.drafts import DRAFT_SETTINGS, asks_what_is_forbidden, share_ids
from tokensampler.hf.edits import applied_twice, applied_unseen, warn_of_unseen
from tokensampler.hf.histories import Trail
from tokensampler.hf.requests import Requests, Row
from tokensampler.hf.settings import id_list, refuse_in_processor, refuse_in_whisper
from tokensampler.typing import Ids, Key

T = TypeVar("T")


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
        self._options: dict[str, Any] = {
            name: value for name, value in options.items() if value is not None
        }
        # The calls in progress and their loops, by the id of a config that lives as long.
        self._calls: dict[int, Windows] = {}
        self._loops: dict[int, Decoding] = {}
        self._own_loop: tuple[Decoding, Trail] | None = None
        self._rows: list[Row] = []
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
        _check_tensors(input_ids, scores)
        caller = find_caller()
        if caller is None:
            return self._decoding_of_own_loop(input_ids, scores).choose(input_ids, scores)
        config, drafter = caller.config, caller.drafter
        if drafter is not None and not share_ids(drafter, caller.model):
            return scores  # it drafts unaided, and the sampler verifies
        if config.prompt_lookup_num_tokens and asks_what_is_forbidden(scores):
            return scores
        if id(config) not in self._loops:
            self._check(caller)
            _keep_with(config, self._loops, self._begin(caller, scores))
        decoding = self._loops[id(config)]
        if caller.unfinished is not None:
            decoding.end(row for row, going in enumerate(caller.unfinished.tolist()) if not going)
        if drafter is None or config.do_sample:
            return decoding.choose(input_ids, scores)
        return decoding.propose(input_ids, scores)

    def _decoding_of_own_loop(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Decoding:
        ids = input_ids.to("cpu", torch.int64, copy=True).numpy()
        if self._own_loop and self._own_loop[1].leads_to(ids):
            self._own_loop[1].last = ids
        else:
            self._own_loop = self._start(Loop(input_ids, free=True), scores).decoding, Trail(ids)
        return self._own_loop[0]

    def _begin(self, caller: Caller, scores: torch.Tensor) -> Decoding:
        config, window = caller.config, caller.window
        drafts = caller.assistant is not None or any(
            getattr(config, name, None) for name in DRAFT_SETTINGS
        )
        loop = Loop(
            caller.prompt,
            caller.mask,
            window.copies if window else config.num_return_sequences,
            drafts,
            free=drafts,
            rated=window is not None and config.logprob_threshold is not None,
            ends=tuple(id_list(config.eos_token_id)) if drafts else (),
            source=caller.source,
            source_mask=caller.source_mask,
            clips=window.clips if window else None,
        )
        if window is None:
            return self._start(loop, scores).decoding
        if id(window.config) in self._calls:
            self._calls[id(window.config)].next(loop, scores)
        else:
            _keep_with(window.config, self._calls, self._start(loop, scores))
        return self._calls[id(window.config)].decoding

    def _start(self, loop: Loop, scores: torch.Tensor) -> Windows:
        windows = Windows(self._requests, loop, scores)
        self._rows = windows.batch.rows
        return windows

    def _check(self, caller: Caller) -> None:
        config, own = caller.config, caller.model.generation_config
        refuse_in_processor(config, self._sampler)
        if caller.window:
            refuse_in_whisper(config, caller.window.temperatures)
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
        unseen = [
            name
            for name in applied_unseen(caller.model, self._sampler)
            if name not in caller.keywords and getattr(config, name) == getattr(own, name)
        ]
        if unseen and not self._has_warned:
            self._has_warned = True
            warn_of_unseen(own, unseen, stacklevel=2)

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self._options.items())
        return f"SamplerLogitsProcessor({self._sampler}{options})"

    def __reduce__(self) -> tuple[Callable[..., "SamplerLogitsProcessor"], tuple[ts.Sampler]]:
        return functools.partial(SamplerLogitsProcessor, **self._options), (self._sampler,)


def _keep_with(config: GenerationConfig, kept: dict[int, T], value: T) -> None:
    kept[id(config)] = value
    weakref.finalize(config, kept.pop, id(config))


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
