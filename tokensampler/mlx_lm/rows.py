"""The prompts of a batch inside mlx-lm's BatchGenerator, drawn together at each step.

The generator calls each row's logits processors in the order of the rows, and then, if the rows
share a sampler, calls that once. So each row's processor reports to the shared sampler.
"""

from collections.abc import Sequence

import mlx.core as mx

import tokensampler as ts
from tokensampler.mlx_lm import processors


class Rows:
    """Calling it is the sampler of all rows."""

    def __init__(self, generations: Sequence[ts.Generation], own: Sequence[list[ts.Hook]]) -> None:
        self._generations = generations
        self._processors = own
        self._waiting: dict[int, mx.array] = {}  # the scores of this step's prompts, in row order

    def processor(self, prompt: int) -> ts.Hook:
        def process(tokens: mx.array, scores: mx.array) -> mx.array:
            scores = self._waiting[prompt] = processors.run(
                self._processors[prompt], tokens, scores
            )
            return scores

        return process

    def __call__(self, logprobs: mx.array) -> mx.array:
        waiting, self._waiting = self._waiting, {}
        generations = [self._generations[prompt] for prompt in waiting]
        return ts.step(generations, mx.concatenate(list(waiting.values())))
