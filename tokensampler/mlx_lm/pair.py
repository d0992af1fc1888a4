"""The logits processor and the sampler of one request, in a loop that is the user's.

Unlike a lane in one of our own loops, a pair has to check how it is called, and can report an
error only by raising it from inside the loop.
"""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TypedDict

import mlx.core as mx

from tokensampler import Generation, Hook, Sampler, ThinkingBudget
from tokensampler.mlx_lm import processors
from tokensampler.mlx_lm.bridge import Bridge, Lane, draw_together
from tokensampler.typing import Constraint, Ids

_ONE_REQUEST = (
    "a pair from generation_kwargs serves one sequence of one request: call generation_kwargs "
    "again for each, or use tokensampler.mlx_lm.batch_generate"
)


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
    prompt cache and in a batch. `sampler` itself is left as it is. `kwargs["sampler"].looped`
    tells afterwards whether a `RepetitionLimit` ended the text.

    Args:
        prompt: all of the prompt's token ids. With a draft model, with a prompt cache and before
            0.32, mlx-lm leaves some out of the history, which penalties and controls would miss.
        seed: replaces the sampler's. With neither, the request takes one from `mx.random`, and
            `kwargs["sampler"].seed` then tells it.
        stream: which of the seed's independent samples to draw.
        generated: the ids written so far, to resume. Give mlx-lm the prompt followed by these.
        grammar: a `tokensampler.grammar.Grammar`. `kwargs["sampler"].finished` then tells a
            complete text from one that max_tokens cut short.
        logits_processors: run before the sampler's chain, on the whole history.
    """
    own = processors.for_request(logits_processors)
    start = functools.partial(require_sampler(sampler).start, seed=seed, stream=stream)
    pair = Pair(start, prompt, generated, grammar, own)
    return {"sampler": pair, "logits_processors": processors.EndingInOurs([pair.process])}


class Pair(Lane):
    """A lane on a bridge of its own. `process` is the processor, and the object is the sampler."""

    def __init__(
        self,
        start: Callable[..., Generation],
        prompt: Ids | None,
        generated: Ids | None,
        grammar: Constraint | None,
        own_processors: Sequence[Hook],
    ) -> None:
        self._start, self._grammar, self._has_prompt = start, grammar, prompt is not None
        if prompt is None and generated is not None:
            # Only the prompt tells whether `generated` is a thought, so `_begin` adds the grammar.
            grammar = None
        super().__init__(
            Bridge(), start(prompt, generated=generated, grammar=grammar), own_processors
        )
        sampler = self.generation.sampler
        has_budget = any(isinstance(stage, ThinkingBudget) for stage in sampler.stages)
        self._has_controls = self._grammar is not None or bool(sampler.controls) or has_budget
        self._follows_text = sampler.needs_history or self._has_controls
        self._on_gpu = self._stays_behind = self._one_at_a_time = False
        self._token: mx.array | None = None  # the last one drawn, unless a rewind has come since
        self._starts = 1  # how many calls were at position 0
        self._end_of_round = -1  # the position of the last draw before a draft loop yields

    def __repr__(self) -> str:
        return f"<one request of {self.generation.sampler!r}>"

    @property
    def seed(self) -> int | None:
        """The request's seed. An unseeded one has none until its first token."""
        return self.generation.seed

    @property
    def finished(self) -> bool:
        """Whether the grammar's text is complete."""
        return self.generation.finished

    @property
    def looped(self) -> tuple[str, ...]:
        """The phases, "thinking" and "answer", that a `RepetitionLimit` has ended."""
        return self.generation.looped

    def process(self, tokens: mx.array, scores: mx.array) -> mx.array:
        if self._bridge.scores:
            raise ValueError(
                f"the logits processor was called twice without its sampler: {_ONE_REQUEST}"
            )
        if tokens.ndim != 1:
            raise ValueError(f"tokens must have shape [n], but have {tokens.shape}: {_ONE_REQUEST}")
        if self.position < 0:
            self._begin(tokens, scores)
        elif tokens.size != self._first_size + self.position + 1:
            tokens = self._out_of_turn(tokens)
        if self._stays_behind and self._follows_text:
            # A GPU works in order, so ids queued before the scores can be read without them.
            mx.async_eval(tokens)
        self._shown = tokens
        return Lane.process(self, tokens, scores)

    def __call__(self, logprobs: mx.array) -> mx.array:
        if self.position < 0 and logprobs.shape[:-1] == (1,):
            # After a prompt of embeddings alone, mlx-lm skips the processors for the first token.
            self.process(mx.array([], mx.uint32), logprobs)
        scores = self._bridge.scores.pop(self, None)
        if scores is None:
            raise ValueError(
                "the sampler was called without its logits processor: pass both, as "
                "**generation_kwargs(sampler), and give other processors to generation_kwargs"
            )
        if self._stays_behind:
            mx.async_eval(scores)  # the GPU has this to do while the last draw is read
            mx.eval(self._shown if self._follows_text else ())
            self._raise_failure()
        if self._follows_text and self.position:
            self._take_written(scores)
        if self._has_controls and self.generation.finished:
            # mlx-lm asks for one token past the end. A ban on repeats could leave none to draw
            # there, so repeat the end token.
            end = self.generation.tokens[-1:]
            self.generation.append(end)
            self._token = mx.array(end, mx.uint32)
        elif self._stays_behind:
            self._token = draw_together({self: scores})
            if self.position == self._end_of_round or self._one_at_a_time:
                self._raise_failure()  # the loop will wait for this token, and then write it
        else:
            self._token = self.generation.step(scores)  # waits no more, and costs less than a batch
        return self._token

    def _raise_failure(self) -> None:
        if self.draws and (error := self.draws.popitem()[1].error):
            raise error

    def _take_written(self, scores: mx.array) -> None:
        """A loop may write a token other than ours, as mlx-vlm does to end a model's thinking."""
        start = self._resumed_at + self.position - 1
        if self._on_gpu and not self._stays_behind:
            # Comparing it with our token would wait for the GPU, so take it unread.
            self.generation.follow(self._shown[-1:], start=start)
            return
        mx.eval(self._shown, () if self._on_gpu else scores)  # for the CPU, one wait for both
        written = memoryview(self._shown)[-1]
        if self._token is None or written != self._token.item():
            self.generation.follow([written], start=start)

    def _begin(self, tokens: mx.array, scores: mx.array) -> None:
        sampler, generated = self.generation.sampler, self.generation.tokens
        if self._has_prompt:
            before = [*self.generation.prompt, *generated]
            if tokens.size > len(before) or not _end_alike(before, tokens):
                raise ValueError(
                    f"prompt must be all of the prompt's ids, but its {len(before)} ids "
                    f"{'(with generated) ' if generated else ''}do not end in the {tokens.size} "
                    "that mlx-lm shows: encode the text once, and give both the same ids"
                )
        elif not _end_alike(generated, tokens):
            raise ValueError("to resume, give mlx-lm the prompt followed by the generated ids")
        else:
            thinks = getattr(self._grammar, "thinking", None)
            if tokens.size == 1 and (sampler.needs_history or self._processors or thinks):
                warnings.warn(
                    "mlx-lm shows one token of the prompt, as it does with a draft model and "
                    "before 0.32, so penalties, controls and hooks may miss the rest: pass "
                    "generation_kwargs(sampler, prompt=ids)",
                    stacklevel=3,
                )
            if self._follows_text:
                prompt = tokens[: max(tokens.size - len(generated), 0)]
                self.generation = self._start(prompt, generated=generated, grammar=self._grammar)
        self._first = tokens
        if tokens.size == 1:  # this may be a draft loop with no draft tokens
            self._end_of_round = 0
        self._on_gpu = sampler.backend_for(scores).name not in ("cpu", "reference")
        # A control needs each token on the host, and raising needs each status.
        self._stays_behind = self._on_gpu and (self._has_controls or sampler.on_invalid == "raise")

    def _out_of_turn(self, tokens: mx.array) -> mx.array:
        """The ids so far, from a call that is not at the next position, as a draft model makes."""
        size = self._first_size
        # With num_draft_tokens=0, each call shows just the token last drawn. With one draft token
        # the second call shows one id too: the prompt's, to verify position 0.
        if self.position == 0 and tokens.size == size == 1 and self._token is not None:
            self._one_at_a_time = self._first.item() != tokens.item() == self._token.item()
        if self._one_at_a_time:
            return mx.concatenate([self._shown, tokens])
        position = tokens.size - size
        if not 0 <= position <= self.position or (
            size > 1 and not mx.array_equal(tokens[:size], self._first)
        ):
            raise ValueError(f"these tokens do not continue the earlier ones: {_ONE_REQUEST}")
        self._starts += position == 0
        if size <= 1 and self._starts > 2:  # a request drafts position 0 once and verifies it once
            raise ValueError(
                f"these tokens start the text a third time: {_ONE_REQUEST}. Or else "
                "num_draft_tokens=0 hides the position, as it does when the first token repeats "
                "the prompt's last: leave out draft_model, or draft 1 token or more"
            )
        self._end_of_round, self._token = self.position + 1, None
        return tokens


def _end_alike(ids: list[int], shown: mx.array) -> bool:
    """Whether the shorter of the two is the end of the longer."""
    count = min(len(ids), shown.size)
    return count == 0 or ids[-count:] == shown[-count:].tolist()


def require_sampler(sampler: object) -> Sampler:
    if not isinstance(sampler, Sampler):
        raise TypeError(f"sampler must be a tokensampler.Sampler, but is {sampler!r:.60}")
    return sampler
