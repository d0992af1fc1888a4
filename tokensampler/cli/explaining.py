"""The pair behind `tokensampler generate --explain`."""

from collections import deque

import mlx.core as mx
from mlx_lm.tokenizer_utils import TokenizerWrapper

from tokensampler import Explanation, Sampler
from tokensampler.mlx_lm.pair import Pair
from tokensampler.typing import Constraint


class ExplainingPair(Pair):
    """Draws each token by explaining it. They queue, as mlx-lm draws ahead of what it yields."""

    def __init__(
        self,
        sampler: Sampler,
        prompt: list[int],
        grammar: Constraint | None,
        tokenizer: TokenizerWrapper,
    ) -> None:
        super().__init__(sampler, prompt, grammar=grammar)
        self.explanations: deque[Explanation] = deque()
        self._tokenizer = tokenizer

    def draw(self, scores: mx.array) -> mx.array:
        explanation = self.generation.explain(scores, tokenizer=self._tokenizer)
        self.explanations.append(explanation)
        return mx.array([explanation.token], mx.uint32)
