"""A chain compiled to plans, with the user's hooks between them."""

import dataclasses
from collections.abc import Iterable
from itertools import filterfalse
from typing import Any, TypeGuard, cast

import numpy as np
from numpy.typing import NDArray

from tokensampler.arrays import NUMPY, Array, to_numpy
from tokensampler.backends import GPUS, HOSTS, Backend
from tokensampler.backends.request import Request, history
from tokensampler.backends.text import Text, is_texts
from tokensampler.controls.base import Control
from tokensampler.controls.thinking import Thinking
from tokensampler.engine.choice import Choice, choice, host_of
from tokensampler.engine.hooks import call_hook
from tokensampler.operations import Kind, Op
from tokensampler.plan import UNLIMITED, Outcome, Plan, Step, Want
from tokensampler.stages.base import Stage
from tokensampler.stages.settings import COUNT
from tokensampler.typing import Constraint, Hook, Setting

_VOCAB_SIZE = dataclasses.replace(COUNT, off=UNLIMITED)
_SCORES = Want(scores=True)


class Chain:
    """plans[0], hooks[0], plans[1], ..., plans[-1], and then the draw.

    Its `controls` are no part of that. They have made a request's mask before the chain runs.
    The other `stages` are its `links`.
    """

    def __init__(
        self,
        stages: Iterable[Stage | Hook | Constraint],
        vocab_size: Setting,
        thinking: Thinking | None = None,
    ) -> None:
        if not isinstance(stages, Iterable) or isinstance(stages, str | set | frozenset):
            raise TypeError(f"stages must be a list of stages and hooks, but is {stages!r}")
        self.stages = _with_thinking(tuple(stages), thinking)
        self.thinking = next((x for x in self.stages if isinstance(x, Thinking)), None)
        self.vocab_size = _VOCAB_SIZE.check("vocab_size", vocab_size)
        self.controls = tuple(filter(is_control, self.stages))
        self.links = cast(tuple[Stage | Hook, ...], tuple(filterfalse(is_control, self.stages)))
        self.widest = int(np.max(_VOCAB_SIZE.as_numbers(self.vocab_size)))  # ids that a row has
        ours = [stage for stage in self.links if isinstance(stage, Stage)]
        self.reads_history = next((stage for stage in ours if stage._op.reach), None)
        self.follows_text = self.reads_history or next(iter(self.controls), None)
        self.memory = next((stage for stage in ours if stage._op.kind == Kind.MEMORY), None)
        if any(stage is self.memory for stage in self.links[:-1] if self.memory):
            raise ValueError(f"{self.memory} learns from the draw, so it must be the last stage")

        # Every plan masks the padding, so that no hook can bring it back.
        limit = Step(Op.VOCAB_SIZE, (_VOCAB_SIZE.as_numbers(self.vocab_size),))
        start = [] if self.vocab_size is None else [limit]
        runs, coins = [list(start)], 0
        self.hooks: list[Hook] = []
        for stage in self.links:
            if isinstance(stage, Stage):
                step = stage._step()
                if step.op == Op.XTC:
                    step, coins = step._replace(settings=(*step.settings, coins)), coins + 1
                runs[-1].append(step)
            elif callable(stage) and not isinstance(stage, type):
                self.hooks.append(stage)
                runs.append(list(start))
            else:
                raise TypeError(
                    "a stage must be one of ours, such as TopK(40), or a callable (tokens, scores) "
                    f"-> scores, or a control with matcher(prompt), but one is {stage!r}"
                )
        self.plans = [Plan(steps) for steps in runs]
        self.has_coins = coins > 0

    def of_thought(self) -> "Chain | None":
        """The chain that draws the thought, if that has a sampler of its own."""
        sampler = self.thinking and self.thinking.sampler
        if not sampler:
            return None
        outer, own = self.vocab_size, sampler.vocab_size
        is_narrower = isinstance(outer, int) and isinstance(own, int) and own < outer
        return Chain(sampler.stages, own if outer is None or is_narrower else outer)

    def run(self, backend: str, request: Request, want: Want) -> Outcome:
        if self.reads_history and request.tokens is None:
            raise needs_tokens(self.reads_history)
        if request.forced is not None:
            return self._run_forced(backend, request, request.forced, want)
        if self.hooks and self.has_coins and request.seed is None:
            request = _with_one_seed(request)
        faults = None
        for plan, hook in zip(self.plans, self.hooks, strict=False):
            if plan.steps or request.mask is not None:
                scores, status = _scores_after(backend, plan, request)
                faults = _either(status, faults, request)
            else:
                scores = request.framework.float32_copy(request.scores)
            scores = call_hook(hook, scores, request)
            request = dataclasses.replace(request, scores=scores, host=None)
        plan = self.plans[-1]
        runner, request = _choose(backend, plan, request, want)
        outcome = runner.run(plan, request, want)
        outcome.status = _either(outcome.status, faults, request)
        return outcome

    def _run_forced(
        self, backend: str, request: Request, forced: NDArray[np.int64], want: Want
    ) -> Outcome:
        """A forced row is one with a single token, which only a stage with memory gets to see."""
        host, shape = host_of(backend), tuple(request.scores.shape)
        is_forced = np.broadcast_to(forced >= 0, shape[:-1])
        scores = np.full(shape, -np.inf, np.float32)
        scores[is_forced, np.broadcast_to(forced, shape[:-1])[is_forced]] = 0
        plan = Plan([self.memory._step()] if self.memory else [])
        certain = Request(scores, NUMPY, 0, state=request.state, given=request.given)
        outcome = HOSTS[host].run(plan, certain, want)
        if is_forced.all():
            return outcome
        free = self.run(host, dataclasses.replace(request, forced=None), want)
        return free.with_rows(is_forced, outcome)

    def choice(self, backend: str, request: Request) -> Choice:
        """The back end of the draw, unless a plan before a hook has to go by readback."""
        last = choice(backend, self.plans[-1:], request, Want())
        earlier = (choice(backend, [plan], request, _SCORES) for plan in self.plans[:-1])
        return next((choice for choice in earlier if choice.name == "cpu" != last.name), last)


def _with_thinking(
    stages: tuple[Stage | Hook | Constraint, ...], thinking: Thinking | None
) -> tuple[Stage | Hook | Constraint, ...]:
    if thinking is not None and not isinstance(thinking, Thinking):
        raise TypeError(f"thinking must be a tokensampler.Thinking, but is {thinking!r:.60}")
    if thinking is not None and all(stage is not thinking for stage in stages):
        stages = thinking, *stages
    if len(found := [stage for stage in stages if isinstance(stage, Thinking)]) > 1:
        raise ValueError(f"a sampler can have one Thinking, but has {found[0]} and {found[1]}")
    return stages


def is_control(stage: object) -> TypeGuard[Control | Constraint]:
    """A callable is a hook, even if it has a matcher."""
    is_users = callable(getattr(stage, "matcher", None)) and not callable(stage)
    return is_users or isinstance(stage, Control)


def needs_tokens(stage: object) -> ValueError:
    return ValueError(
        f"{stage} needs the tokens so far: pass tokens=, or in mlx-lm pass "
        "**tokensampler.mlx_lm.generation_kwargs(sampler) instead of sampler="
    )


def _with_one_seed(request: Request) -> Request:
    """Take one seed now, so that the XTC coins on both sides of a hook and the draw share it."""
    has_values = getattr(request.framework, "has_values", None)
    if has_values and not has_values(request.scores):
        raise ValueError(
            "mx.compile, mx.vmap or a CUDA graph would freeze the seed of an XTC beside a hook: "
            "use sampler.draw(scores, seed=...) with an array as seed"
        )
    return dataclasses.replace(request, seed=request.framework.fresh_seed(), unseeded=True)


def _scores_after(backend: str, plan: Plan, request: Request) -> tuple[Array, Any]:
    """What a hook sees after a plan: tempered float32 scores, -inf where cut. Also the status."""
    if request.seed is None:  # nothing is drawn here, so leave the global generator alone
        request = dataclasses.replace(request, seed=0, unseeded=True)
    runner, request = _choose(backend, plan, request, _SCORES)
    return runner.scores_after(plan, request)


def _choose(backend: str, plan: Plan, request: Request, want: Want) -> tuple[Backend, Request]:
    """The plan's back end, and the request with its history in the form that suits that."""
    name, tokens = choice(backend, [plan], request, want).name, request.tokens
    if isinstance(tokens, Text) and not plan.needs_history:
        tokens = None
    elif isinstance(tokens, Text):
        tokens = request.history_as_it_is() if name in GPUS else tokens.recent(plan.reach)
    elif is_texts(tokens):
        tokens = [text.recent(plan.reach) for text in tokens]
    elif isinstance(tokens, list) and tokens and isinstance(tokens[0], int | np.integer):
        recent = tokens[-max(plan.reach, 1) :]
        # Padding does not count towards the reach, so only an end without any is enough.
        if len(recent) < len(tokens) and history(recent).min() >= 0:
            tokens = recent
    if tokens is not request.tokens:
        request = dataclasses.replace(request, tokens=tokens)
    return HOSTS.get(name) or GPUS[name], request


def _either(status: Any, earlier: Any, request: Request) -> Any:
    """The flags of both, of which each can be NumPy or lazy. The result is as `status` is."""
    if earlier is None:
        return status
    if isinstance(status, np.ndarray):
        return np.asarray(status | to_numpy(earlier))
    if isinstance(earlier, np.ndarray):
        earlier = request.framework.from_numpy(earlier, request.scores)
    # Under mx.vmap, MLX's | is wrong if only one of its operands is mapped.
    both = request.framework.join([status[None], earlier[None]])
    return both[0] | both[1]
