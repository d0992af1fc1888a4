"""The draws of one `generate` call, each put in the form that makes transformers pick it."""

import math
from typing import Any

import numpy as np
import torch

from tokensampler.arrays import framework_of, to_numpy
from tokensampler.backends.request import Request
from tokensampler.plan import Outcome, Want
from tokensampler.sequence import SequenceSampler

_LEAST_DOUBT = 1e-30  # what a draft that is certain leaves to the other tokens


class Steps:
    """A step's position is the length of its ids less the prompt's, so rewinds need no care.

    Args:
        mask: the prompt's attention mask, or None.
        copies: how many consecutive rows come from each prompt.
        record: keep each step's log-probabilities in `logprobs`, by position.
    """

    def __init__(
        self,
        run: SequenceSampler,
        prompt: Any,
        mask: Any = None,
        copies: int = 1,
        record: bool = False,
    ) -> None:
        self._run, self._record = run, record
        rows, self._start = prompt.shape
        # With embeddings for a prompt, the mask covers them and there are no ids to hide.
        padded = mask is not None and mask.shape == prompt.shape
        self._padding = to_numpy(mask) == 0 if padded else None
        # Per-row settings line up with the first axis, so those for each prompt need their own.
        per_prompt = any(plan.shape == (rows // copies,) for plan in run.sampler._chain.plans)
        self._rows = (rows // copies, copies) if copies > 1 and per_prompt else (rows,)
        if isinstance(run.seed, list):
            run.seed = np.array(run.seed, np.uint64).reshape(self._rows)
        if isinstance(run.stream, list):
            run.stream = np.array(run.stream, np.uint64).reshape(self._rows)
        self.logprobs: dict[int, Any] = {}

    def choose(self, input_ids: Any, scores: Any) -> Any:
        """0 at the token drawn, and -inf elsewhere."""
        outcome = self._draw(input_ids, scores, Want(mass=self._record, weights=self._record))
        if self._record:
            with np.errstate(divide="ignore"):
                logprobs = np.log(outcome.weights / outcome.mass[..., None]).astype(np.float32)
            position = input_ids.shape[1] - self._start
            self.logprobs[position] = _column(logprobs, scores).reshape(scores.shape)
        return torch.full_like(scores, -math.inf).scatter_(1, _column(outcome.token, scores), 0.0)

    def propose(self, input_ids: Any, scores: Any) -> Any:
        """Scores with the token drawn on top at its own probability: an assistant model stops
        drafting when that falls below its threshold."""
        outcome = self._draw(input_ids, scores, Want(mass=True))
        chance = outcome.weight / outcome.mass
        others = np.log(np.maximum(1 - chance, _LEAST_DOUBT) / scores.shape[1])
        top = np.maximum(np.log(chance), others + 1)
        others, top = (_column(x.astype(np.float32), scores).to(scores) for x in (others, top))
        return others.expand_as(scores).scatter(1, _column(outcome.token, scores), top)

    def _draw(self, input_ids: Any, scores: Any, want: Want) -> Outcome:
        # Not Sampler.draw and then .probs, which would call each hook twice at one position.
        position = input_ids.shape[1] - self._start
        request = Request(
            scores.reshape(*self._rows, scores.shape[1]),
            framework_of(scores),
            tokens=self._history(input_ids) if self._run.reads_history else None,
            **self._run.arguments(scores, position),
        )
        outcome = self._run.sampler._run(request, want)
        self._run.remember(position, outcome.state)
        return outcome

    def _history(self, input_ids: Any) -> Any:
        ids = to_numpy(input_ids).astype(np.int64)
        if self._padding is not None:
            ids[:, : self._start][self._padding] = -1
        return ids.reshape(*self._rows, ids.shape[1])


def _column(values: Any, like: Any) -> Any:
    return torch.from_numpy(values.reshape(-1, 1)).to(like.device)
