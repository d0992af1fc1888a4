"""One run of a decoding loop, with each draw put in the form that makes transformers pick it."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from tokensampler.hf.requests import Requests
from tokensampler.hf.steps import BatchSteps, RowSteps, has_hooks

_LEAST_DOUBT = 1e-30  # what a token that is certain leaves to the others


@dataclass(frozen=True)
class Loop:
    """What is known about the loop before its first step."""

    prompt: torch.Tensor  # the ids [rows, length] that it starts from
    mask: torch.Tensor | None = None  # their attention mask
    copies: int = 1  # how many consecutive rows come from each prompt
    drafts: bool = False  # it tries tokens that it may take back
    free: bool = False  # it may write any ids, whatever was drawn
    record: bool = False  # it returns scores, which should be those sampled
    argmax_only: bool = False  # all that it does with our scores is take their argmax


class Decoding:
    """A step's position is the length of its ids less the prompt's.

    Attributes:
        logprobs: if the loop records, each step's log-probabilities by position.
    """

    def __init__(self, requests: Requests, loop: Loop, scores: torch.Tensor) -> None:
        self.loop = loop
        self.logprobs: dict[int, torch.Tensor] = {}
        self._start = loop.prompt.shape[1]
        self._last: list[int] = []  # each row's last token
        self._next = 0
        self._text: list[int] = []  # with drafts, all the tokens of the one row
        # With embeddings for a prompt, the mask covers them and there are no ids to hide.
        padded = loop.mask is not None and loop.mask.shape == loop.prompt.shape
        padding = loop.mask.cpu() == 0 if loop.mask is not None and padded else None
        batch = requests.batch(_unpadded(loop.prompt, padding), loop.copies, scores)
        self._steps: BatchSteps | RowSteps
        if batch.sampler and (loop.free or has_hooks(batch.sampler)):
            self._steps = BatchSteps(batch.sampler, batch, padding)
        else:
            self._steps = RowSteps(batch)

    def choose(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """0 at the token drawn, and -inf elsewhere."""
        loop, position = self.loop, ids.shape[1] - self._start
        if loop.drafts:
            if self._follows_a_wrong_draft(ids):
                return scores
        elif position == self._next and position and not loop.free:
            self._follow(ids)
        tokens, probs = self._steps.draw(ids, scores, position, loop.record)
        self._last = tokens
        self._next = position + 1
        if loop.drafts:
            self._text[position:] = self._last
        if probs is not None:
            with np.errstate(divide="ignore"):
                logprobs = np.log(probs).astype(np.float32)
            self.logprobs[position] = torch.from_numpy(logprobs).to(scores.device)
        if loop.argmax_only and scores.is_cpu:
            return _as_far_as(tokens)
        return torch.full_like(scores, -math.inf).scatter_(1, _column(tokens, scores), 0.0)

    def propose(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Scores with the token drawn on top at its own probability: an assistant model stops
        drafting when that falls below its threshold."""
        if self._follows_a_wrong_draft(ids):
            return scores
        position = ids.shape[1] - self._start
        tokens, probs = self._steps.draw(ids, scores, position, probs=True)
        assert probs is not None
        self._text[position:] = tokens
        return _on_top(tokens, torch.from_numpy(probs[:, tokens[0]]), scores)

    def _follows_a_wrong_draft(self, ids: torch.Tensor) -> bool:
        """transformers asks about every drafted position before it looks for the first mismatch.
        What comes after that is thrown away, so nothing need be drawn there."""
        written: list[int] = ids[0, self._start :].tolist()
        return not self.loop.free and written != self._text[: len(written)]

    def _follow(self, ids: torch.Tensor) -> None:
        """transformers writes padding in place of the draws of a row that has ended."""
        for row, (written, drawn) in enumerate(zip(ids[:, -1].tolist(), self._last, strict=True)):
            if written != drawn:
                self._steps.correct(row, written)


def _unpadded(ids: torch.Tensor, padding: torch.Tensor | None) -> list[list[int]]:
    ids = ids.cpu()
    kept = ids >= 0 if padding is None else (ids >= 0) & ~padding
    return [row[keep].tolist() for row, keep in zip(ids, kept, strict=True)]


def _as_far_as(tokens: list[int]) -> torch.Tensor:
    """Scores that end at the highest token drawn. On a CPU, filling a whole row and finding its
    argmax costs more than the draw."""
    scores = np.full((len(tokens), max(tokens) + 1), -np.inf, np.float32)
    for row, token in enumerate(tokens):
        scores[row, token] = 0
    return torch.from_numpy(scores)


def _column(tokens: list[int], like: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.array(tokens)[:, None]).to(like.device)


def _on_top(tokens: list[int], chances: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Scores whose argmax is each row's token, and whose softmax gives it that chance if it can."""
    others = ((1 - chances).clamp(min=_LEAST_DOUBT) / like.shape[1]).log()[:, None]
    top = torch.maximum(chances.log()[:, None], others + 1)
    return others.to(like).expand_as(like).scatter(1, _column(tokens, like), top.to(like))
