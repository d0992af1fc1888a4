"""The sampler: scores in, token out."""

import functools
import math
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokensampler import positioned
from tokensampler.arrays import Array, check_shape, dtype_name, framework_of
from tokensampler.backends.cpu import Counter
from tokensampler.backends.request import Request, key_part
from tokensampler.engine.chain import Chain, Hook
from tokensampler.engine.choice import Choice, check_name
from tokensampler.engine.explain import explain
from tokensampler.engine.invalid import Watch
from tokensampler.plan import VOCABULARY_LIMIT, Outcome, Want
from tokensampler.presets.generation_config import read_settings, stages_from_config
from tokensampler.presets.keywords import KEYWORDS, stages_from_keywords
from tokensampler.results.draw import Draw, make_draw
from tokensampler.results.explanation import Explanation
from tokensampler.shortcut import make_shortcut
from tokensampler.stages.base import Stage
from tokensampler.stages.settings import Rule, Setting

_TOKEN_ONLY = Want()
_OPTIONS = ("seed", "vocab_size", "backend", "on_invalid")
_FIXED = frozenset((*KEYWORDS, *_OPTIONS, "order", "stages"))
_LOGPROBS = Rule(
    "a whole number from 0 to 2^24 - 1", lambda n: 0 <= n < VOCABULARY_LIMIT, None, True
)


class Sampler:
    """Draws tokens from scores [..., V] of NumPy, torch or MLX, exactly and reproducibly.

    Give either keyword settings, which run in the `order` of a peer ("transformers", "mlx-lm",
    "llama.cpp" or "vllm"), or `stages`, a list of stages and hooks `(tokens, scores) -> scores`.
    A numeric setting is one value or one for each row, and None is off.

    Args:
        seed: an integer below 2^64, or one for each row. With None, each call takes a seed from
            the global generator of the scores' framework.
        vocab_size: ids from here on are padding, and are masked.
        backend: "auto", "cpu", "metal" or "reference". All give the same tokens.
        on_invalid: "warn" (once), "raise" or "ignore" rows with NaN, +inf or nothing to draw.
    """

    def __init__(
        self,
        *,
        temperature: Setting = None,
        top_k: Setting = None,
        top_p: Setting = None,
        min_p: Setting = None,
        typical_p: Setting = None,
        epsilon_cutoff: Setting = None,
        eta_cutoff: Setting = None,
        top_h: Setting = None,
        top_n_sigma: Setting = None,
        xtc_probability: Setting = None,
        xtc_threshold: Setting = None,
        min_tokens_to_keep: Setting = None,
        repetition_penalty: Setting = None,
        presence_penalty: Setting = None,
        frequency_penalty: Setting = None,
        penalty_window: Setting = None,
        logit_bias: Mapping[int, float] | None = None,
        banned_tokens: Collection[int] | None = None,
        allowed_tokens: Collection[int] | None = None,
        order: str = "transformers",
        stages: Iterable[Stage | Hook] | None = None,
        seed: Any = None,
        vocab_size: Setting = None,
        backend: str = "auto",
        on_invalid: str = "warn",
    ) -> None:
        keywords = dict(locals())
        for name in "self", "order", "stages", *_OPTIONS:
            del keywords[name]
        given = [name for name, value in keywords.items() if value is not None]
        if stages is None:
            stages = stages_from_keywords(order, keywords)
        elif given or order != "transformers":
            raise ValueError(
                f"stages= is the whole chain in its order, so {', '.join(given) or 'order'} "
                "cannot be given with it"
            )
        self._chain = Chain(stages, vocab_size)
        check_name(backend)
        self._seed = None if seed is None else key_part("seed", seed).tolist()
        if isinstance(self._seed, list) and np.size(self._seed) == 0:
            raise ValueError("seed must have a value for each row, but is empty")
        self._shortcut = make_shortcut(self._chain, backend, self._seed)
        self._backend = backend
        self._watch = Watch(on_invalid)
        self._counter = Counter()
        self._lock = threading.RLock()  # keeps the state in step with the counter
        self._state: NDArray[np.float64] | None = None

    @classmethod
    def from_generation_config(cls, config: Any, /, **overrides: Any) -> "Sampler":
        """The sampler that transformers' generate() would be with this config.

        As there, it is greedy unless `do_sample` is true, and `top_k` defaults to 50. A setting
        that changes the next token and that no stage can follow raises ValueError, by name.

        Args:
            config: a GenerationConfig, a dict, a JSON file or a model folder.
            overrides: settings of the config, with None for off, or keywords of Sampler.
        """
        saved = read_settings(config)
        options = {name: overrides.pop(name) for name in _OPTIONS if name in overrides}
        options.setdefault("seed", saved.get("seed"))
        return cls(stages=stages_from_config(saved, overrides), **options)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED:  # it would be stored, and never read
            raise AttributeError(f"a Sampler's {name} cannot be changed: make another sampler")
        super().__setattr__(name, value)

    @property
    def stages(self) -> tuple[Stage | Hook, ...]:
        """The chain, in the order that it runs."""
        return self._chain.stages

    @property
    def seed(self) -> Any:
        """An integer, a list with one for each row, or None."""
        return np.array(self._seed, np.uint64).tolist() if self._seed else self._seed

    @property
    def position(self) -> int:
        """The position of the next call."""
        return int(self._counter.next)

    def __call__(
        self, scores: Array, *, tokens: Any = None, mask: Any = None, last: bool = False
    ) -> Array:
        """The tokens [...] for scores [..., V] at the next position. See `draw`.

        A call that raises does not use up its position.
        """
        if self._chain.memory:
            with self._lock:  # each draw needs the state of the one before
                token, self._state = self._call(scores, self.position, tokens, mask, last)
                self._counter.take()
            return token
        position = self._counter.take()
        try:
            if self._shortcut and tokens is None and mask is None and not last:
                token = self._shortcut(scores, position, self._watch)
                if token is not None:
                    return token
            return self._call(scores, position, tokens, mask, last)[0]
        except BaseException:
            self._counter.give_back(position)
            raise

    def reset(self) -> None:
        """Start over: the next call is position 0, and stages forget what they learned."""
        with self._lock:
            self._counter.next, self._state = 0, None

    def draw(
        self,
        scores: Array,
        *,
        position: Any = 0,
        seed: Any = None,
        stream: Any = None,
        tokens: Any = None,
        mask: Any = None,
        state: Any = None,
        last: bool = False,
        logprobs: int | None = None,
    ) -> Draw:
        """Draw at a given position, leaving the sampler as it is.

        Args:
            scores: [..., V], never changed.
            position, seed, stream: integers, or arrays that broadcast against the leading shape.
                `seed` replaces the sampler's. Without `stream`, the rows that seed and position
                do not tell apart get streams 0, 1, 2, ...
            tokens: the history, [length] for all rows or [rows, length].
            mask: an int32 grammar bitmask [rows, ceil(V / 32)].
            state: for a chain with memory, the `.state` of the draw at the position before.
            last: of scores [..., T, V] of rank 3 or more, take only the last position.
            logprobs: also report the token's log-probability, and this many of the best tokens.
        """
        want = _TOKEN_ONLY
        seed = self._seed if seed is None else seed
        request = _request(scores, last, seed, stream, position, tokens, mask, state)
        if logprobs is not None:
            logprobs = _LOGPROBS.check("logprobs", logprobs)
            if not isinstance(logprobs, int):
                raise TypeError(f"logprobs must be one number for all rows, but is {logprobs}")
            want = Want(mass=True, top=min(logprobs, scores.shape[-1]))
        return make_draw(self._run(request, want), request, logprobs)

    def probs(
        self,
        scores: Array,
        *,
        position: Any = 0,
        seed: Any = None,
        stream: Any = None,
        tokens: Any = None,
        mask: Any = None,
        state: Any = None,
        last: bool = False,
    ) -> NDArray[np.float64]:
        """The exact distribution that `draw` samples with these arguments: float64 [..., V].

        Only XTC's coin makes it depend on position, seed and stream.
        """
        seed = self._seed if seed is None else seed
        if seed is None and not self._chain.has_coins:
            seed = 0  # leave the global generator alone
        request = _request(scores, last, seed, stream, position, tokens, mask, state)
        outcome = self._run(request, Want(mass=True, weights=True))
        return np.asarray(outcome.weights / outcome.mass[..., None])

    def explain(
        self,
        scores: Array,
        *,
        position: Any = 0,
        seed: Any = None,
        stream: Any = None,
        tokens: Any = None,
        mask: Any = None,
        state: Any = None,
        last: bool = False,
        row: int | None = None,
        tokenizer: Any = None,
        top: int = 8,
    ) -> Explanation:
        """What each stage does in `draw` with these arguments. Print it, or show it in a notebook.

        Args:
            row: which row of a batch to explain, counted in C order.
            tokenizer: anything with `decode([id])`, to show each token's text.
            top: how many candidates to show from before the chain, and from after it.
        """
        seed = self._seed if seed is None else seed
        request = _request(scores, last, seed, stream, position, tokens, mask, state)
        self._check_state(request)
        backend = "reference" if self._backend == "reference" else "cpu"
        return explain(self._chain, backend, request, row, tokenizer, top)

    def sample_target(
        self, logprobs: Array, *, row_ids: Sequence[int], positions: Sequence[int]
    ) -> Array:
        """mlx-vlm's hook: the tokens for [rows, V], each drawn at its position in stream row_id."""
        return positioned.sample_target(self, logprobs, row_ids, positions)

    def sample_proposal(
        self, logprobs: Array, *, row_ids: Sequence[int], positions: Sequence[int]
    ) -> Array:
        """mlx-vlm's hook: a column of each row of a drafter's candidates, at our temperature."""
        return positioned.sample_target(self._proposer, logprobs, row_ids, positions)

    def backend_for(self, scores: Array) -> Choice:
        """Which back end a call on these scores would use, and why."""
        request = _request(scores, False, self._seed)
        return self._chain.choice(self._backend, request)

    @functools.cached_property
    def _proposer(self) -> "Sampler":
        return positioned.proposer_for(self)

    def _check_state(self, request: Request) -> None:
        memory = self._chain.memory
        if memory and request.state is None and key_part("position", request.position).any():
            raise ValueError(
                f"{memory} has memory: after position 0, pass state=, which is the .state of the "
                "draw at the position before"
            )

    def _check_rows(self, before: int, now: int) -> None:
        if not before or now % before:
            raise ValueError(
                f"{self._chain.memory} has memory of {before} rows, but the scores have {now}: "
                "call reset() before another generation, or in mlx-lm pass "
                "**tokensampler.mlx_lm.generation_kwargs(sampler) instead of sampler="
            )

    def _call(
        self, scores: Array, position: int, tokens: Any, mask: Any, last: bool
    ) -> tuple[Array, Any]:
        """A call's tokens and the state after it."""
        # An unseeded call draws at position 0, so that reseeding the framework repeats its tokens.
        counts = self._seed is not None
        inputs = self._seed, None, position * counts, tokens, mask, self._state, counts
        request = _request(scores, last, *inputs)
        if self._state is not None:
            self._check_rows(self._state.size, math.prod(request.scores.shape[:-1]))
        outcome = self._chain.run(self._backend, request, _TOKEN_ONLY)
        self._watch.see(outcome.status)
        return request.framework.tokens(outcome.token, request.scores), outcome.state

    def _run(self, request: Request, want: Want) -> Outcome:
        self._check_state(request)
        outcome = self._chain.run(self._backend, request, want)
        self._watch.see(outcome.status)
        return outcome

    def _arguments(self) -> dict[str, Any]:
        """The arguments that make this sampler, less those at their defaults."""
        others = {
            "seed": (self._seed, None),
            "vocab_size": (self._chain.vocab_size, None),
            "backend": (self._backend, "auto"),
            "on_invalid": (self._watch.policy, "warn"),
        }
        changed = {name: value for name, (value, default) in others.items() if value != default}
        return {"stages": list(self.stages), **changed}

    def _replace(self, **arguments: Any) -> "Sampler":
        """A sampler with some arguments changed, which shares this one's single warning."""
        other = Sampler(**{**self._arguments(), **arguments})
        other._watch = self._watch
        return other

    def __repr__(self) -> str:
        return f"Sampler({', '.join(f'{k}={v!r}' for k, v in self._arguments().items())})"

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            state = None if self._state is None else self._state.tolist()
            return {"arguments": self._arguments(), "position": self.position, "state": state}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        Sampler.__init__(self, **saved["arguments"])
        self._counter.next = saved["position"]
        self._state = None if saved["state"] is None else np.array(saved["state"], np.float64)


def _request(scores: Array, last: bool, *inputs: Any) -> Request:
    framework = framework_of(scores)
    check_shape(scores.shape)
    if last:
        if len(scores.shape) < 3 or scores.shape[-2] == 0:
            raise ValueError(
                "last=True takes the last position of scores [batch, positions, V], "
                f"but their shape is {tuple(scores.shape)}"
            )
        if framework.name == "mlx" and dtype_name(scores) == "float64":
            scores = framework.float32_copy(scores)  # a GPU cannot even slice float64
        scores = scores[..., -1, :]
    return Request(scores, framework, *inputs)
