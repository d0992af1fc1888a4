"""A request's position, from the ids that mlx-lm shows a logits processor.

What mlx-lm shows ends in the output so far, but how much of the prompt comes first depends on the
loop: a cached prefix is left out, and with a draft model all but the last token. So the position
is the growth since the first call. It comes from shapes, which leaves lazy tokens lazy.
"""

from collections.abc import Sequence

import mlx.core as mx

ONE_REQUEST = (
    "a pair from generation_kwargs serves one sequence of one request: call generation_kwargs "
    "again for each, or use tokensampler.mlx_lm.batch_generate"
)


class History:
    """Follows a request's calls. `first` is what the first one showed of the ids `before`."""

    def __init__(self, first: mx.array, before: Sequence[int]) -> None:
        self.position = 0  # how many tokens have come since the first call
        self.shown = first
        self._first = first
        self._first_size: int = first.size
        missing = before[: max(len(before) - first.size, 0)]
        self._left_out = mx.array(missing, first.dtype) if missing else None
        self._starts = 1  # how many calls were at position 0
        self._one_at_a_time = False

    def see(self, tokens: mx.array, drawn: mx.array) -> bool:
        """Move past these ids [n], and tell if they rewind. `drawn` is the last call's token."""
        position = expected = self.position + 1
        if tokens.size != self._first_size + expected:
            if self._one_at_a_time or (self.position == 0 and self._shows_only(tokens, drawn)):
                self._one_at_a_time = True
                tokens = mx.concatenate([self.shown, tokens])
            else:
                position = tokens.size - self._first_size
                self._check_rewind(tokens, position)
        self.position, self.shown = position, tokens
        return position != expected

    def whole(self) -> mx.array:
        """The prompt and the output so far."""
        if self._left_out is None:
            return self.shown
        return mx.concatenate([self._left_out, self.shown])

    def _shows_only(self, tokens: mx.array, drawn: mx.array) -> bool:
        """With a draft model and num_draft_tokens=0, each call shows just the token last drawn.

        With one draft token the second call shows one id too: the prompt's, to verify position 0.
        """
        return bool(
            tokens.size == self._first_size == 1
            and tokens.item() == drawn.item() != self._first.item()
        )

    def _check_rewind(self, tokens: mx.array, position: int) -> None:
        """Tell a draft's rewind, which shows one id of the prompt, from a second request."""
        size = self._first_size
        if not 0 <= position <= self.position or (
            size > 1 and not mx.array_equal(tokens[:size], self._first)
        ):
            raise ValueError(f"these tokens do not continue the earlier ones: {ONE_REQUEST}")
        self._starts += position == 0
        if size <= 1 and self._starts > 2:  # a request drafts position 0 once and verifies it once
            raise ValueError(
                f"these tokens start the text a third time: {ONE_REQUEST}. Or else "
                "num_draft_tokens=0 hides the position, as it does when the first token repeats "
                "the prompt's last: leave out draft_model, or draft 1 token or more"
            )
