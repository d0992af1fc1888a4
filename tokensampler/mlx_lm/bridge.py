"""How requests are drawn inside any of mlx-lm's loops, in a batch of any size.

mlx-lm tells a sampler neither row nor position, and gives it log-probabilities that are rounded to
the model's dtype and over which one NaN has spread. A logits processor belongs to one row, and gets
its history and its raw scores. So each request has a `Lane`, whose `process` is its processor and
leaves the scores on a `Bridge`. The bridge is the sampler, which mlx-lm calls after the processors
of all rows.

mlx-lm builds a step while a GPU runs the one before, and yields a token only then. So a draw is
kept unread until its token is written: by that time it has been computed.
"""

import sys
from collections.abc import Collection, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

import tokensampler as ts
from tokensampler.mlx_lm import processors


def on_host(array: mx.array, index: int) -> NDArray[np.number]:
    """`array[index]`, with no operation of MLX: that would queue behind the step being built."""
    mx.eval(array)
    if array.dtype != mx.bfloat16:
        return np.asarray(array)[index, ...]
    upper_halves = np.ndarray(array.shape, np.uint16, memoryview(array))[index]
    return np.asarray(upper_halves.astype(np.uint32) << np.uint32(16)).view(np.float32)


class Drawn(NamedTuple):
    """A lane's row of a batch's draw, and the scores [1, V] that it was drawn from."""

    batch: "ts.BatchDraw[mx.array]"
    row: int
    scores: mx.array

    @property
    def error(self) -> Exception | None:
        return self.batch.errors.get(self.row)


class Bridge:
    """The sampler of all its lanes.

    A lane that leaves None is not drawn. It gets an end token, so that mlx-lm drops its row.
    """

    def __init__(self, end_tokens: Collection[int] = ()) -> None:
        self.end_tokens = end_tokens
        self.scores: dict[Lane, mx.array | None] = {}  # of the step being built, in the rows' order

    def __call__(self, logprobs: mx.array) -> mx.array:
        left, self.scores = self.scores, {}
        live = {lane: scores for lane, scores in left.items() if scores is not None}
        if len(live) == len(left):
            return draw_together(live)
        tokens = mx.full((len(left),), min(self.end_tokens, default=0), mx.uint32)
        if live:
            rows = [row for row, lane in enumerate(left) if lane in live]
            tokens[mx.array(rows)] = draw_together(live)
        return tokens


def draw_together(lanes: "dict[Lane, mx.array]") -> mx.array:
    """The tokens [rows] for each lane's scores, in one call. A lane that fails gets token 0."""
    rows = mx.concatenate(list(lanes.values()))
    counts = [lane.logprobs for lane in lanes if lane.logprobs is not None]
    generations = [lane.generation for lane in lanes]
    batch = ts.draw_batch(generations, rows, logprobs=max(counts, default=None))
    for row, (lane, scores) in enumerate(lanes.items()):
        lane.draws[lane.position] = Drawn(batch, row, scores)
    return batch.token


class Lane:
    """One request, which follows the ids that mlx-lm shows its processor.

    Those end in the output so far, but how much of the prompt comes first depends on the loop: a
    cached prefix is left out, and with a draft model all but the last id. So the position is the
    growth since the first call. It comes from shapes, which leaves lazy tokens lazy.

    Attributes:
        position: of the draw at hand, from 0 at the first call. A draft model makes it go back.
        draws: the last draw at each position, which its owner pops when the token is written.
        logprobs: how many of the best tokens its draws have to report, if any.
        error: what has failed it in a batch. Its position then stays where that happened.
    """

    def __init__(
        self,
        bridge: Bridge,
        generation: ts.Generation,
        own_processors: Sequence[ts.Hook] = (),
        *,
        limit: int = sys.maxsize,
        logprobs: int | None = None,
    ) -> None:
        self.generation, self.logprobs = generation, logprobs
        self.position = -1
        self.draws: dict[int, Drawn] = {}
        self.error: Exception | None = None
        self._bridge, self._processors, self._limit = bridge, own_processors, limit
        self._has_ended = False
        self._resumed_at = generation.position
        self._first_size = 0
        self._left_out: mx.array | None = None  # the ids before those that mlx-lm shows

    def process(self, tokens: mx.array, scores: mx.array) -> mx.array:
        if self.position < 0:
            self._first_size = tokens.size
            before = self.generation.prompt + self.generation.tokens if self._processors else []
            if len(before) > tokens.size:
                self._left_out = mx.array(before[: len(before) - tokens.size], tokens.dtype)
        position = tokens.size - self._first_size
        if position <= self.position:
            self.generation.follow([], start=self._resumed_at + position)
        self.position = position
        if self._processors:
            whole = tokens if self._left_out is None else mx.concatenate([self._left_out, tokens])
            scores = processors.run(self._processors, whole, scores)
        self._bridge.scores[self] = scores
        return scores

    def process_in_batch(self, tokens: mx.array, scores: mx.array) -> mx.array:
        """`process` for a BatchGenerator, which never goes back. It first reads the last draw.

        The generator asks for one token past the end of each text, and drops it. That one is not
        drawn, since a processor may have nothing left to allow by then.
        """
        if not self._bridge.scores:  # this is the first row
            # When rows come or go, mlx-lm makes a new array of the last tokens, and reads it soon.
            # So that goes ahead of the model's pass, which a GPU then runs while draws are read.
            mx.async_eval(tokens)
            mx.async_eval(scores)
        if last := self.draws.get(self.position):
            token, self.error = int(on_host(last.batch.token, last.row)), last.error
            self._has_ended = token in self._bridge.end_tokens or self.position + 1 >= self._limit
            if self.error is None and self.generation.sampler.needs_history:
                # Put the id on the host: histories there go up as one table for all rows, but each
                # lazy one needs copies of its own.
                self.generation.follow([token], start=self._resumed_at + self.position)
        if self.error is None and not self._has_ended:
            try:
                return self.process(tokens, scores)
            except Exception as error:  # of this lane's own processors
                self.error = error
        self._bridge.scores[self] = None
        return scores
