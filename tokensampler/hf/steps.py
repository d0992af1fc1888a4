"""The two ways to draw the tokens of a batch: a Generation for each row, or all rows as one."""

from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

import tokensampler as ts
from tokensampler.hf.requests import Batch, end_tokens
from tokensampler.hf.stateful import for_request
from tokensampler.typing import Array

_IDLE = ts.Sampler(temperature=0, seed=0, on_invalid="ignore")


# Each row's token, and the probabilities [rows, V] if they were asked for.
Drawn: TypeAlias = tuple[list[int], NDArray[np.float64] | None]


class RowSteps:
    """Each row is a Generation, so a step does not read the ids again.

    Args:
        fewest: how many new tokens come before one of `ends`, where a grammar allows that many.
    """

    def __init__(self, batch: Batch, fewest: int, ends: tuple[int, ...]) -> None:
        self._generations = []
        for row in batch.rows:
            sampler, held_back = _with_batch_axis(row.sampler), ends + end_tokens(row.grammar)
            if fewest and held_back:
                first = ts.MinTokens(len(row.generated) + fewest, held_back)
                sampler = sampler.replace(stages=[first, *sampler.stages])
            self._generations.append(row.start(sampler))
        self._position = 0
        self._has_hooks = any(has_hooks(row.sampler) for row in batch.rows)

    def draw(self, ids: torch.Tensor, scores: torch.Tensor, position: int, probs: bool) -> Drawn:
        generations = self._generations
        if position != self._position:
            self._move(ids, position)
        if probs:
            draws = [self._draw_row(row, scores) for row in range(len(generations))]
            tokens = [int(draw.token) for draw in draws]
            drawn: Drawn = tokens, np.concatenate([np.asarray(draw.probs) for draw in draws])
        else:
            if scores.is_cpu and scores.dtype is torch.float32 and not self._has_hooks:
                scores = (scores.detach() if scores.requires_grad else scores).numpy()  # quicker
            alone = len(generations) == 1
            chosen = generations[0].step(scores) if alone else ts.step(generations, scores)
            drawn = chosen.tolist(), None
        self._position += 1
        return drawn

    def _draw_row(self, row: int, scores: torch.Tensor) -> "ts.Draw[torch.Tensor]":
        try:
            return self._generations[row].draw(scores[row, None], probs=True)
        except ts.InvalidScoresError as error:  # it takes its row for the first
            error.args, error.rows = (str(error).replace("row 0 ", f"row {row} ", 1),), (row,)
            raise

    def correct(self, row: int, token: int) -> None:
        """The loop wrote this token in place of the last one drawn."""
        self._generations[row].rewind(1)
        self._generations[row].append(token)

    def end(self, row: int) -> None:
        """The loop will ignore this row's draws from now on, so nothing in it is a fault."""
        self._generations[row] = _IDLE.start()

    def _move(self, ids: torch.Tensor, position: int) -> None:
        """Go back after a draft, or catch up if another processor called ours only now and then."""
        for generation, written in zip(self._generations, ids, strict=True):
            if position < self._position:
                generation.rewind(min(self._position - position, generation.position))
            else:
                unsure = min(self._position, generation.position, 1)  # the last token drawn
                generation.rewind(unsure)
                generation.append(written[self._position - unsure - position :].tolist())
        self._position = position


class BatchSteps:
    """One sampler draws all rows from the ids as they are, so its hooks see the whole batch.

    Args:
        padding: which ids of the prompt [rows, length] are no part of the history.
    """

    def __init__(self, sampler: ts.Sampler, batch: Batch, padding: torch.Tensor | None) -> None:
        if has_hooks(sampler):
            sampler = sampler.replace(stages=[for_request(stage) for stage in sampler.stages])
        self._sampler, self._shape, self._padding = sampler, batch.shape, padding
        self._seeds = np.array([row.seed for row in batch.rows], np.uint64).reshape(batch.shape)
        self._streams = np.array([row.stream for row in batch.rows], np.uint64).reshape(batch.shape)
        self._first = np.array([len(row.generated) for row in batch.rows]).reshape(batch.shape)
        self._states: dict[int, NDArray[np.float64] | None] = {}
        self._ended: list[int] = []
        self._lenient = sampler
        for row in batch.rows:
            if row.generated:
                row.start(row.sampler)  # refuses a stage with memory

    def draw(self, ids: torch.Tensor, scores: torch.Tensor, position: int, probs: bool) -> Drawn:
        draw = self._lenient.draw(
            scores.reshape(*self._shape, scores.shape[1]),
            position=self._first + position,
            seed=self._seeds,
            stream=self._streams,
            tokens=self._history(ids) if self._sampler.needs_history else None,
            state=self._states.get(position),
            probs=probs,
        )
        self._states[position + 1] = draw.state
        if self._ended:
            self._report_faults(draw.status)
        tokens = draw.token.reshape(-1).tolist()
        return tokens, None if draw.probs is None else draw.probs.reshape(scores.shape)

    def correct(self, row: int, token: int) -> None:
        """There is nothing to correct, since each step reads the ids."""

    def end(self, row: int) -> None:
        if not self._ended:
            self._lenient = self._sampler.replace(on_invalid="ignore")
        self._ended.append(row)

    def _report_faults(self, statuses: torch.Tensor) -> None:
        """Let the sampler warn or raise for the rows still going, by showing it their faults."""
        status = statuses.reshape(-1).cpu().numpy().copy()
        status[self._ended] = 0
        if status.any():
            scores = np.zeros((len(status), 2), np.float32)
            scores[status & ts.Status.EMPTY != 0] = -np.inf
            scores[status & ts.Status.NAN != 0, 0] = np.nan
            scores[status & ts.Status.INFINITE != 0, 1] = np.inf
            self._sampler.replace(stages=[], vocab_size=None).draw(scores, seed=0)

    def _history(self, ids: torch.Tensor) -> torch.Tensor:
        history = ids.to("cpu", torch.int64, copy=True)
        if self._padding is not None:
            history[:, : self._padding.shape[1]][self._padding] = -1
        return history.reshape(*self._shape, ids.shape[1])


def has_hooks(sampler: ts.Sampler) -> bool:
    return not all(isinstance(stage, ts.Stage) for stage in sampler.stages)


def _with_batch_axis(sampler: ts.Sampler) -> ts.Sampler:
    if not has_hooks(sampler):
        return sampler
    stages = [each if isinstance(each, ts.Stage) else _BatchOfOne(each) for each in sampler.stages]
    return sampler.replace(stages=stages)


class _BatchOfOne:
    """Shows a hook its row's ids as [1, length], the rank that they have all over transformers."""

    def __init__(self, hook: ts.Hook) -> None:
        self._hook = hook

    def for_request(self) -> "_BatchOfOne":
        return _BatchOfOne(for_request(self._hook))

    def __call__(self, tokens: torch.Tensor, scores: torch.Tensor) -> Array:
        return self._hook(tokens[None], scores)

    def __repr__(self) -> str:
        return repr(self._hook)
