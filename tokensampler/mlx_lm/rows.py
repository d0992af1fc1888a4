"""The prompts of a batch inside mlx-lm's BatchGenerator, drawn together at each step.

The generator calls each row's logits processors in the order of the rows, and then calls its
own sampler once. So each row's processor reports to that sampler.

The generator also asks for one token past the end of each text, and drops it. That one is not
drawn: a processor may have nothing left to allow by then.
"""

from collections.abc import Collection
from dataclasses import dataclass

import mlx.core as mx

import tokensampler as ts
from tokensampler.mlx_lm import processors
from tokensampler.mlx_lm.pair import stays_lazy


@dataclass(eq=False)
class Row:
    generation: ts.Generation
    processors: list[ts.Hook]
    limit: int
    before: list[int]  # the ids before its first draw
    left_out: mx.array | None = None  # those of them that mlx-lm before 0.32 does not show
    drawn: int = 0
    last: tuple[mx.array, int] | None = None  # its last step's tokens, and its index among them
    lazy: bool = False  # then it is known to have ended only once a draw has failed
    error: ts.InvalidScoresError | None = None


class Rows:
    """Calling it is the sampler of all rows."""

    def __init__(self, end_tokens: Collection[int]) -> None:
        self.all: list[Row] = []
        self._end_tokens = end_tokens
        self._step: dict[Row, mx.array | None] = {}  # each row's scores, or None past its end

    def add(
        self, generation: ts.Generation, own: list[ts.Hook], limit: int, before: list[int]
    ) -> None:
        self.all.append(Row(generation, own, limit, before))

    def process(self, row: Row, tokens: mx.array, scores: mx.array) -> mx.array:
        if row.last is None:
            row.lazy = stays_lazy(row.generation, scores)
            if row.processors and tokens.size < len(row.before):
                row.left_out = mx.array(row.before[: len(row.before) - tokens.size], tokens.dtype)
        if row.left_out is not None:
            tokens = mx.concatenate([row.left_out, tokens])
        over = row.error is not None or row.drawn >= row.limit
        if over or (not row.lazy and self._has_ended(row)):
            self._step[row] = None
        else:
            scores = self._step[row] = processors.run(row.processors, tokens, scores)
        return scores

    def __call__(self, logprobs: mx.array) -> mx.array:
        step, self._step = self._step, {}
        live = {row: scores for row, scores in step.items() if scores is not None}
        drawn = self._draw(live)
        for index, row in enumerate(live):
            row.drawn, row.last = row.drawn + 1, (drawn, index)
        if len(live) == len(step):
            return drawn
        # An end token makes the generator drop a row that has failed.
        tokens = mx.full((len(step),), min(self._end_tokens, default=0), mx.uint32)
        if live:
            tokens[mx.array([index for index, row in enumerate(step) if row in live])] = drawn
        return tokens

    def _draw(self, live: dict[Row, mx.array]) -> mx.array:
        """The tokens of these rows. Those that fail are taken out of `live`."""
        while rows := list(live):
            try:
                return ts.step([row.generation for row in rows], mx.concatenate([*live.values()]))
            except ts.InvalidScoresError as error:
                if not error.rows:
                    raise
                for row in (rows[index] for index in error.rows):
                    row.error = None if self._has_ended(row) else error
                    del live[row]
        return mx.array([], mx.uint32)

    def _has_ended(self, row: Row) -> bool:
        if row.last is None:
            return False
        tokens, index = row.last
        return memoryview(tokens)[index] in self._end_tokens
