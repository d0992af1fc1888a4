"""One run of a decoding loop, with each draw put in the form that makes transformers pick it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

import tokensampler as ts
from tokensampler.hf.requests import Batch, Requests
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
    rated: bool = False  # it reads the model's log-probability of each token from our scores
    ends: tuple[int, ...] = ()  # the tokens that are known to end a row
    fewest: int = 0  # its min_new_tokens, if that is left to the sampler
    pad: int | None = None  # what it writes in a row that has ended
    source: torch.Tensor | None = None  # what an encoder read, for each prompt or each row
    source_mask: torch.Tensor | None = None
    clips: list[bool] | None = None  # for Whisper: which of the call's rows are still in the batch


class Windows:
    """The loops of one call to `generate`. Most models run one; Whisper runs one every 30 s.

    Attributes:
        batch: all rows of the call, as the first loop had them.
        decoding: the loop in progress.
    """

    def __init__(self, requests: Requests, loop: Loop, scores: torch.Tensor) -> None:
        # Whisper's prompt is its own making, and its first window need not hold every clip.
        histories = [[] for _ in loop.clips] if loop.clips else _unpadded(loop.prompt, loop.mask)
        sources = _sources(loop, len(histories)) if requests.by_prompt else None
        self.batch = requests.batch(histories, sources, loop.copies, scores)
        self._last: dict[int, int] = {}
        self._number = 0
        self._fresh_seed = requests.fresh_seed
        self._takes_seeds = self.batch.unseeded and not requests.reports_seed
        self._begin(loop, scores)

    def next(self, loop: Loop, scores: torch.Tensor) -> None:
        self._last = self.last_tokens()
        self._number += 1
        self._begin(loop, scores)

    def last_tokens(self) -> dict[int, int]:
        """The last token drawn for each row of the call."""
        return self._last | dict(zip(self._rows, self.decoding.last, strict=False))

    def _begin(self, loop: Loop, scores: torch.Tensor) -> None:
        batch, count = self.batch, len(loop.prompt)
        self._rows = [row for row, kept in enumerate(loop.clips or [True] * count) if kept]
        if loop.clips or self._number:
            # For a static cache, Whisper fills the batch up again with rows that it ignores.
            chosen = [row % len(batch.rows) for row in self._rows] + [0] * (count - len(self._rows))
            batch = batch.window(self._number, chosen, _unpadded(loop.prompt, loop.mask))
        if self._number and self._takes_seeds:
            batch = batch.reseeded(self._fresh_seed(scores), self.batch.rows[0].stream)
        self.decoding = Decoding(batch, loop)
        self.decoding.end(range(len(self._rows), count))


class Decoding:
    """A step's position is the length of its ids less the prompt's.

    Attributes:
        logprobs: if the loop records, each step's log-probabilities by position.
        last: the last token drawn for each row, before it ended.
    """

    def __init__(self, batch: Batch, loop: Loop) -> None:
        self.loop, self.rows = loop, batch.rows
        self.logprobs: dict[int, torch.Tensor] = {}
        self._start = loop.prompt.shape[1]
        self.last: list[int] = []
        self._ended: set[int] = set()
        self._ends, self._next = frozenset(loop.ends), 0
        self._text: list[int] = []  # with drafts, all the tokens of the one row
        self._is_short = loop.argmax_only and loop.prompt.is_cpu
        self._one_hot = np.zeros((1, 1), np.float32)  # the widest so far, which one row uses again
        self._steps: BatchSteps | RowSteps
        if batch.sampler and (loop.free or loop.record or has_hooks(batch.sampler)):
            self._steps = BatchSteps(batch.sampler, batch, _padding(loop.prompt, loop.mask))
        else:
            self._steps = RowSteps(batch, loop.fewest, loop.ends)

    def choose(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """0 at the token drawn, and -inf elsewhere."""
        loop, position = self.loop, ids.shape[1] - self._start
        if loop.drafts:
            if self._is_thrown_away(ids):
                return scores
        elif loop.argmax_only:  # so it wrote what was drawn
            if not self._ends.isdisjoint(self.last):
                self._follow(self.last)
        elif position == self._next and position and not loop.free:
            self._follow(ids[:, -1].tolist())
        tokens, probs = self._steps.draw(ids, scores, position, loop.record)
        for row in self._ended if self.last else ():
            tokens[row] = self.last[row]  # for a loop that has no padding to write there
        self.last, self._next = tokens, position + 1
        if loop.drafts:
            self._text[position:] = tokens
        if probs is not None:
            self.logprobs[position] = self._logarithms(probs).to(scores.device)
        if self._is_short:
            return self._as_far_as(tokens)
        column = _column(tokens, scores)
        if loop.rated:
            return _on_top(tokens, scores.softmax(dim=1).gather(1, column)[:, 0], scores)
        return torch.full_like(scores, -math.inf).scatter_(1, column, 0.0)

    def propose(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Scores with the token drawn on top at its own probability: an assistant model stops
        drafting when that falls below its threshold."""
        if self._is_thrown_away(ids):
            return scores
        position = ids.shape[1] - self._start
        try:
            tokens, probs = self._steps.draw(ids, scores, position, probs=True)
        except ts.InvalidScoresError:
            return scores  # the text may never get here, and if it does, `choose` raises
        assert probs is not None
        self._text[position:] = tokens
        return _on_top(tokens, torch.from_numpy(probs[:, tokens[0]]), scores)

    def end(self, rows: Iterable[int]) -> None:
        """The loop writes padding in these rows from now on."""
        for row in rows:
            if row not in self._ended:
                self._ended.add(row)
                self._steps.end(row)

    def _is_thrown_away(self, ids: torch.Tensor) -> bool:
        """transformers asks about every drafted position before it looks for a wrong draft or an
        end token. Nothing need be drawn after either."""
        written: list[int] = ids[0, self._start :].tolist()
        wrong = not self.loop.free and written != self._text[: len(written)]
        return wrong or not self._ends.isdisjoint(written)

    def _follow(self, written: list[int]) -> None:
        """Take note of the tokens that the loop wrote at the last step."""
        for row, (token, drawn) in enumerate(zip(written, self.last, strict=True)):
            if token in self._ends or drawn != token == self.loop.pad:
                self.end([row])
            elif token != drawn and row not in self._ended:
                self._steps.correct(row, token)

    def _as_far_as(self, tokens: list[int]) -> torch.Tensor:
        """Scores that end at the highest token drawn. On a CPU, filling a whole row and finding its
        argmax costs more than the draw."""
        width = max(tokens) + 1
        if len(tokens) == 1 and width <= self._one_hot.size:
            return torch.from_numpy(self._one_hot[:, -width:])
        self._one_hot = np.full((len(tokens), width), -np.inf, np.float32)
        self._one_hot[range(len(tokens)), tokens] = 0
        return torch.from_numpy(self._one_hot)

    def _logarithms(self, probs: NDArray[np.float64]) -> torch.Tensor:
        with np.errstate(divide="ignore"):
            logprobs = np.log(probs).astype(np.float32)
        if self._ended and self.loop.pad is not None:  # they are certain to get padding
            is_pad = np.arange(probs.shape[1]) == self.loop.pad
            logprobs[list(self._ended)] = np.where(is_pad, 0, -np.inf)
        return torch.from_numpy(logprobs)


def _padding(ids: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor | None:
    """With embeddings for a prompt, the mask covers them and there are no ids to hide."""
    return mask.cpu() == 0 if mask is not None and mask.shape == ids.shape else None


def _unpadded(ids: torch.Tensor, mask: torch.Tensor | None) -> list[list[int]]:
    ids, padding = ids.cpu(), _padding(ids, mask)
    kept = ids >= 0 if padding is None else (ids >= 0) & ~padding
    return [row[keep].tolist() for row, keep in zip(ids, kept, strict=True)]


def _sources(loop: Loop, rows: int) -> list[list[int]] | None:
    """The ids that an encoder read for each row, which are none if it read audio or an image."""
    source, mask = loop.source, loop.source_mask
    if source is None:
        return None
    if source.ndim != 2 or source.is_floating_point():
        return [[] for _ in range(rows)]
    if mask is not None:
        mask = mask[:: max(len(mask) // len(source), 1)]  # it may have been repeated already
    return [ids for ids in _unpadded(source, mask) for _ in range(rows // len(source))]


def _column(tokens: list[int], like: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.array(tokens)[:, None]).to(like.device)


def _on_top(tokens: list[int], chances: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Scores whose argmax is each row's token, and whose softmax gives it that chance if it can."""
    others = ((1 - chances).clamp(min=_LEAST_DOUBT) / like.shape[1]).log()[:, None]
    top = torch.maximum(chances.log()[:, None], others + 1)
    return others.to(like).expand_as(like).scatter(1, _column(tokens, like), top.to(like))
