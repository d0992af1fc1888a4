"""The logits processor and the sampler that together draw one request's tokens.

mlx-lm tells a sampler neither position nor history, and gives it log-probabilities that are
rounded to the model's dtype and over which one NaN has spread. A logits processor gets the history
and the raw scores. So ours keeps them, and the sampler draws from what it kept.
"""

import warnings
from collections import deque
from collections.abc import Iterable
from typing import Any

import mlx.core as mx

from tokensampler.arrays import Array
from tokensampler.engine.chain import Hook, apply_hook
from tokensampler.mlx_lm.history import ONE_REQUEST, History
from tokensampler.results.explanation import Explanation
from tokensampler.sampler import Sampler
from tokensampler.sequence import SequenceSampler, for_request


def generation_kwargs(
    sampler: Sampler,
    *,
    prompt: Any = None,
    seed: int | None = None,
    logits_processors: Iterable[Hook] | None = None,
) -> dict[str, Any]:
    """A fresh `sampler=` and `logits_processors=` for one request to mlx-lm.

    Given the same scores, the tokens are the same plain, streamed, with a draft model, with a
    prompt cache and in a batch. `sampler` itself is left as it is.

    Args:
        prompt: all of the prompt's token ids. With a draft model or a prompt cache mlx-lm leaves
            some out of the history, which penalties and hooks would miss.
        seed: replaces the sampler's. With neither, the request takes one from `mx.random`.
        logits_processors: run before the sampler's chain, on the whole history.
    """
    return Pair(SequenceSampler(sampler, seed=seed), prompt, logits_processors).kwargs()


class Pair:
    """`process` is the logits processor, and calling the pair is the sampler."""

    def __init__(
        self,
        sequence: SequenceSampler,
        prompt: Any = None,
        logits_processors: Iterable[Hook] | None = None,
    ) -> None:
        if isinstance(sequence.seed, list):
            raise ValueError(f"seed must be one integer for one request, but is {sequence.seed}")
        self.sequence = sequence
        self._processors = [for_request(p) for p in checked_processors(logits_processors)]
        self._history = History(prompt)
        self._scores: Array = None  # between the processor's call and the sampler's

    def __repr__(self) -> str:
        return f"<one request of {self.sequence.sampler!r}>"

    def kwargs(self) -> dict[str, Any]:
        return {"sampler": self, "logits_processors": _EndingInOurs([self.process])}

    def process(self, tokens: Array, scores: Array) -> Array:
        if self._scores is not None:
            raise ValueError(
                f"the logits processor was called twice without its sampler: {ONE_REQUEST}"
            )
        history = self._history
        if history.position < 0 and tokens.size == 1 and history.prompt is None:
            self._warn_of_missing_prompt()
        history.see(tokens)
        for processor in self._processors:
            scores = apply_hook(processor, history.whole(), scores)
        self._scores = scores
        return scores

    def __call__(self, logprobs: Array) -> Array:
        history = self._history
        if self._scores is None and history.position < 0 and logprobs.shape[:-1] == (1,):
            # After a prompt of embeddings alone, mlx-lm skips the processors for the first token.
            self.process(mx.array([], mx.uint32), logprobs)
        scores, self._scores = self._scores, None
        if scores is None:
            raise ValueError(
                "the sampler was called without its logits processor: pass both, as "
                "**generation_kwargs(sampler), and give other processors to generation_kwargs"
            )
        tokens = history.whole() if self.sequence.reads_history else None
        history.drawn = self.draw(scores, history.position, tokens)
        return history.drawn

    def draw(self, scores: Array, position: int, tokens: Array) -> Array:
        return self.sequence.draw(scores, position, tokens=tokens).token

    def _warn_of_missing_prompt(self) -> None:
        if self._processors or self.sequence.reads_history:
            warnings.warn(
                "mlx-lm shows one token of the prompt, as it does with a draft model, so penalties "
                "and hooks may miss the rest: pass generation_kwargs(sampler, prompt=ids)",
                stacklevel=2,
            )


class ExplainingPair(Pair):
    """Also queues an explanation of each draw: mlx-lm draws a token ahead of what it yields."""

    def __init__(self, sequence: SequenceSampler, tokenizer: Any) -> None:
        super().__init__(sequence)
        self.explanations: deque[Explanation] = deque()
        self._tokenizer = tokenizer

    def draw(self, scores: Array, position: int, tokens: Array) -> Array:
        arguments = self.sequence.arguments(scores, position)
        self.explanations.append(
            self.sequence.sampler.explain(
                scores, tokens=tokens, tokenizer=self._tokenizer, **arguments
            )
        )
        return super().draw(scores, position, tokens)


def checked_processors(processors: Iterable[Hook] | None) -> list[Hook]:
    given = list(processors) if isinstance(processors, Iterable) else processors
    if given is not None and not (isinstance(given, list) and all(map(callable, given))):
        raise TypeError(
            "logits_processors must be a list of callables (tokens, scores) -> scores, "
            f"but is {processors!r}"
        )
    return given or []


class _EndingInOurs(list[Hook]):
    """What is added goes before our processor: after it, it would have no effect on the draw."""

    def append(self, processor: Hook) -> None:
        self.insert(-1, processor)

    def extend(self, processors: Iterable[Hook]) -> None:
        self[-1:-1] = processors

    def __add__(self, processors: Any) -> Any:
        return _EndingInOurs([*self[:-1], *processors, self[-1]])

    def __iadd__(self, processors: Any) -> Any:
        self.extend(processors)
        return self
