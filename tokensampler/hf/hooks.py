"""What a sampler's hooks see in transformers: the whole batch, or each row as a batch of one."""

from typing import TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray

import tokensampler as ts
from tokensampler.hf.stateful import for_request
from tokensampler.typing import Array


def is_hook(stage: object) -> TypeGuard[ts.Hook]:
    return callable(stage) and not isinstance(stage, ts.Stage)


def has_hooks(sampler: ts.Sampler) -> bool:
    thinker = sampler.thinking and sampler.thinking.sampler
    return any(map(is_hook, sampler.stages)) or bool(thinker and has_hooks(thinker))


def with_batch_axis(sampler: ts.Sampler) -> ts.Sampler:
    """The sampler for a Generation, which gives hooks ids [length] and not transformers' rank."""
    if not has_hooks(sampler):
        return sampler
    return sampler.replace(stages=[_with_batch_axis(stage) for stage in sampler.stages])


def _with_batch_axis(stage: object) -> object:
    if isinstance(stage, ts.Thinking) and stage.sampler:
        return stage.with_sampler(with_batch_axis(stage.sampler))
    return _BatchOfOne(stage) if is_hook(stage) else stage


class _BatchOfOne:
    def __init__(self, hook: ts.Hook) -> None:
        self._hook = hook

    def for_request(self) -> "_BatchOfOne":
        return _BatchOfOne(for_request(self._hook))

    def __call__(self, tokens: torch.Tensor, scores: torch.Tensor) -> Array:
        return self._hook(tokens[None], scores)

    def __repr__(self) -> str:
        return repr(self._hook)


class WholeBatch:
    """One sampler draws all rows from the ids as they are, so that a hook may mix the rows.

    Args:
        keys: each row's seed, stream and first position, [3, ...] in the shape of the rows.
        real: which ids of the prompt [rows, length] are not padding.
    """

    def __init__(self, sampler: ts.Sampler, keys: NDArray[np.uint64], real: torch.Tensor) -> None:
        self._sampler = sampler.replace(stages=[for_request(stage) for stage in sampler.stages])
        self._lenient = self._sampler.replace(on_invalid="ignore")
        self._keys, self._padding = keys, None if real.all() else ~real
        self._states: dict[int, NDArray[np.float64] | None] = {}

    def draw(
        self,
        ids: torch.Tensor,
        scores: torch.Tensor,
        position: int,
        ended: set[int],
        logprobs: int | None,
        probs: bool,
    ) -> "ts.Draw[torch.Tensor]":
        (seeds, streams, first), history = self._keys, None
        if self._sampler.needs_history:
            history = ids.to("cpu", torch.int64, copy=True)
            if self._padding is not None:
                history[:, : self._padding.shape[1]][self._padding] = -1
            history = history.reshape(*seeds.shape, ids.shape[1])
        draw = (self._lenient if ended else self._sampler).draw(
            scores.reshape(*seeds.shape, scores.shape[1]),
            position=first + np.uint64(position),
            seed=seeds,
            stream=streams,
            tokens=history,
            state=self._states.get(position),
            logprobs=logprobs,
            probs=probs,
        )
        self._states[position + 1] = draw.state
        if ended:
            self._report_faults(draw.status, ended)
        return draw

    def _report_faults(self, statuses: torch.Tensor, ended: set[int]) -> None:
        """Apply `on_invalid` to the rows still going. The hooks must not run a second time, so
        the sampler, which alone knows whether it has warned, is shown rows with the same faults."""
        status = statuses.reshape(-1).cpu().numpy().copy()
        status[list(ended)] = 0
        if status.any():
            scores = np.zeros((len(status), 2), np.float32)
            scores[status & ts.Status.EMPTY != 0] = -np.inf
            scores[status & ts.Status.NAN != 0, 0] = np.nan
            scores[status & ts.Status.INFINITE != 0, 1] = np.inf
            self._sampler.replace(stages=[], vocab_size=None).draw(scores, seed=0)
