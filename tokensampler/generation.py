"""One request in a generation loop: its seed, its tokens, and what its stages remember."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tokensampler.arrays import (
    Array,
    Framework,
    adopted,
    checked_framework,
    dtype_name,
    find_framework,
    part_of,
    to_numpy,
)
from tokensampler.backends.request import Request, one_key
from tokensampler.backends.text import LazyIds
from tokensampler.engine import drafts
from tokensampler.engine.choice import stays_on_cpu
from tokensampler.engine.engine import Engine, plain_logprob
from tokensampler.engine.explain import explain
from tokensampler.engine.handles import eagerly, is_compiling
from tokensampler.engine.track import Track
from tokensampler.results.draw import Draw, make_draw, want_for
from tokensampler.results.explanation import Explanation
from tokensampler.stages.settings import LENGTH, prompt_ids
from tokensampler.typing import ArrayT, Constraint, Ids, Mask, Tokenizer

if TYPE_CHECKING:
    from tokensampler.sampler import Sampler

_LONGEST_LAZY_APPEND = 16  # beyond this, one readback costs less than a lazy slice for each id
_ON_HOST = np.ndarray, np.generic
_STATES = "states", "thought_states"  # in a pickle


class Generation:
    """A request that `Sampler.start` began. Each step draws at its position, and appends.

    It serves one thread at a time. A call that raises leaves its tokens as they were.
    """

    def __init__(
        self,
        sampler: "Sampler",
        engines: Sequence[Engine],
        prompt: tuple[int, ...],
        seed: int | None,
        stream: int,
        grammar: Constraint | None,
    ) -> None:
        self._sampler, self._prompt, self._stream, self._grammar = sampler, prompt, stream, grammar
        # Forks share this list, and use its first entry. If there is no seed yet, the first to step
        # appends one, so they agree even if several threads do that at once.
        self._seed = [] if seed is None else [seed]
        self._track = Track(prompt, engines[0].chain, grammar)
        self._reads_ids = bool(self._track.controls) or engines[0].decides_on_host
        self._has_memory = bool(engines[0].chain.memory or engines[-1].chain.memory)
        self._start_chains(engines)

    def _start_chains(self, engines: Sequence[Engine]) -> None:
        """There is the answer's, and the thought's if that has a sampler of its own."""
        self._shared = engines
        self._engines: list[Engine] = []
        self._has_own_hooks = False
        for shared in engines:
            self._engines.append(own := shared.for_request(self._track.is_bound))
            self._has_own_hooks |= own.chain is not shared.chain
        self._engine = self._engines[0]  # the one that draws the step in progress

    @property
    def sampler(self) -> "Sampler":
        return self._sampler

    @property
    def prompt(self) -> list[int]:
        return list(self._prompt)

    @property
    def tokens(self) -> list[int]:
        """The ids after the prompt. Lazy ones are evaluated."""
        return self._settled().ids()

    @property
    def position(self) -> int:
        """The position of the next step, which is the number of `tokens`."""
        return self._settled().position

    @property
    def seed(self) -> int | None:
        """Without one, the first step takes it from the scores' framework. Until then, None."""
        return self._seed[0] if self._seed else None

    @property
    def stream(self) -> int:
        return self._stream

    @property
    def finished(self) -> bool:
        """Whether there is a grammar, and the tokens are a whole text of it with its end token."""
        track = self._settled()
        track.catch_up()
        return track.controls is not None and track.controls.finished

    @property
    def phase(self) -> str:
        """That of the next token: "thinking" or "answer"."""
        return "thinking" if self._settled().is_thinking else "answer"

    @property
    def looped(self) -> tuple[str, ...]:
        """The phases that a `RepetitionLimit` has ended. It is empty if there was no loop."""
        track = self._settled()
        track.catch_up()
        return track.controls.looped if track.controls else ()

    def step(self, scores: ArrayT, *, mask: Mask | None = None) -> ArrayT:
        """Draw from scores [V] or [1, V] and append the token, which has shape [] or [1].

        Args:
            mask: an int32 grammar bitmask [ceil(V / 32)].
        """
        if type(scores) is not np.ndarray:
            if is_compiling():
                return eagerly(self.step, scores, mask=mask)
            scores = adopted(scores)
        request = self._request_for_one(scores, mask)
        outcome = self._engine.run(request)
        self._keep(outcome.token, outcome.state)
        token = outcome.token
        return token if type(scores) is np.ndarray else request.framework.tokens(token, scores)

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
        want, request = want_for(logprobs, probs, scores), self._request_for_one(scores, mask)
        outcome = self._engine.run(request, want)
        draw = make_draw(outcome, scores, logprobs)
        if model_logprob:
            draw.model_logprob = plain_logprob(scores, outcome.token, self._engine.backend)
        self._keep(outcome.token, outcome.state)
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
        request = self._request_for_one(adopted(scores), mask)
        explanation = explain(self._engine, request, 0, tokenizer, top)
        self._engine.watch.see(np.uint8(explanation.status))
        self._keep(explanation.token, explanation.state)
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
        track, engine = self._settled(), self._engine
        start = track.position
        try:
            if others is None and engine.native and not track.controls:
                request = self._request(scores, checked_framework(scores), None, 0)
                for token, state in drafts.matching(engine, request, track.text, draft):
                    self._keep(token, state)
            else:
                self._verify_in_turn(draft, scores, others)
        except BaseException:
            track.go_back_to(start)
            raise
        return track.ids(start)

    def append(self, ids: int | Ids) -> None:
        """Take these ids as the next tokens. A stage's memory stays as it is."""
        track, is_lazy = self._settled(), self._are_lazy(ids)
        if is_lazy and not track.is_bound:
            self._append_lazy(ids)
        else:
            one = isinstance(ids, int) or getattr(ids, "shape", None) == ()
            track.append(list(prompt_ids([ids] if one else ids, "ids") or ()))

    def follow(self, ids: Ids, *, start: int = 0) -> None:
        """Make these ids the generated text, as a loop that rewinds or overrules tokens needs to.

        What the text has in common with them is kept with its memory, and only the rest is rewound
        and appended.

        Args:
            start: the position of the first of them. The tokens before it stay.
        """
        track, is_lazy = self._track, self._are_lazy(ids)
        if type(start) is not int or start < 0:
            start = LENGTH.check("start", start)
        compares = not is_lazy and (type(ids) not in (list, tuple) or bool(ids))
        if compares or start >= track.position:
            track.settle()
        if not isinstance(start, int) or start > track.position:
            raise ValueError(
                f"start must be at most the position, {track.position}, but is {start}"
            )
        if compares:
            track.follow(start, ids)
        else:
            track.go_back_to(start)
            if is_lazy:
                self._append_lazy(ids)

    def rewind(self, count: int) -> None:
        """Take back the last tokens, with all that the stages and the grammar made of them.

        A hook that keeps state of its own has to notice that its `tokens` have become fewer.
        """
        if type(count) is not int or count < 0:
            count = LENGTH.check("count", count)
        if not isinstance(count, int) or count > self.position:
            raise ValueError(
                f"rewind can take back the {self.position} tokens after the prompt, "
                f"but count is {count}"
            )
        self._track.go_back_to(self._track.position - count)

    def fork(self, *, seed: int | None = None, stream: int | None = None) -> "Generation":
        """A copy that goes on by itself: with the same tokens, or others for another stream."""
        self._refuse_to_copy_hooks("forked")
        other = Generation.__new__(Generation)
        vars(other).update(vars(self))
        if seed is not None:
            other._seed = [one_key("seed", seed)]
        if stream is not None:
            other._stream = one_key("stream", stream)
        other._track = self._track.copy()
        if self._has_own_hooks:
            other._start_chains(self._shared)
        return other

    __copy__ = fork

    def __repr__(self) -> str:
        place = f"position {self._track.position}, seed {self.seed}, stream {self._stream}"
        return f"<Generation at {place}, of {self._sampler!r}>"

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_to_copy_hooks("pickled")
        names = "sampler", "prompt", "seed", "stream", "tokens"
        saved = {name: getattr(self, name) for name in names}
        states = dict(zip(_STATES, self._track.states, strict=True))
        return saved | states | {"grammar": self._grammar, "shared_seed": self._seed}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        keywords = {name: saved[name] for name in ("seed", "stream", "grammar")}
        vars(self).update(vars(saved["sampler"].start(saved["prompt"], **keywords)))
        self._seed = saved.get("shared_seed", self._seed)  # the second format does not have it
        self.append(saved["tokens"])
        self._track.states = [list(saved.get(name, [None])) for name in _STATES]

    def _refuse_to_copy_hooks(self, verb: str) -> None:
        if self.position and self._has_own_hooks:
            raise ValueError(
                f"a hook of {self._sampler!r} keeps state of its own, so this generation cannot "
                f"be {verb} after its first token"
            )

    def _settled(self) -> Track:
        self._track.settle()
        return self._track

    def _are_lazy(self, ids: Array) -> bool:
        """Whether they are a few ids of one sequence on a GPU, which need not be read."""
        if ids is None:
            raise TypeError("ids must be a token id or a sequence of them, but is None")
        framework = find_framework(ids)
        if not framework or not framework.is_lazy(ids):
            return False
        if stays_on_cpu(self._engine.backend, framework) or self._has_memory:
            return False
        shape, dtype = tuple(ids.shape), dtype_name(ids)
        is_one_sequence = len(shape) < 2 or shape[:-1] == (1,)
        joins_int64 = "int" in dtype and dtype != "uint64"
        return is_one_sequence and joins_int64 and sum(shape) <= _LONGEST_LAZY_APPEND

    def _append_lazy(self, ids: Array) -> None:
        lazy = LazyIds(ids)
        for place in range(math.prod(ids.shape)):
            self._track.append_lazy(lazy, place)

    def _request_for_one(self, scores: Array, mask: Array) -> Request:
        framework, shape = checked_framework(scores), scores.shape
        if len(shape) != 1 and (len(shape) != 2 or shape[0] != 1):
            raise ValueError(
                "a generation takes the scores of one position, [V] or [1, V], but their shape is "
                f"{tuple(shape)}: for several requests, use tokensampler.step"
            )
        return self._request(scores, framework, mask, 0)

    def _request(self, scores: Array, framework: Framework, mask: Array, row: int) -> Request:
        """The request for the next position, which `self._engine` is then to draw."""
        track = self._track
        if track.text.pending and (self._reads_ids or track.verdict):
            track.text.read_behind(framework, scores)
            track.settle()
        if not self._seed:
            self._seed.append(framework.fresh_seed())
        text, states, hidden, forced = track.text, track.states[0], 0, None
        if track.controls:
            mask, token = track.allowed(mask, scores.shape[-1], row)
            forced = None if token is None else np.array(token)
            if len(self._engines) > 1:
                chain = int(track.is_thinking)
                self._engine, states = self._engines[chain], track.states[chain]
                text, hidden = (text, 0) if chain else track.answer()
        position, history = track.position, text if self._engine.reads_history else None
        return Request(
            scores, framework, self._seed[0], self._stream, position, history, mask, states[-1],
            position - hidden, None, forced,
        )  # fmt: skip

    def _keep(self, token: Array, states: Array, row: int = 0) -> None:
        """Append the token that a back end drew, and keep this row's memory after it."""
        track = self._track
        if type(token) is np.int64:
            token = int(token)  # several times as fast as its item()
        elif type(token) is not int:
            if not isinstance(token, _ON_HOST) and not track.is_bound:
                track.append_lazy(LazyIds(token), 0)
                return
            token = token.item()
        track.append_drawn(token, row)
        if self._has_memory and self._engine.chain.memory:
            track.remember(self._engines.index(self._engine), states.item(row))

    def _verify_in_turn(self, draft: Sequence[int], scores: Array, draft_scores: Array) -> None:
        draft_states = {
            x: own[-1] for x, own in zip(self._engines, self._track.states, strict=False)
        }
        for i in range(len(draft) + 1):
            row = part_of(scores, np.s_[i : i + 1])
            request, engine = self._request(row, checked_framework(row), None, i), self._engine
            if draft_scores is None or i == len(draft):
                outcome = drafts.outcome_of_row(engine, request, i)
                token, state = to_numpy(outcome.token).item(), outcome.state
            else:
                proposed = part_of(draft_scores, np.s_[i : i + 1])
                token, state, draft_states[engine] = drafts.accept_or_redraw(
                    engine, request, i, draft[i], proposed, draft_states[engine]
                )
            self._keep(token, state)
            if i == len(draft) or token != draft[i]:
                return
