"""The logits processor and the sampler that together draw one request's tokens.

mlx-lm tells a sampler neither position nor history, and gives it log-probabilities that are
rounded to the model's dtype and over which one NaN has spread. A logits processor gets the history
and the raw scores. So ours keeps them, and the sampler draws from what it kept.
"""

import functools
import warnings
from collections.abc import Iterable
from typing import TypedDict

import mlx.core as mx

from tokensampler import Generation, Hook, Sampler
from tokensampler.mlx_lm import processors
from tokensampler.mlx_lm.history import ONE_REQUEST, History
from tokensampler.typing import Constraint, Ids


class GenerationKwargs(TypedDict):
    sampler: "Pair"
    logits_processors: list[Hook]


def generation_kwargs(
    sampler: Sampler,
    *,
    prompt: Ids | None = None,
    seed: int | None = None,
    stream: int = 0,
    generated: Ids | None = None,
    grammar: Constraint | None = None,
    logits_processors: Iterable[Hook] | None = None,
) -> GenerationKwargs:
    """A fresh `sampler=` and `logits_processors=` for one request to mlx-lm.

    Given the same scores, the tokens are the same plain, streamed, with a draft model, with a
    prompt cache and in a batch. `sampler` itself is left as it is.

    Args:
        prompt: all of the prompt's token ids. With a draft model, with a prompt cache and before
            0.32, mlx-lm leaves some out of the history, which penalties and hooks would miss.
        seed: replaces the sampler's. With neither, the request takes one from `mx.random`, and
            `kwargs["sampler"].seed` then tells it.
        stream: which of the seed's independent samples to draw.
        generated: the ids written so far, to resume. Give mlx-lm the prompt followed by these.
        grammar: a `tokensampler.grammar.Grammar`. `kwargs["sampler"].finished` then tells a
            complete text from one that max_tokens cut short.
        logits_processors: run before the sampler's chain, on the whole history.
    """
    return Pair(
        sampler,
        prompt,
        seed=seed,
        stream=stream,
        generated=generated,
        grammar=grammar,
        logits_processors=logits_processors,
    ).kwargs()


class Pair:
    """`process` is the logits processor, and calling the pair is the sampler."""

    def __init__(
        self,
        sampler: Sampler,
        prompt: Ids | None = None,
        *,
        seed: int | None = None,
        stream: int = 0,
        generated: Ids | None = None,
        grammar: Constraint | None = None,
        logits_processors: Iterable[Hook] | None = None,
    ) -> None:
        self._sampler = require_sampler(sampler)
        self._start = functools.partial(sampler.start, seed=seed, stream=stream, grammar=grammar)
        self._grammar = grammar
        # Without the prompt, a grammar cannot yet tell whether the generated ids are thinking.
        waits = prompt is None and generated is not None
        self.generation = self._start(
            prompt, generated=generated, grammar=None if waits else grammar
        )
        self._resumed_at = self.generation.position
        self._has_prompt = prompt is not None
        self._follows_text = sampler.needs_history or grammar is not None
        self._processors = processors.for_request(logits_processors)
        self._history: History | None = None
        self._scores: mx.array | None = None  # between the processor's call and the sampler's
        self._drawn: mx.array | None = None
        self._lazy = False
        self._written: list[int] = []  # the output, if the text is followed on the CPU

    def __repr__(self) -> str:
        return f"<one request of {self._sampler!r}>"

    @property
    def seed(self) -> int | None:
        """The request's seed. An unseeded one has none until its first token."""
        return self.generation.seed

    @property
    def finished(self) -> bool:
        """Whether the grammar's text is complete."""
        return self.generation.finished

    def kwargs(self) -> GenerationKwargs:
        return {"sampler": self, "logits_processors": processors.EndingInOurs([self.process])}

    def process(self, tokens: mx.array, scores: mx.array) -> mx.array:
        if self._scores is not None:
            raise ValueError(
                f"the logits processor was called twice without its sampler: {ONE_REQUEST}"
            )
        if tokens.ndim != 1:
            raise ValueError(f"tokens must have shape [n], but have {tokens.shape}: {ONE_REQUEST}")
        if self._history is None:
            self._history = self._begin(tokens, scores)
        elif self._history.see(tokens, self._drawn):
            kept = self._history.position
            self.generation.rewind(self.generation.position - self._resumed_at - kept)
            del self._written[kept:]
        if self._processors:
            scores = processors.run(self._processors, self._history.whole(), scores)
        self._scores = scores
        return scores

    def __call__(self, logprobs: mx.array) -> mx.array:
        if self._history is None and logprobs.shape[:-1] == (1,):
            # After a prompt of embeddings alone, mlx-lm skips the processors for the first token.
            self.process(mx.array([], mx.uint32), logprobs)
        history, scores, self._scores = self._history, self._scores, None
        if history is None or scores is None:
            raise ValueError(
                "the sampler was called without its logits processor: pass both, as "
                "**generation_kwargs(sampler), and give other processors to generation_kwargs"
            )
        # A loop may write a token other than ours, as mlx-vlm does to end a model's thinking.
        if self._written:
            mx.eval(history.shown, scores)  # one wait for both
            if (last := memoryview(history.shown)[-1]) != self._written[-1]:
                self._written[-1] = last
                self._replace_last(last)
        elif self._follows_text and history.position:
            self._replace_last(history.shown[-1:])  # comparing them would wait for the GPU
        if self._grammar is not None and self.generation.finished:
            # mlx-lm asks past the end, where a ban on repeats could leave nothing to draw.
            end = self._written[-1] if self._written else self.generation.tokens[-1]
            self.generation.append(end)
            token = self._drawn = mx.array([end], mx.uint32)
        else:
            token = self._drawn = self.draw(scores)
        if self._follows_text and not self._lazy:
            self._written.append(token.item())
        return token

    def draw(self, scores: mx.array) -> mx.array:
        """Move `self.generation` on by one token. A subclass can ask it for more than the id."""
        return self.generation.step(scores)

    def _begin(self, tokens: mx.array, scores: mx.array) -> History:
        generation = self.generation
        self._lazy = self._grammar is None and stays_lazy(generation, scores)
        generated = generation.tokens
        if self._has_prompt:
            before = [*generation.prompt, *generated]
            if tokens.size > len(before) or not _end_alike(before, tokens):
                raise ValueError(
                    f"prompt must be all of the prompt's ids, but its {len(before)} ids "
                    f"{'(with generated) ' if generated else ''}do not end in the {tokens.size} "
                    "that mlx-lm shows: encode the text once, and give both the same ids"
                )
            return History(tokens, before)
        if not _end_alike(generated, tokens):
            raise ValueError("to resume, give mlx-lm the prompt followed by the generated ids")
        thinks = getattr(self._grammar, "thinking", None)
        if tokens.size == 1 and (self._sampler.needs_history or self._processors or thinks):
            warnings.warn(
                "mlx-lm shows one token of the prompt, as it does with a draft model and before "
                "0.32, so penalties and hooks may miss the rest: pass "
                "generation_kwargs(sampler, prompt=ids)",
                stacklevel=3,
            )
        if self._follows_text:
            prompt = tokens[: max(tokens.size - len(generated), 0)]
            self.generation = self._start(prompt, generated=generated or None)
        return History(tokens, generated)

    def _replace_last(self, token: int | mx.array) -> None:
        self.generation.rewind(1)
        self.generation.append(token)


def _end_alike(ids: list[int], shown: mx.array) -> bool:
    """Whether the shorter of the two is the end of the longer."""
    count = min(len(ids), shown.size)
    return count == 0 or ids[-count:] == shown[-count:].tolist()


def require_sampler(sampler: object) -> Sampler:
    if not isinstance(sampler, Sampler):
        raise TypeError(f"sampler must be a tokensampler.Sampler, but is {sampler!r:.60}")
    return sampler


def stays_lazy(generation: Generation, scores: mx.array) -> bool:
    """Whether its tokens stay on the GPU, so that reading one would make the loop wait."""
    return generation.sampler.backend_for(scores).name not in ("cpu", "reference")
