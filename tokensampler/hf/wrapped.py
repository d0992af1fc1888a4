"""transformers' logits processors as hooks, for scores of any framework and rank."""

import functools
import os
import threading
from collections.abc import Callable, Sequence

import numpy as np
import torch

from tokensampler import Sampler
from tokensampler.hf.histories import Histories, Trail, starts_with
from tokensampler.hf.stateful import Guarded, Processor, Template, may_keep_state
from tokensampler.hf.tensors import float32_tensor, history_for_each_row, in_framework_of
from tokensampler.typing import Array, Ids


def wrap(
    processor: Processor | Sequence[Processor],
    *,
    prompt: Ids | None = None,
    stateless: bool = False,
) -> "Wrapped":
    """A transformers logits processor, or a list of them, as a hook `(tokens, scores) -> scores`.

    The hook is an mlx-lm logits processor and a stage of a Sampler. A processor that changes its
    own attributes when called is copied afresh for each request, and raises on a rewind.

    Args:
        prompt: the prompt's token ids, for loops that leave some of them out of the history.
        stateless: run the processor itself and allow rewinds, since it keeps at most a cache.
    """
    if not isinstance(stateless, bool):
        raise TypeError(f"stateless must be True or False, but is {stateless!r}")
    checked = None if prompt is None else list(Sampler().start(prompt).prompt)
    return Wrapped(_flatten(processor), checked, stateless)


def _flatten(processor: object) -> list[Processor]:
    if isinstance(processor, list | tuple):
        return [each for part in processor for each in _flatten(part)]
    if not callable(processor) or isinstance(processor, type):
        raise TypeError(
            "processor must be an instance of a logits processor, such as "
            f"NoRepeatNGramLogitsProcessor(3), or a list of them, but is {processor!r}"
        )
    return [processor]


class Wrapped:
    """Gives processors what transformers would: int64 ids [rows, n], float32 scores [rows, V]."""

    def __init__(self, processors: list[Processor], prompt: list[int] | None, stateless: bool):
        self._processors, self._prompt, self._stateless = processors, prompt, stateless
        self._templates = [
            Template(each) if not stateless and may_keep_state(each) else None
            for each in processors
        ]
        # The copies of `for_request` share the stateless processors, and so this lock. Each process
        # has its own, since a forked child lacks the thread that may have held its parent's.
        self._locks: dict[int, threading.Lock] = {}
        self._reset(one_request=False)

    def _reset(self, one_request: bool) -> None:
        self._one_request = one_request
        self._guards: dict[tuple[int, int | None], Guarded] = {}
        self._trail: Trail | None = None
        self._left_out = np.empty((1, 0), np.int64)

    def for_request(self) -> "Wrapped":
        """A copy that has seen nothing, for one request. `Sampler.start` calls this."""
        fresh = object.__new__(Wrapped)
        vars(fresh).update(vars(self))
        fresh._reset(one_request=True)
        return fresh

    def __call__(self, tokens: Ids | None, scores: Array) -> Array:
        """Float32 scores of the same framework, device and shape. The arguments are not changed."""
        values = float32_tensor(scores)
        shape = tuple(values.shape)
        rows = values.reshape(-1, shape[-1])
        if len(rows):
            with self._locks.setdefault(os.getpid(), threading.Lock()), torch.no_grad():
                rows = self._process(tokens, rows, shape[:-1])
        return in_framework_of(scores, rows.reshape(shape))

    def _process(
        self, tokens: Ids | None, scores: torch.Tensor, leading: tuple[int, ...]
    ) -> torch.Tensor:
        if tokens is None:
            try:
                return self._run(None, scores)
            except (AttributeError, TypeError) as error:
                raise ValueError(
                    f"{self} needs the tokens so far: pass tokens=, or in mlx-lm pass "
                    "**tokensampler.mlx_lm.generation_kwargs(sampler) instead of sampler="
                ) from error
        ids = history_for_each_row(tokens, leading)
        if self._prompt:
            ids = self._with_whole_prompt(ids, self._prompt)
        if ids.size == 0 or ids.min() >= 0:
            return self._run(ids, scores)
        # Processors know nothing of padding, so each row runs alone with its real tokens.
        return torch.cat(
            [self._run(own[None, own >= 0], scores[row, None], row) for row, own in enumerate(ids)]
        )

    def _with_whole_prompt(self, ids: Histories, prompt: list[int]) -> Histories:
        """A request's first call shows how much of the prompt its loop leaves out."""
        shown = ids[:1]
        if (ids != shown).any():
            raise ValueError(f"prompt= is for one sequence, but tokens has {len(ids)} rows")
        if self._trail and self._trail.leads_to(shown):
            self._trail.last = shown
        else:
            self._left_out, self._trail = _left_out(np.array([prompt]), shown), Trail(shown)
        return np.concatenate([self._left_out.repeat(len(ids), axis=0), ids], axis=1)

    def _run(
        self, ids: Histories | None, scores: torch.Tensor, row: int | None = None
    ) -> torch.Tensor:
        input_ids = None if ids is None else torch.tensor(ids, device=scores.device)
        shape = tuple(scores.shape)
        for number, processor in enumerate(self._processors):
            if template := self._templates[number]:
                if (number, row) not in self._guards:
                    self._guards[number, row] = Guarded(template, self._one_request)
                processor = self._guards[number, row].processor_for(ids)
            scores = processor(input_ids, scores)
            if not isinstance(scores, torch.Tensor) or scores.shape != shape:
                raise ValueError(
                    f"{type(processor).__name__} must return a tensor of shape {shape}, but "
                    f"returned {type(scores).__name__} of shape {getattr(scores, 'shape', None)}"
                )
        return scores.float()

    def __repr__(self) -> str:
        names = [getattr(each, "__name__", type(each).__name__) for each in self._processors]
        return f"wrap({names[0]})" if len(names) == 1 else f"wrap([{', '.join(names)}])"

    def __reduce__(self) -> tuple[Callable[..., "Wrapped"], tuple[list[Processor]]]:
        remake = functools.partial(wrap, prompt=self._prompt, stateless=self._stateless)
        return remake, (self._processors,)


def _left_out(prompt: Histories, shown: Histories) -> Histories:
    """The start of the prompt, which mlx-lm omits with a draft model or a cache."""
    if starts_with(shown, prompt):
        return prompt[:, :0]
    missing = prompt.shape[1] - shown.shape[1]
    if missing < 0 or not np.array_equal(prompt[:, missing:], shown):
        raise ValueError(
            "prompt= must be the ids of the prompt in use, but it ends in "
            f"{prompt[0, -5:].tolist()} and the tokens in {shown[0, -5:].tolist()}"
        )
    return prompt[:, :missing]
