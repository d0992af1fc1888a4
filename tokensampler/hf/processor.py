"""The sampler as the last logits processor of transformers' `generate`."""

import warnings
import weakref
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessor

from tokensampler.arrays import to_numpy
from tokensampler.backends.request import key_part
from tokensampler.hf.caller import Caller, find_caller
from tokensampler.hf.histories import Ids, is_same_request
from tokensampler.hf.settings import applied_twice, refuse_in_processor
from tokensampler.hf.steps import Steps
from tokensampler.sampler import Sampler
from tokensampler.sequence import SequenceSampler, require_sampler


class SamplerLogitsProcessor(LogitsProcessor):  # type: ignore[misc]
    """Draws with the sampler and masks every other token. Put it last, with `do_sample=False`.

    Each `generate` call starts at position 0, so one processor serves any number of calls and
    threads. The sampler's own position is neither read nor moved.
    """

    def __init__(self, sampler: Sampler) -> None:
        require_sampler(sampler)
        self._sampler = sampler
        self._calls: dict[int, Steps] = {}  # those in progress, by the id of their config
        self._own_loop: tuple[Steps, Ids, Ids] | None = None  # with its first and last ids

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        """For ids [rows, length] and scores [rows, V]: 0 at each row's token, -inf elsewhere."""
        _check_tensors(input_ids, scores)
        caller = find_caller()
        if caller is None:
            return self._steps_of_own_loop(input_ids).choose(input_ids, scores)
        key = id(caller.config)
        if key not in self._calls:
            refuse_in_processor(caller.config, self._sampler)
            self._calls[key] = self._begin(caller.prompt, caller)
            weakref.finalize(caller.config, self._calls.pop, key)
        steps = self._calls[key]
        if caller.assistant is None:
            # Prompt lookup sends ones to ask which tokens are forbidden. A draw would forbid all.
            if caller.config.prompt_lookup_num_tokens and (scores == 1).all():
                return self._vet_draft(input_ids, scores, input_ids.unique())
            return steps.choose(input_ids, scores)
        if _vocab_size(caller.assistant) != _vocab_size(caller.model):
            return scores  # another tokenizer's ids: it drafts unaided, and the sampler verifies
        scores = (steps.choose if caller.config.do_sample else steps.propose)(input_ids, scores)
        return self._vet_draft(input_ids, scores, scores.argmax(dim=1))

    def _vet_draft(self, input_ids: Any, scores: Any, candidates: Any) -> Any:
        """The scores for a draft's next token, which will be one of the candidates."""
        return scores

    def _steps_of_own_loop(self, input_ids: Any) -> Steps:
        ids = to_numpy(input_ids).astype(np.int64)
        if self._own_loop and is_same_request(ids, *self._own_loop[1:]):
            self._own_loop = *self._own_loop[:2], ids
        else:
            self._own_loop = self._begin(input_ids, None), ids, ids
        return self._own_loop[0]

    def _begin(self, prompt: Any, caller: Caller | None) -> Steps:
        copies = caller.config.num_return_sequences if caller else 1
        if caller and any(each is self for each in caller.processors[:-1]):
            raise ValueError(
                "SamplerLogitsProcessor must be last in logits_processor, since it leaves one "
                f"token, but {type(caller.processors[-1]).__name__} comes after it"
            )
        if caller and (twice := applied_twice(caller.config, self._sampler)):
            warnings.warn(
                f"transformers and the sampler both apply {' and '.join(twice)}: pass "
                f"{twice[0]}=None to generate, or use tokensampler.hf.generate",
                stacklevel=2,
            )
        seed, stream = keys_for_rows(self._sampler.seed, len(prompt), copies)
        run = SequenceSampler(self._sampler, seed=seed, stream=stream)
        return Steps(run, prompt, caller and caller.mask, copies)

    def __repr__(self) -> str:
        return f"SamplerLogitsProcessor({self._sampler})"

    def __reduce__(self) -> tuple[Any, ...]:
        return SamplerLogitsProcessor, (self._sampler,)


def keys_for_rows(seed: Any, rows: int, copies: int, first_row: int = 0) -> tuple[Any, Any]:
    """The seed and stream of rows that hold `copies` of each prompt in turn.

    One seed gives each row a stream. With a seed for each prompt, its copies are the streams.
    """
    if seed is None or (seeds := key_part("seed", seed)).ndim == 0:
        return seed, first_row + np.arange(rows)
    if seeds.shape == (rows,):
        return seeds, 0
    if seeds.shape == (rows // copies,):
        return np.repeat(seeds, copies), np.arange(rows) % copies
    raise ValueError(
        f"seeds must be an integer or one for each of the {rows // copies} prompts, but are {seed}"
    )


def _check_tensors(input_ids: Any, scores: Any) -> None:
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


def _vocab_size(model: Any) -> Any:
    return model.config.get_text_config().vocab_size
