"""The three routes from a request to a back end."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokensampler import _core
from tokensampler.arrays import NUMPY, Array, checked_framework, find_framework
from tokensampler.backends import HOSTS, cpu
from tokensampler.backends.base import Replay
from tokensampler.backends.request import Request
from tokensampler.backends.text import Text, is_texts
from tokensampler.engine.chain import Chain
from tokensampler.engine.choice import check_name, host_of, new_replay, stays_on_cpu
from tokensampler.engine.invalid import Watch
from tokensampler.plan import Op, Outcome, Plan, Want

PLAIN = Chain([], None)
_TOKEN_ONLY = Want()
_FLOAT32 = np.dtype(np.float32)


class Engine:
    """A chain, the name of its back end, and its policy for bad rows.

    Attributes:
        plan, native: the chain as one plan, unless it has hooks or is for the reference.
        reads_history: whether a stage or a hook does.
        decides_on_host: whether a step needs the ids on the host even if a GPU draws.
    """

    def __init__(self, chain: Chain, backend: str, watch: Watch) -> None:
        check_name(backend)
        self.chain, self.backend, self.watch = chain, backend, watch
        self.plan: Plan | None = None if chain.hooks or backend == "reference" else chain.plans[0]
        self.native = None if self.plan is None else cpu.native_plan(self.plan)
        steps = (step for plan in chain.plans for step in plan.steps)
        self.decides_on_host = any(step.op == Op.THINKING_BUDGET for step in steps)
        self.reads_history = bool(chain.reads_history or chain.hooks)
        self._see = watch.see
        self._keeps_numpy = stays_on_cpu(backend, NUMPY)
        self._replays: dict[type, Replay] = {}  # by the type of the scores; empty without a GPU

    def run(self, request: Request, want: Want | None = None) -> Outcome:
        """Draw for each row, and apply the policy for bad rows."""
        if self._replays and (outcome := self.replayed(request, want)):  # a GPU is in use
            self.watch.attend(outcome)
        elif (outcome := self._as_given(request, want, self._see)) is None:
            outcome = self.replayed(request, want) or self._checked(request, want)
            self.watch.attend(outcome)
        return outcome

    def outcome(self, request: Request, want: Want | None = None) -> Outcome:
        """As `run`, with bad rows left to the caller."""
        return (
            self._as_given(request, want, None)
            or self.replayed(request, want)
            or self._checked(request, want)
        )

    def _as_given(
        self,
        request: Request,
        want: Want | None,
        on_fault: Callable[[NDArray[np.uint8]], None] | None,
    ) -> Outcome | None:
        """The native core reads the usual forms of a request, and gives None for any other."""
        if self.native is None or request.forced is not None:
            return None
        framework, scores = request.framework, request.host
        if scores is None and self._keeps_numpy and framework is NUMPY:
            scores = request.scores if request.scores.dtype is _FLOAT32 else None
        if scores is None:
            if not stays_on_cpu(self.backend, framework):
                return None
            scores = request.host = framework.read(request.scores)
        seed = request.seed
        tokens: object = request.tokens
        mask: object = request.mask
        if seed is None:
            seed = request.seed = framework.fresh_seed()
            request.unseeded = True
        if type(tokens) is Text:
            tokens = tokens.history() if tokens.pending else tokens.known
        elif tokens is not None and type(tokens) is not np.ndarray:
            tokens = _on_host(tokens)
        if mask is not None and type(mask) is not np.ndarray:
            mask = _on_host(mask)
        return _core.run(
            self.native, scores, seed, request.stream, request.position,
            request.generated, tokens, mask, request.state, want, on_fault, None, request.given,
        )  # fmt: skip

    def replayed(self, request: Request, want: Want | None = None) -> Outcome | None:
        """A GPU's graph, if it has one for this form of request."""
        tokens, kind = request.tokens, type(request.scores)
        if self.plan is None or not (want is None or want.logprob):
            return None
        if request.state is not None or request.forced is not None or request.given is not None:
            return None
        if type(tokens) is not Text and (tokens is not None or self.reads_history):
            return None
        if kind not in self._replays:
            if not (found := new_replay(self.backend, (self.plan,), request.framework.name)):
                return None
            self._replays[kind] = found
        return self._replays[kind].draw(request.scores, (request,), want is not None)

    def _checked(self, request: Request, want: Want | None) -> Outcome:
        """Any request: its arguments are checked and broadcast, and its hooks are called."""
        checked_framework(request.scores)  # a bare call leaves the shape to its route
        outcome = self.chain.run(self.backend, request, want or _TOKEN_ONLY)
        if request.framework.name == "numpy":
            outcome.token, outcome.status = outcome.token[()], outcome.status[()]
        return outcome

    def for_request(self, is_bound: bool) -> "Engine":
        """The engine for one request, in which each hook that keeps state is a fresh copy.

        Args:
            is_bound: a grammar or a user's control restricts it, so an empty row is an error.
        """
        engine, stages = self, self.chain.links
        fresh = [s.for_request() if hasattr(s, "for_request") else s for s in stages]
        if any(new is not old for new, old in zip(fresh, stages, strict=True)):
            engine = self.with_parts(chain=Chain(fresh, self.chain.vocab_size))
        return engine.with_parts(watch=self.watch.under_a_grammar()) if is_bound else engine

    def on_host(self) -> "Engine":
        return self if self.backend in HOSTS else self.with_parts(backend="cpu")

    def with_parts(
        self, chain: Chain | None = None, backend: str | None = None, watch: Watch | None = None
    ) -> "Engine":
        return Engine(chain or self.chain, backend or self.backend, watch or self.watch)


def new_request(scores: Array, *inputs: Any, **others: Any) -> Request:
    return Request(scores, checked_framework(scores), *inputs, **others)


def plain_logprob(scores: Array, tokens: Array, backend: str = "cpu") -> Array:
    """The tokens' float32 log-probabilities under the plain softmax of the scores."""
    request = new_request(scores, 0, given=tokens)
    surprise = PLAIN.run(host_of(backend), request, Want(surprise=True)).surprise
    return request.framework.from_numpy(np.asarray(surprise * -np.log(2), np.float32), scores)


def _on_host(values: object) -> object:
    if is_texts(values):
        return [text.history() for text in values]
    framework = find_framework(values)
    return framework.to_numpy(values) if framework else values
