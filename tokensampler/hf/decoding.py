"""One run of a decoding loop, with each draw put in the form that makes transformers pick it."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

import tokensampler as ts
from tokensampler.hf.hooks import WholeBatch, has_hooks, is_hook
from tokensampler.hf.requests import Sample, split

_LEAST_DOUBT = 1e-30  # what a token that is certain leaves to the others
_NO_PROBS = np.empty(0)
_IDLE = ts.Sampler(temperature=0, seed=0, on_invalid="ignore")  # for the rows that have ended


class LoopFacts(NamedTuple):
    """What is known about the loop before its first step."""

    prompt: torch.Tensor  # the ids [rows, length] that it starts from
    mask: torch.Tensor | None = None  # their attention mask
    copies: int = 1  # how many consecutive rows come from each prompt
    drafts: bool = False  # it tries tokens that it may take back
    free: bool = False  # it may write any ids, whatever was drawn
    samples: bool = False  # it samples from our scores, where the usual loop takes their argmax
    record: bool = False  # it returns scores, which should be those sampled
    usual: bool = False  # it writes each token drawn, keeps no scores and needs no gradient
    rated: bool = False  # it reads the model's log-probability of each token from our scores
    ends: tuple[int, ...] = ()  # the tokens that are known to end a row
    fewest: int = 0  # its min_new_tokens, if that is left to the sampler
    pad: int | None = None  # what it writes in a row that has ended
    source: torch.Tensor | None = None  # what an encoder read, for each prompt or each row
    source_mask: torch.Tensor | None = None
    clips: list[bool] | None = None  # for Whisper: which of the call's rows are still in the batch


class DrawnToken(NamedTuple):
    id: int
    logprob: float | None = None
    kept: NDArray[np.int32] | None = None


class Decoding:
    """Each row is a Generation that follows the loop's ids, less the prompt's.

    Args:
        shared: the sampler that has the settings of all rows, if there is one.
        reports: whether to note each token's "logprobs" and "kept" ids.

    Attributes:
        drawn: the tokens of each row, until it ended.
        scores: if the loop records, each step's log-probabilities by position.
    """

    def __init__(
        self, loop: LoopFacts, samples: list[Sample], shared: ts.Sampler | None, reports: set[str]
    ) -> None:
        self.loop, self.samples, self.start = loop, samples, loop.prompt.shape[1]
        self.drawn: list[list[DrawnToken]] = [[] for _ in samples]
        self.scores: dict[int, torch.Tensor] = {}
        self.generations = [each.start(loop.fewest, loop.ends) for each in samples]
        self._drawing = self.generations.copy()
        self._logprobs, self._keeps = 0 if "logprobs" in reports else None, "kept" in reports
        self._ended: set[int] = set()
        self._ends = frozenset(loop.ends)
        self._next = 0  # the position after the last draw
        self._one_hot: _OneHot | None = None
        # A step is quicker on NumPy's view of the scores, but a hook has to get tensors.
        self._views = loop.usual and not any(has_hooks(each.sampler) for each in samples)
        self._whole: WholeBatch | None = None
        # In a free loop, a stage's memory keeps what it learnt from a draw that was not written,
        # which a Generation would forget. Controls run only in a Generation.
        if shared and (loop.free or any(map(is_hook, shared.stages))) and not shared.controls:
            keys = np.array([(s.seed, s.stream, len(s.generated)) for s in samples], np.uint64)
            _, shape = split(shared, len(samples), loop.copies)
            self._whole = WholeBatch(
                shared, keys.T.reshape(3, *shape), real(loop.prompt, loop.mask)
            )

    def choose(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """0 at the token drawn, and -inf elsewhere."""
        if not self._follow(ids):
            return scores
        tokens, probs = self._draw(ids, scores, self.loop.record or self._keeps)
        if self.loop.record:
            self.scores[self._next - 1] = self._logarithms(probs).to(scores.device)
        if self.loop.rated:
            column = _column(tokens, scores)
            return _on_top(column, scores.softmax(dim=1).gather(1, column), scores)
        if not _has_numpy_view(scores):
            return torch.full_like(scores, -math.inf).scatter_(1, _column(tokens, scores), 0.0)
        if self._one_hot is None or not self.loop.usual:
            self._one_hot = _OneHot(scores)
        return self._one_hot.of(tokens)

    def propose(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Scores with the token drawn on top at its own probability: an assistant model stops
        drafting when that falls below its threshold."""
        if not self._follow(ids):
            return scores
        try:
            tokens, probs = self._draw(ids, scores, probs=True)
        except ts.InvalidScoresError:
            # An empty row in a draft is no fault yet: if the text gets here, `choose` raises.
            return scores
        column = _column(tokens, scores)
        return _on_top(column, torch.from_numpy(probs).gather(1, column.cpu()), scores)

    def end(self, rows: Iterable[int]) -> None:
        """The loop ignores these rows' draws from now on, so nothing in them is a fault."""
        for row in set(rows) - self._ended:
            self._ended.add(row)
            self._drawing[row] = _IDLE.start()

    def _follow(self, ids: torch.Tensor) -> bool:
        """Bring each row to what the loop has written. False if it will throw this step away."""
        loop, position = self.loop, ids.shape[1] - self.start
        if loop.drafts:
            return self._follow_draft(ids[0, self.start :].tolist())
        if loop.usual or (loop.free and self._whole):
            return True
        # Unless the loop is free, it can have changed only the last token that was drawn.
        sure = 0 if loop.free else max(min(position, self._next) - 1, 0)
        for row, written in enumerate(ids[:, self.start + sure :].tolist()):
            last, drawn = written[-1:], [token.id for token in self.drawn[row][-1:]]
            is_padding = last == [loop.pad] and last != drawn
            if is_padding or not self._ends.isdisjoint(last):
                self.end([row])
            elif (written != drawn or position != self._next) and row not in self._ended:
                self._follow_row(row, written, sure)
        return True

    def _follow_draft(self, written: list[int]) -> bool:
        """transformers asks about every drafted position before it looks for a wrong draft or an
        end token. Nothing need be drawn after either, nor after what a control forbids."""
        wrong = not self.loop.free and written != [x.id for x in self.drawn[0][: len(written)]]
        if wrong or not self._ends.isdisjoint(written):
            return False
        try:
            self._follow_row(0, written, 0)
        except ValueError:
            return False
        return True

    def _follow_row(self, row: int, written: list[int], position: int) -> None:
        if not self._whole:
            resumed = len(self.samples[row].generated)
            self.generations[row].follow(written, start=resumed + position)

    def _draw(
        self, ids: torch.Tensor, scores: torch.Tensor, probs: bool
    ) -> tuple[list[int], NDArray[np.float64]]:
        """Each row's token, and the probabilities [rows, V] if they are asked for."""
        position = ids.shape[1] - self.start
        draw: ts.Draw[torch.Tensor] | ts.BatchDraw[torch.Tensor] | None = None
        if self._whole:
            draw = self._whole.draw(ids, scores, position, self._ended, self._logprobs, probs)
        elif probs or self._logprobs is not None:
            draw = ts.draw_batch(self._drawing, scores, logprobs=self._logprobs, probs=probs)
            if draw.errors:
                raise draw.errors[min(draw.errors)]
        given = scores.numpy() if self._views and _has_numpy_view(scores) else scores
        tokens = (draw.token.reshape(-1) if draw else ts.step(self._drawing, given)).tolist()
        logprobs, weights = [None] * len(tokens), _NO_PROBS
        if draw and draw.logprob is not None:
            logprobs = draw.logprob.reshape(-1).tolist()
        if draw and draw.probs is not None:
            weights = draw.probs.reshape(scores.shape)
        for row, (token, own) in enumerate(zip(tokens, self.drawn, strict=True)):
            if row not in self._ended:
                kept = np.flatnonzero(weights[row] > 0).astype(np.int32) if self._keeps else None
                own[position:] = [DrawnToken(token, logprobs[row], kept)]
                if token in self._ends and self.loop.usual:
                    self.end([row])
            elif own:
                tokens[row] = own[-1].id  # for a loop that has no padding to write there
        self._next = position + 1
        return tokens, weights

    def _logarithms(self, probs: NDArray[np.float64]) -> torch.Tensor:
        with np.errstate(divide="ignore"):
            logprobs = np.log(probs).astype(np.float32)
        # An ended row gets the padding token whatever is drawn, so that has probability 1.
        if self._ended and self.loop.pad is not None:
            is_pad = np.arange(probs.shape[1]) == self.loop.pad
            logprobs[list(self._ended)] = np.where(is_pad, 0, -np.inf)
        return torch.from_numpy(logprobs)


class _OneHot:
    """The scores that `choose` gives on a CPU. Filling them anew, or indexing them through torch,
    would cost as much as the draw."""

    def __init__(self, like: torch.Tensor) -> None:
        self._scores = torch.full_like(like, -math.inf)
        self._values, self._tokens = self._scores.numpy(), [0] * len(like)

    def of(self, tokens: list[int]) -> torch.Tensor:
        for row, token in enumerate(tokens):
            self._values[row, self._tokens[row]] = -math.inf
            self._values[row, token] = 0
        self._tokens = tokens
        return self._scores


def real(ids: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """Which ids are not padding. With embeddings for a prompt, the mask covers those instead."""
    is_id = ids.cpu() >= 0
    return is_id & (mask.cpu() != 0) if mask is not None and mask.shape == ids.shape else is_id


def _has_numpy_view(scores: torch.Tensor) -> bool:
    return bool(scores.is_cpu and scores.dtype is torch.float32)


def _column(tokens: list[int], like: torch.Tensor) -> torch.Tensor:
    return torch.tensor(tokens, device=like.device)[:, None]


def _on_top(column: torch.Tensor, chances: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Scores whose argmax is each row's token, and whose softmax gives it that chance if it can."""
    others = ((1 - chances).clamp(min=_LEAST_DOUBT) / like.shape[1]).log()
    top = torch.maximum(chances.log(), others + 1)
    return others.to(like).expand_as(like).scatter(1, column, top.to(like))
