"""One sequence of a request: its draws inside mlx-lm's loops, and the tokens that those yield."""

import logging

import mlx.core as mx

import tokensampler as ts
from tokensampler.server import logprobs
from tokensampler.server.errors import ApiError
from tokensampler.server.jobs import Entry
from tokensampler.server.sampling import vocab_size
from tokensampler.server.text import Rules, Text

log = logging.getLogger(__name__)


class Choice:
    """mlx-lm draws ahead of what it yields, and with a draft model draws a position again.

    So the last draw at each position is kept until its token is written, and a draw that fails
    fails the request only then.
    """

    def __init__(self, generation: ts.Generation, rules: Rules, text: Text) -> None:
        self.text = text
        self._generation, self._tokenizer = generation, rules.tokenizer
        self._alternatives = rules.body.alternatives
        self._reports_sampled = rules.body.reports_sampled
        self._first_length: int | None = None
        self._drawn: dict[int, tuple[ts.Draw[mx.array], mx.array] | str] = {}
        self._has_warned = False

    def draw(self, tokens: mx.array, scores: mx.array) -> mx.array:
        """The token [1] for what a logits processor is shown. `tokens` gives only the position."""
        if self._first_length is None:
            self._first_length = tokens.size
        generation, position = self._generation, tokens.size - self._first_length
        if position < generation.position:
            generation.rewind(generation.position - position)
        if position == generation.position:  # or else an earlier draw has failed
            try:
                count = self._alternatives if self._reports_sampled else None
                draw = generation.draw(scores, logprobs=count)
            except ValueError as error:  # only a grammar raises
                self._drawn[position] = str(error)
            else:
                self._drawn[position] = draw, scores
                return draw.token
        return mx.zeros(1, mx.uint32)

    def write(self, token: int) -> None:
        """Add the next token that mlx-lm yields to the text."""
        position = self.text.count
        drawn = self._drawn.pop(position)
        if isinstance(drawn, str):
            raise ApiError(400, f"at token {position} of the answer, {drawn}", code="no_token_left")
        draw, scores = drawn
        if status := draw.status.item():
            self._report(ts.Status(status), position)
        entry: Entry | None = None
        if self._alternatives is not None and self._reports_sampled:
            entry = logprobs.of_draw(self._tokenizer, token, draw)
        elif self._alternatives is not None:
            size = vocab_size(self._tokenizer)
            entry = logprobs.of_scores(self._tokenizer, token, scores, self._alternatives, size)
        self.text.add(token, entry)

    def _report(self, status: ts.Status, position: int) -> None:
        if status & ts.Status.EMPTY:
            problem = f"no token is left to draw at token {position} of the answer"
            if status & ts.Status.NAN:
                raise ApiError(500, f"{problem}: the model's scores are NaN", code="no_token_left")
            cause = "the request's settings rule out every token that the model allows"
            raise ApiError(400, f"{problem}: {cause}", code="no_token_left")
        if not self._has_warned:
            log.warning("The scores of token %d of an answer hold NaN or +inf", position)
            self._has_warned = True
