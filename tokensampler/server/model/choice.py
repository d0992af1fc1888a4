"""One sequence of a request: its draws inside mlx-lm's loops, and the tokens that those yield."""

import logging

import tokensampler as ts
from tokensampler.controls.spelling import spelling_of
from tokensampler.mlx_lm.bridge import Bridge, Lane, on_host
from tokensampler.server.errors import ApiError, as_api_error
from tokensampler.server.jobs import Logprob
from tokensampler.server.model import logprobs
from tokensampler.server.model.rules import Rules
from tokensampler.server.model.text import ChoiceText
from tokensampler.settings import vocab_size

log = logging.getLogger(__name__)


class ChoiceLane(Lane):
    """mlx-lm draws ahead of what it yields, and a draft model draws tokens that are never written.

    So a draw that fails fails the request only when its token is written.
    """

    def __init__(
        self, bridge: Bridge, generation: ts.Generation, rules: Rules, text: ChoiceText
    ) -> None:
        self._alternatives = rules.body.alternatives
        sampled = self._alternatives if rules.body.reports_sampled else None
        super().__init__(bridge, generation, limit=rules.limit, logprobs=sampled)
        self.text = text
        if self._alternatives is not None:
            self._spelling, self._size = spelling_of(rules.tokenizer), vocab_size(rules.tokenizer)
        self._has_warned = False

    def write(self, token: int) -> None:
        """Add the next token that mlx-lm yields to the text."""
        position = self.text.count
        drawn = self.draws.pop(position)
        if isinstance(error := drawn.error, ValueError):  # a grammar or a control has no way on
            raise ApiError(400, f"at token {position} of the answer, {error}", code="no_token_left")
        if error is not None:
            log.error("A draw failed", exc_info=error)
            raise as_api_error(error)
        if status := int(on_host(drawn.batch.status, drawn.row)):
            self._report(ts.Status(status), position)
        entry: Logprob | None = None
        if self.logprobs is not None:
            entry = logprobs.of_draw(self._spelling, token, drawn, self.logprobs)
        elif (count := self._alternatives) is not None:
            entry = logprobs.of_scores(self._spelling, token, drawn.scores, count, self._size)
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
