"""The one way from a call to a back end."""

from typing import Any

import numpy as np

from tokensampler import _core
from tokensampler.arrays import Array, check_shape, find_framework, framework_of
from tokensampler.backends import cpu
from tokensampler.backends.base import Replay
from tokensampler.backends.request import Request
from tokensampler.engine.chain import Chain
from tokensampler.engine.choice import check_name, new_replay, stays_on_cpu
from tokensampler.engine.invalid import Watch
from tokensampler.engine.text import Text
from tokensampler.plan import Outcome, Plan, Want

PLAIN = Chain([], None)


class Engine:
    """A chain, the name of its back end, and its policy for bad rows.

    Attributes:
        plan, native: the chain as one plan, unless it has hooks or is for the reference.
        direct: the same native plan, unless a GPU has been asked for.
    """

    def __init__(self, chain: Chain, backend: str, watch: Watch) -> None:
        check_name(backend)
        self.chain, self.backend, self.watch = chain, backend, watch
        self.plan: Plan | None = None if chain.hooks or backend == "reference" else chain.plans[0]
        self.native = None if self.plan is None else cpu.native_plan(self.plan)
        self.direct = self.native if backend in ("auto", "cpu") else None
        self.see = watch.see
        self._replays: dict[type, Replay] = {}  # by the type of the scores; empty without a GPU

    def run(
        self,
        scores: Array,
        seed: object,
        stream: object,
        position: object,
        generated: object,
        tokens: object,
        mask: object,
        state: object,
        want: Want | None = None,
    ) -> Outcome:
        """Draw for each row. The arguments are the fields of a `Request`.

        The native core reads the usual forms of them as they are. A request is built only for
        hooks, for another back end, or for forms that have to be checked or broadcast first.
        """
        if self._replays and mask is None and state is None and want is None:
            replay = self._replays.get(type(scores))
            if (
                replay
                and (tokens is None or type(tokens) is Text)
                and (outcome := replay.draw(scores, seed, stream, position, tokens))
            ):
                self.watch.follow(outcome)
                return outcome
        plan, host = self.direct, None
        if plan is not None:
            past = tokens.known if type(tokens) is Text and not tokens.pending else tokens
            if type(scores) is np.ndarray and (outcome := _core.run(
                plan, scores, False, seed, stream, position, generated, past, mask, state,
                want, self.see,
            )):  # fmt: skip
                return outcome
            framework = framework_of(scores)
            if stays_on_cpu(self.backend, framework):
                check_shape(scores.shape)
                host = framework.read(scores)
                seed = framework.fresh_seed() if seed is None else seed
                if past is not None and type(past) is not _core.History:
                    past = _on_host(past)
                if mask is not None:
                    mask = _on_host(mask)
                if outcome := _core.run(
                    plan, host, True, seed, stream, position, generated, past, mask, state,
                    want, self.see,
                ):  # fmt: skip
                    return outcome
        request = new_request(
            scores, seed, stream, position, tokens, mask, state, generated=generated, host=host
        )
        outcome = self.outcome(request, want or Want())
        if self.plan and type(scores) not in self._replays:
            replay = new_replay(self.backend, (self.plan,), request.framework.name)
            self._replays |= {type(scores): replay} if replay else {}
        self.watch.attend(outcome)
        return outcome

    def outcome(self, request: Request, want: Want) -> Outcome:
        """As `run`, with bad rows left to the caller."""
        outcome = self.chain.run(self.backend, request, want)
        if request.framework.name == "numpy":
            outcome.token, outcome.status = outcome.token[()], outcome.status[()]
        return outcome

    def model_logprob(self, scores: Array, tokens: Array) -> Array:
        """The tokens' float32 log-probabilities under the plain softmax of the scores."""
        request = new_request(scores, 0, given=tokens)
        surprise = PLAIN.run(self.host_backend, request, Want(surprise=True)).surprise
        return request.framework.from_numpy(np.asarray(surprise * -np.log(2), np.float32), scores)

    @property
    def host_backend(self) -> str:
        return "reference" if self.backend == "reference" else "cpu"

    def for_request(self, has_grammar: bool) -> "Engine":
        """The engine for one request, in which each hook that keeps state is a fresh copy."""
        engine, stages = self, self.chain.stages
        fresh = [s.for_request() if hasattr(s, "for_request") else s for s in stages]
        if any(new is not old for new, old in zip(fresh, stages, strict=True)):
            engine = self.with_parts(chain=Chain(fresh, self.chain.vocab_size))
        return engine.with_parts(watch=self.watch.under_a_grammar()) if has_grammar else engine

    def with_parts(
        self, chain: Chain | None = None, backend: str | None = None, watch: Watch | None = None
    ) -> "Engine":
        return Engine(chain or self.chain, backend or self.backend, watch or self.watch)


def new_request(scores: Array, *inputs: Any, **others: Any) -> Request:
    framework = framework_of(scores)
    check_shape(scores.shape)
    return Request(scores, framework, *inputs, **others)


def _on_host(values: object) -> object:
    if type(values) is Text:
        return values.history()
    framework = find_framework(values)
    return framework.to_numpy(values) if framework else values
