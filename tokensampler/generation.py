"""One request in a generation loop: its seed, its tokens, and what its stages remember."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tokensampler.arrays import (
    Array,
    adopted,
    check_shape,
    dtype_name,
    find_framework,
    framework_of,
    to_numpy,
    tokens_like,
)
from tokensampler.backends.request import one_key
from tokensampler.engine import drafts
from tokensampler.engine.choice import stays_on_cpu
from tokensampler.engine.engine import Engine, new_request
from tokensampler.engine.explain import explain
from tokensampler.engine.handles import eagerly, is_compiling
from tokensampler.engine.masks import masks_for_rows, under_grammar
from tokensampler.engine.rows import Row, run_rows
from tokensampler.engine.text import LazyIds, Text
from tokensampler.plan import VOCABULARY_LIMIT, Outcome, Want
from tokensampler.results.draw import Draw, make_draw, want_for
from tokensampler.results.explanation import Explanation
from tokensampler.stages.settings import LENGTH, prompt_ids
from tokensampler.typing import ArrayT, Constraint, Ids, Mask, Tokenizer

if TYPE_CHECKING:
    from tokensampler.sampler import Sampler

_LONGEST_LAZY_APPEND = 16  # more ids are read at once, which costs less than slicing each out


class Generation:
    """A request that `Sampler.start` began. Each step draws at its position, and appends.

    It serves one thread at a time. A call that raises leaves its tokens as they were.
    """

    def __init__(
        self,
        sampler: "Sampler",
        engine: Engine,
        prompt: tuple[int, ...],
        seed: int | None,
        stream: int,
        grammar: Constraint | None,
    ) -> None:
        self._sampler, self._shared, self._grammar = sampler, engine, grammar
        self._engine = engine.for_request(has_grammar=grammar is not None)
        self._prompt, self._seed, self._stream = prompt, seed, stream
        self._seed_taken: list[int] = []  # shared with forks, so that the first to step decides
        self._matcher = None if grammar is None else grammar.matcher(list(prompt))
        self._text = Text(prompt)
        self._history = self._text if engine.chain.reads_history or engine.chain.hooks else None
        self._position = 0
        self._has_memory = engine.chain.memory is not None
        self._states: list[float | None] = [None]  # with memory, the state at each position

    @property
    def sampler(self) -> "Sampler":
        return self._sampler

    @property
    def prompt(self) -> list[int]:
        return list(self._prompt)

    @property
    def tokens(self) -> list[int]:
        """The ids after the prompt. Lazy ones are evaluated."""
        ids: list[int] = self._text.history().array(len(self._prompt)).tolist()
        return ids

    @property
    def position(self) -> int:
        """The position of the next step, which is the number of `tokens`."""
        return self._position

    @property
    def seed(self) -> int | None:
        """Without one, the first step takes it from the scores' framework. Until then, None."""
        return self._seed

    @property
    def stream(self) -> int:
        return self._stream

    @property
    def finished(self) -> bool:
        """Whether there is a grammar, and the tokens are a whole text of it with its end token."""
        return self._matcher is not None and self._matcher.finished

    def step(self, scores: ArrayT, *, mask: Mask | None = None) -> ArrayT:
        """Draw from scores [V] or [1, V] and append the token, which has shape [] or [1].

        Args:
            mask: an int32 grammar bitmask [ceil(V / 32)].
        """
        if type(scores) is not np.ndarray:
            if is_compiling():
                return eagerly(self.step, scores, mask=mask)
            scores = adopted(scores)
        outcome = self._run(scores, mask, None)
        self._keep(outcome.token, 0, outcome.state)
        return outcome.token if type(scores) is np.ndarray else tokens_like(outcome.token, scores)

    def draw(
        self,
        scores: ArrayT,
        *,
        mask: Mask | None = None,
        logprobs: int | None = None,
        probs: bool = False,
        model_logprob: bool = False,
    ) -> Draw[ArrayT]:
        """The same step as `step`, with what `Sampler.draw` can report about it."""
        if type(scores) is not np.ndarray and is_compiling():
            reports = {"logprobs": logprobs, "probs": probs, "model_logprob": model_logprob}
            return eagerly(self.draw, scores, mask=mask, **reports)
        scores = adopted(scores)
        outcome = self._run(scores, mask, want_for(logprobs, probs, scores))
        draw = make_draw(outcome, scores, logprobs)
        if model_logprob:
            draw.model_logprob = self._engine.model_logprob(scores, outcome.token)
        self._keep(outcome.token, 0, outcome.state)
        return draw

    def explain(
        self,
        scores: ArrayT,
        *,
        mask: Mask | None = None,
        tokenizer: Tokenizer | None = None,
        top: int = 8,
    ) -> Explanation:
        """The same step as `step`, with what each stage did. See `Sampler.explain`."""
        scores = adopted(scores)
        _check_one_row(scores)
        _, *inputs = self._row(scores, mask)
        explanation = explain(self._engine, new_request(scores, *inputs), 0, tokenizer, top)
        self._engine.watch.see(np.uint8(explanation.status))
        self._keep(np.int64(explanation.token), 0, explanation.state)
        return explanation

    def verify(
        self, draft_ids: Ids, scores: ArrayT, *, draft_scores: ArrayT | None = None
    ) -> list[int]:
        """Append the draft's tokens as far as they are accepted, and one more. Gives those ids.

        A token is accepted if it is the one that `step` would draw, so the text is what it would
        be with no draft.

        Args:
            draft_ids: k ids.
            scores: [k + 1, V]: the model's, for the position of each of them and for the next.
            draft_scores: [k, V]: those that this sampler drew the draft from, as a `fork` does.
                Tokens are then accepted by rejection sampling. More are, and the distribution is
                exact, but the text depends on the draft.
        """
        draft = prompt_ids(draft_ids, "draft_ids") or ()
        scores = drafts.positions_of("scores", scores, len(draft) + 1)
        others = None
        if draft_scores is not None:
            others = drafts.positions_of("draft_scores", draft_scores, len(draft), scores.shape[-1])
        start = self._position
        try:
            if others is None and self._engine.native and not self._matcher:
                row = self._row(scores, None)
                for token, state in drafts.matching(row, self._text, draft, scores):
                    self._keep(token, 0, state)
            else:
                self._verify_in_turn(draft, scores, others)
        except BaseException:
            self.rewind(self._position - start)
            raise
        ids: list[int] = self._text.history().array(len(self._prompt) + start).tolist()
        return ids

    def append(self, ids: int | Ids) -> None:
        """Take these ids as the next tokens. A stage's memory stays as it is."""
        if ids is None:
            raise TypeError("ids must be a token id or a sequence of them, but is None")
        framework, array = find_framework(ids), _as_array(ids)
        is_lazy = (
            framework
            and framework.is_lazy(ids)
            and not stays_on_cpu(self._engine.backend, framework)
        )
        if is_lazy and not self._matcher and _are_few_ids(array):
            count, lazy = math.prod(array.shape), LazyIds(ids)
            for place in range(count):
                self._text.append_lazy(lazy, place)
        else:
            known = prompt_ids([array.item()] if array.shape == () else ids, "ids") or ()
            if self._matcher:
                self._matcher.append(list(known))
            self._text.history().extend(known)
            count = len(known)
        self._position += count
        if self._has_memory:
            self._states += self._states[-1:] * count

    def rewind(self, count: int) -> None:
        """Take back the last tokens, with all that the stages and the grammar made of them.

        A hook that keeps state of its own has to notice that its `tokens` have become fewer.
        """
        if type(count) is not int or count < 0:
            count = LENGTH.check("count", count)
        if not isinstance(count, int) or count > self._position:
            raise ValueError(
                f"rewind can take back the {self._position} tokens after the prompt, "
                f"but count is {count}"
            )
        if self._matcher:
            self._matcher.rewind(count)
        self._position -= count
        self._text.truncate(len(self._prompt) + self._position)
        del self._states[self._position + 1 :]

    def fork(self, *, seed: int | None = None, stream: int | None = None) -> "Generation":
        """A copy that goes on by itself: with the same tokens, or others for another stream."""
        self._refuse_to_copy_hooks("forked")
        seed = self._seed if seed is None else one_key("seed", seed)
        stream = self._stream if stream is None else one_key("stream", stream)
        other = Generation(self._sampler, self._shared, (), seed, stream, None)
        other._prompt, other._position = self._prompt, self._position
        other._states, other._seed_taken = self._states.copy(), self._seed_taken
        other._text.copy_from(self._text)
        if self._matcher:
            other._grammar, other._matcher = self._grammar, self._matcher.copy()
            other._engine = self._shared.for_request(has_grammar=True)
        return other

    __copy__ = fork

    def __repr__(self) -> str:
        place = f"position {self._position}, seed {self._seed}, stream {self._stream}"
        return f"<Generation at {place}, of {self._sampler!r}>"

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_to_copy_hooks("pickled")
        names = "sampler", "prompt", "seed", "stream", "tokens"
        saved = {name: getattr(self, name) for name in names}
        return saved | {"grammar": self._grammar, "states": self._states}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        keywords = {name: saved[name] for name in ("seed", "stream", "grammar")}
        vars(self).update(vars(saved["sampler"].start(saved["prompt"], **keywords)))
        self.append(saved["tokens"])
        self._states = list(saved["states"])

    def _refuse_to_copy_hooks(self, verb: str) -> None:
        if self._position and self._engine.chain is not self._shared.chain:
            raise ValueError(
                f"a hook of {self._sampler!r} keeps state of its own, so this generation cannot "
                f"be {verb} after its first token"
            )

    def _row(self, scores: Array, mask: Array, number: int = 0) -> Row:
        if self._matcher:
            mask = under_grammar(self._matcher, mask, scores.shape[-1], number)
        seed = self._take_seed(scores) if self._seed is None else self._seed
        engine, history, state = self._engine, self._history, self._states[-1]
        return Row(engine, seed, self._stream, self._position, history, mask, state)

    def _take_seed(self, scores: Array) -> int:
        if not self._seed_taken:
            self._seed_taken.append(framework_of(scores).fresh_seed())
        self._seed = self._seed_taken[0]
        return self._seed

    def _run(self, scores: Array, mask: Array, want: Want | None) -> Outcome:
        shape: Sequence[int] = getattr(scores, "shape", ())
        if len(shape) != 1 and (len(shape) != 2 or shape[0] != 1):
            _check_one_row(scores)
        if self._matcher:
            mask = under_grammar(self._matcher, mask, shape[-1], 0)
        if self._seed is None:
            self._take_seed(scores)
        position = self._position
        return self._engine.run(
            scores, self._seed, self._stream, position, position, self._history, mask,
            self._states[-1], want,
        )  # fmt: skip

    def _keep(self, tokens: Array, place: int, state: Array) -> None:
        """Append the token at this place of a back end's array, with the state after it."""
        if type(tokens) is np.int64:
            token: int | None = int(tokens)
        elif type(tokens) is np.ndarray:
            token = tokens.item(place)
        else:  # a grammar has to wait for a lazy token
            tokens = tokens if type(tokens) is LazyIds else LazyIds(tokens)
            token = tokens.item(place) if self._matcher else None
        text = self._text
        if token is None:
            text.append_lazy(tokens, place)
        else:
            if self._matcher:
                self._matcher.append([token])
            (text.history() if text.pending else text.known).append(token)
        self._position += 1
        if self._has_memory:
            self._states.append(state.item(place))

    def _verify_in_turn(self, draft: Sequence[int], scores: Array, draft_scores: Array) -> None:
        draft_state = self._states[-1]
        for i in range(len(draft) + 1):
            row = scores[i : i + 1]
            if draft_scores is None or i == len(draft):
                token = to_numpy(self.step(row)).item()
            else:
                token, state, draft_state = drafts.accept_or_redraw(
                    self._row(row, None), draft[i], row, draft_scores[i : i + 1], draft_state
                )
                self._keep(np.int64(token), 0, state)
            if i == len(draft) or token != draft[i]:
                return


def step(
    generations: Sequence[Generation],
    scores: ArrayT,
    *,
    mask: Mask | Sequence[Mask | None] | None = None,
) -> ArrayT:
    """One step of each generation, in one native call: tokens [rows] for scores [rows, V].

    Each row gets the token that its generation's own `step` would. They may belong to different
    samplers. If the call raises, none of them has moved.

    Args:
        mask: an int32 bitmask for all rows or for each, or a list that holds one or None for each.
    """
    if is_compiling():
        return eagerly(step, generations, scores, mask=mask)
    is_list = type(generations) is list or isinstance(generations, Sequence)
    if not is_list or set(map(type, generations)) - {Generation}:
        raise TypeError(
            f"generations must be a list of what Sampler.start gives, but is {generations!r:.80}"
        )
    if len(set(generations)) < len(generations):
        raise ValueError("generations must hold each generation once: fork() makes another")
    scores = adopted(scores)
    framework, shape = framework_of(scores), scores.shape
    if len(shape) != 2 or shape[0] != len(generations) or not 0 < shape[1] < VOCABULARY_LIMIT:
        check_shape(shape)
        raise ValueError(
            f"scores must be [rows, V] with a row for each of the {len(generations)} generations, "
            f"but their shape is {tuple(shape)}"
        )
    if not generations:
        return tokens_like(np.empty(0, np.int64), scores)
    if len(generations) == 1 and mask is None:
        return generations[0].step(scores)
    masks = masks_for_rows(mask, len(generations), generations[0]._engine.backend == "cuda")
    rows = [each._row(scores, masks[i], i) for i, each in enumerate(generations)]
    outcome = run_rows(rows, scores, framework)
    tokens = outcome.token if type(outcome.token) is np.ndarray else LazyIds(outcome.token)
    for place, generation in enumerate(generations):
        generation._keep(tokens, place, outcome.state)
    return tokens_like(outcome.token, scores)


def _check_one_row(scores: Array) -> None:
    framework_of(scores)
    if len(scores.shape) != 1 and tuple(scores.shape[:-1]) != (1,):
        raise ValueError(
            "a generation takes the scores of one position, [V] or [1, V], but their shape is "
            f"{tuple(scores.shape)}: for several requests, use tokensampler.step"
        )


def _as_array(ids: object) -> Array:
    """Something with a shape, which is () for one id. A list is not converted."""
    return ids if hasattr(ids, "shape") else np.array(ids if isinstance(ids, int) else [])


def _are_few_ids(array: Array) -> bool:
    shape = tuple(array.shape)
    is_one_sequence = len(shape) < 2 or shape[:-1] == (1,)
    dtype = dtype_name(array)
    joins_int64 = "int" in dtype and dtype != "uint64"
    return is_one_sequence and joins_int64 and sum(shape) <= _LONGEST_LAZY_APPEND
