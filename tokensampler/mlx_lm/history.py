"""A request's position and whole history, from the ids that mlx-lm shows a logits processor.

What mlx-lm shows ends in the output so far, but how much of the prompt comes first depends on the
loop: a cached prefix is left out, and with a draft model all but the last token. So the position
is the growth since the first call. It comes from shapes, which leaves lazy tokens lazy.
"""

from typing import Any

import mlx.core as mx

from tokensampler.arrays import Array
from tokensampler.stages.settings import prompt_ids

ONE_REQUEST = (
    "a pair from generation_kwargs serves one sequence of one request: call generation_kwargs "
    "again for each, or use tokensampler.mlx_lm.batch_generate"
)


class History:
    """Follows the calls of one request. `prompt` is all of its prompt's ids, or None."""

    def __init__(self, prompt: Any) -> None:
        self.prompt = prompt_ids(prompt)
        self.position = -1
        self.drawn: Array = None  # the token of the last call
        self._first: Array = None  # what the first call showed of the prompt
        self._left_out: Array = None  # the ids before those
        self._shown: Array = None
        self._last_token_only = False
        self._undecided = False
        self._starts = 0  # how many calls were at position 0

    def see(self, tokens: Array) -> None:
        """Move to the position that follows these ids [n]."""
        if tokens.ndim != 1:
            raise ValueError(f"tokens must have shape [n], but have {tokens.shape}: {ONE_REQUEST}")
        if self._first is None:
            self._start(tokens)
        elif self._shows_last_token_only(tokens):
            tokens = mx.concatenate([self._shown, tokens])
        position = tokens.size - self._first.size
        self._starts += position == 0
        if not 0 <= position <= self.position + 1 or (
            position <= self.position and self._has_another_prompt(tokens)
        ):
            raise ValueError(f"these tokens do not continue the earlier ones: {ONE_REQUEST}")
        self.position, self._shown = position, tokens

    def whole(self) -> Array:
        """The prompt and the output so far."""
        if self._left_out is None:
            return self._shown
        return mx.concatenate([self._left_out, self._shown])

    def _start(self, tokens: Array) -> None:
        if self.prompt is not None:
            missing = len(self.prompt) - tokens.size
            if missing < 0 or list(self.prompt[missing:]) != tokens.tolist():
                raise ValueError(
                    f"prompt must be all of the prompt's ids, but its {len(self.prompt)} ids do "
                    f"not end in the {tokens.size} that mlx-lm shows: encode the text once, and "
                    "give both the same ids"
                )
            if missing:
                self._left_out = mx.array(self.prompt[:missing], tokens.dtype)
        self._first = tokens

    def _has_another_prompt(self, tokens: Array) -> bool:
        """Tell a second request from a draft's rewind, which shows one id of the prompt."""
        first = self._first
        if first.size <= 1:
            return self._starts > 2  # one request drafts position 0 once, and verifies it once
        return not mx.array_equal(tokens[: first.size], first)

    def _shows_last_token_only(self, tokens: Array) -> bool:
        """With a draft model and num_draft_tokens=0, each call shows just the token last drawn.

        With one draft token the second call shows one id too: the prompt's, to verify position 0.
        Only its value tells the two apart. If the first token repeats the prompt's last, not even
        that does, and the third call shows whether the guess of a rewind was wrong.
        """
        if (
            not self._last_token_only
            and self.position == 0
            and tokens.size == self._first.size == 1
        ):
            token, first, drawn = tokens.item(), self._first.item(), self.drawn.item()
            if token == drawn and self._undecided:
                raise ValueError(
                    "num_draft_tokens=0 hides the position from the sampler when the first token "
                    "repeats the prompt's last: leave out draft_model, or draft 1 token or more"
                )
            self._last_token_only = token == drawn != first
            self._undecided = token == drawn == first
        elif self.position > 0:
            self._undecided = False
        return self._last_token_only
