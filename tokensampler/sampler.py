"""The sampler: scores in, token out."""

import copy
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tokensampler import _core, scoring
from tokensampler.arrays import (
    NUMPY,
    Array,
    Framework,
    adopted,
    checked_framework,
    find_framework,
    framework_of,
    part_of,
    tokens_like,
)
from tokensampler.backends.request import Request, key_part, one_key, warn_if_positions_share
from tokensampler.controls.thinking import Thinking
from tokensampler.engine import controlled
from tokensampler.engine.chain import Chain
from tokensampler.engine.choice import Choice
from tokensampler.engine.engine import Engine, new_request, plain_logprob
from tokensampler.engine.explain import explain, row_number
from tokensampler.engine.handles import eagerly, is_compiling, new_handle
from tokensampler.engine.invalid import Watch
from tokensampler.engine.locks import Lock
from tokensampler.engine.prompts import PromptCounts, prompt_seed
from tokensampler.generation import Generation
from tokensampler.plan import Outcome, Want
from tokensampler.results.draw import Draw, make_draw, want_for
from tokensampler.results.explanation import Explanation
from tokensampler.results.scored import Scored
from tokensampler.settings import arguments_in, dialects
from tokensampler.settings.chain import stages_from_keywords
from tokensampler.settings.config import overridden, read_config
from tokensampler.settings.table import KEYWORDS
from tokensampler.settings.values import plain_copy
from tokensampler.stages import Temperature
from tokensampler.stages.base import Stage
from tokensampler.stages.rows import for_row, stage_for_row
from tokensampler.stages.settings import COUNT, prompt_ids
from tokensampler.typing import ArrayT, Constraint, Hook, Ids, Key, Mask, Setting, Tokenizer

if TYPE_CHECKING:
    from transformers import GenerationConfig

_OPTIONS = ("seed", "vocab_size", "backend", "on_invalid")
_FIXED = frozenset((*KEYWORDS, *_OPTIONS, "order", "stages", "thinking"))
_USE_THE_PAIR = "pass **tokensampler.mlx_lm.generation_kwargs(sampler) instead of sampler="


class Sampler:
    """Draws tokens from scores [..., V] of NumPy, torch, MLX or JAX, exactly and reproducibly.

    Give either keyword settings, which run in the `order` of a peer ("transformers", "mlx-lm",
    "llama.cpp" or "vllm"), or `stages`, a list of stages, hooks `(tokens, scores) -> scores` and
    controls. A numeric setting is one value or one for each row, and None is off.

    Args:
        thinking: a `Thinking`, for a model that thinks before it answers. It becomes a stage.
        seed: an integer below 2^64, or one for each row. With None, each call takes a seed from
            the global generator of the scores' framework.
        vocab_size: ids from here on are padding, and are masked.
        backend: "auto", "cpu", "metal", "cuda" or "reference". All give the same tokens.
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
        p_less: Setting = None,
        xtc_probability: Setting = None,
        xtc_threshold: Setting = None,
        min_tokens_to_keep: Setting = None,
        repetition_penalty: Setting = None,
        presence_penalty: Setting = None,
        frequency_penalty: Setting = None,
        penalty_window: Setting = None,
        logit_bias: Mapping[int, float] | Mapping[str, float] | None = None,
        banned_tokens: Collection[int] | None = None,
        allowed_tokens: Collection[int] | None = None,
        banned_sequences: Collection[Sequence[int]] | None = None,
        no_repeat_ngram_size: Setting = None,
        min_tokens: Setting = None,
        end_tokens: Collection[int] | None = None,
        penalize_prompt: bool | None = None,
        order: str = "transformers",
        stages: Iterable[Stage | Hook | Constraint] | None = None,
        thinking: Thinking | None = None,
        seed: Key | None = None,
        vocab_size: Setting = None,
        backend: str = "auto",
        on_invalid: str = "warn",
    ) -> None:
        given = {k: plain_copy(v) for k, v in locals().items() if k in KEYWORDS and v is not None}
        self._keywords = given | {"order": order} if stages is None else None
        if stages is None:
            stages = stages_from_keywords(order, given)
        elif given or order != "transformers":
            raise ValueError(
                f"stages= is the whole chain in its order, so {', '.join(given) or 'order'} "
                "cannot be given with it"
            )
        self._chain = Chain(stages, vocab_size, thinking)
        self._make_engines(backend, Watch(on_invalid))
        self._seed: Any = None if seed is None else key_part("seed", seed).tolist()
        if isinstance(self._seed, list) and np.size(self._seed) == 0:
            raise ValueError("seed must have a value for each row, but is empty")
        self._position = _core.Position()
        self._lock = Lock()  # keeps the state in step with the position
        self._state: NDArray[np.float64] | None = None
        self._prompts = PromptCounts()
        self._handle = new_handle(self)

    def _make_engines(self, backend: str, watch: Watch) -> None:
        self._engine = Engine(self._chain, backend, watch)
        self._engines = [self._engine]
        if thought := self._chain.of_thought():
            self._engines.append(Engine(thought, backend, watch))
        self._run: Callable[[Request, Want | None], Outcome] = self._engine.run
        if self._chain.controls:
            self._run = functools.partial(controlled.run, self._engines)

    @classmethod
    def from_generation_config(
        cls,
        config: "GenerationConfig | Mapping[str, object] | str | PathLike[str]",
        /,
        **overrides: object,
    ) -> "Sampler":
        """The sampler that transformers' generate() would be with this config.

        As there, it is greedy unless `do_sample` is true, and `top_k` defaults to 50. A setting
        that changes the next token and that no stage can follow raises ValueError, by name.

        Args:
            config: a GenerationConfig, a dict, a JSON file or a model folder.
            overrides: settings of the config, with None for off, or keywords of Sampler.
        """
        saved = read_config(config)
        options: dict[str, Any] = {
            name: overrides.pop(name) for name in (*_OPTIONS, "thinking") if name in overrides
        }
        options.setdefault("seed", saved.get("seed"))
        settings = overridden(saved, overrides)
        return cls(**arguments_in(dialects.GENERATION_CONFIG, settings) | options)

    @classmethod
    def from_settings(
        cls,
        settings: Mapping[str, object],
        dialect: str = "llama.cpp",
        tokenizer: Tokenizer | None = None,
    ) -> "Sampler":
        """The sampler that a peer would be, by its own names, off values, defaults and order.

        Args:
            settings: None counts as absent. A name that no stage follows raises ValueError.
            dialect: "mlx-lm", "vllm", "llama.cpp" or "transformers".
            tokenizer: for settings that hold texts or need the model's own tokens.
        """
        return cls(**arguments_in(dialects.named(dialect), settings, tokenizer))

    def __setattr__(self, name: str, value: object) -> None:
        if name in _FIXED:  # it would be stored, and never read
            raise AttributeError(f"a Sampler's {name} cannot be changed: use replace()")
        super().__setattr__(name, value)

    @property
    def stages(self) -> tuple[Stage | Hook | Constraint, ...]:
        """The chain, in the order that it runs."""
        return self._chain.stages

    @property
    def controls(self) -> tuple[Stage | Constraint, ...]:
        """Those of the stages that act before the chain: ours, and your own."""
        return self._chain.controls

    @property
    def thinking(self) -> Thinking | None:
        return self._chain.thinking

    @property
    def seed(self) -> int | list[Any] | None:
        """An integer, a list with one for each row, or None."""
        return copy.deepcopy(self._seed)

    @property
    def vocab_size(self) -> Setting:
        return self._chain.vocab_size

    @property
    def backend(self) -> str:
        """The name that was asked for. `backend_for` tells which one runs."""
        return self._engine.backend

    @property
    def on_invalid(self) -> str:
        return self._engine.watch.policy

    @property
    def position(self) -> int:
        """The position of the next call."""
        return self._position.next

    @property
    def needs_history(self) -> bool:
        """Whether a stage, a control or a hook reads the tokens so far."""
        return bool(self._chain.follows_text or self._chain.hooks)

    def __call__(
        self,
        scores: ArrayT,
        *,
        tokens: Ids | None = None,
        mask: Mask | None = None,
        last: bool = False,
    ) -> ArrayT:
        """The tokens [...] for scores [..., V] at the next position. See `draw`.

        A call that raises does not use up its position.
        """
        if last:
            scores = _last_position(scores)
        framework: Framework | None = NUMPY
        if type(scores) is not np.ndarray:
            if is_compiling():
                from tokensampler import torch_ops

                return torch_ops.call(self, self._handle, scores, tokens, mask)
            framework = find_framework(scores)
        if framework is None:
            scores = adopted(scores)
            framework = framework_of(scores)
        request = Request(scores, framework, self._seed, None, 0, tokens, mask)
        if self._chain.memory:
            return tokens_like(self._call_with_memory(request).token, scores)
        count = request.generated = self._position.take()
        if self._seed is not None:  # an unseeded call stays at 0, so that reseeding repeats it
            request.position = count
        try:
            token: ArrayT = self._run(request, None).token
        except BaseException:
            self._position.give_back(count)
            raise
        return token if type(scores) is np.ndarray else framework.tokens(token, scores)

    def reset(self) -> None:
        """Start over: the next call is position 0, and memory and prompts seen are forgotten."""
        with self._lock:
            self._position.next, self._state, self._prompts = 0, None, PromptCounts()

    def start(
        self,
        prompt: Ids | None = None,
        *,
        seed: int | None = None,
        stream: int | None = None,
        generated: Ids | None = None,
        grammar: Constraint | None = None,
        by_prompt: bool = False,
    ) -> Generation:
        """Begin one request of a generation loop. The sampler's own position does not move.

        Args:
            prompt: the ids before the first token, for penalties and hooks to see.
            seed: replaces the sampler's. With neither, the first step takes one.
            stream: 0 by default. Generations of one seed are independent if their streams differ.
            generated: the tokens that an earlier run wrote, to go on after them.
            grammar: a `tokensampler.grammar.Grammar` that the text has to follow.
            by_prompt: mix the prompt's ids into the seed, and by default take as the stream the
                number of times that this sampler has started that prompt in this way.
        """
        ids, written = prompt_ids(prompt) or (), prompt_ids(generated, "generated")
        chains = [engine.chain for engine in self._engines]
        if written and (memory := chains[0].memory or chains[-1].memory):
            raise ValueError(
                f"{memory} learns from the scores of each step, so it cannot resume "
                "from generated= alone: pickle or fork the Generation instead"
            )
        if any(math.prod(plan.shape) > 1 for chain in chains for plan in chain.plans):
            raise ValueError(
                "a generation is one row, but this sampler has settings for several: "
                "sampler.split(rows) gives a sampler for each"
            )
        if grammar is not None and not callable(getattr(grammar, "matcher", None)):
            raise TypeError(f"grammar must be a Grammar, but is {grammar!r:.60}")
        own_seed = self._seed if seed is None else seed
        seed = None if own_seed is None else one_key("seed", own_seed)
        own_stream = 0 if stream is None else one_key("stream", stream)
        if by_prompt:
            if seed is None:
                raise ValueError("by_prompt makes runs repeat, so it needs a seed, but has none")
            if written and stream is None:
                raise ValueError(
                    "by_prompt would count a resumed prompt as a new sample, so generated= needs "
                    "stream=: pass the stream that the earlier run reported"
                )
            seed = prompt_seed(seed, ids)
            own_stream = self._prompts.take(seed) if stream is None else own_stream
        generation = Generation(self, self._engines, ids, seed, own_stream, grammar)
        if written:
            generation.append(written)
        return generation

    def replace(self, **arguments: object) -> "Sampler":
        """A sampler at position 0, with these arguments of the constructor changed.

        It shares this one's single warning about bad rows, and its count of prompts.
        """
        kept, names = self._arguments(), [n for n in arguments if n in KEYWORDS or n == "order"]
        if names and self._keywords is None and "stages" not in arguments:
            raise ValueError(
                f"this sampler comes from stages, a config or a split, so {', '.join(names)} "
                "cannot be given to replace: replace its stages, or change what it was made from"
            )
        kept["stages"] = [stage for stage in self.stages if stage is not self.thinking]
        if self._keywords is not None and "stages" not in arguments:
            kept |= {"stages": None, **self._keywords}
        stages = arguments.get("stages")
        if not (isinstance(stages, Sequence) and any(isinstance(x, Thinking) for x in stages)):
            kept["thinking"] = self.thinking
        kept.update(arguments)
        other = Sampler(**kept)
        if other._engine.watch.policy == self._engine.watch.policy:
            other._make_engines(other.backend, self._engine.watch)
        other._prompts = self._prompts
        return other

    def split(self, rows: int) -> list["Sampler"]:
        """A sampler for each of so many rows, with that row's value of each setting and seed."""
        rows = COUNT.check("rows", rows) if rows else 0
        seeds = self._seed if isinstance(self._seed, list) else None
        if seeds is not None and np.shape(seeds) != (rows,):
            raise ValueError(f"seed must hold one seed for each of {rows} rows, but is {seeds}")
        if seeds is None and not any(x.shape for e in self._engines for x in e.chain.plans):
            return [self] * rows
        stages = [[stage_for_row(stage, row, rows) for stage in self.stages] for row in range(rows)]
        if (thinking := self.thinking) and thinking.sampler:
            for own, thinker in zip(stages, thinking.sampler.split(rows), strict=True):
                own[own.index(thinking)] = thinking.with_sampler(thinker)
        return [
            self.replace(
                stages=stages[row],
                vocab_size=for_row("vocab_size", self._chain.vocab_size, row, rows),
                seed=self._seed if seeds is None else seeds[row],
            )
            for row in range(rows)
        ]

    def draw(
        self,
        scores: ArrayT,
        *,
        position: Key = 0,
        seed: Key | None = None,
        stream: Key | None = None,
        tokens: Ids | None = None,
        mask: Mask | None = None,
        state: NDArray[np.float64] | None = None,
        last: bool = False,
        logprobs: int | None = None,
        probs: bool = False,
        model_logprob: bool = False,
    ) -> Draw[ArrayT]:
        """Draw at a given position, leaving the sampler as it is.

        Args:
            scores: [..., V], never changed.
            position, seed, stream: integers, or arrays that broadcast against the leading shape.
                `seed` replaces the sampler's. Without `stream`, the rows that seed and position
                do not tell apart get streams 0, 1, 2, ...
            tokens: the history, [length] for all rows or [rows, length]. Its last `position`
                ids count as generated, and the rest as the prompt.
            mask: an int32 grammar bitmask [rows, ceil(V / 32)].
            state: for a chain with memory, the `.state` of the draw at the position before.
            last: of scores [..., T, V] of rank 3 or more, take only the last position.
            logprobs: also report the token's log-probability, and this many of the best tokens.
            probs: also report what `probs` would.
            model_logprob: also report the token's log-probability under the plain softmax.
        """
        if last:
            scores = _last_position(scores)
        if type(scores) is not np.ndarray:
            if is_compiling():
                from tokensampler import torch_ops

                keywords: dict[str, Any] = dict(
                    position=position, seed=seed, stream=stream, tokens=tokens, mask=mask,
                    state=state, logprobs=logprobs, probs=probs, model_logprob=model_logprob,
                )  # fmt: skip
                if state is not None or self._chain.memory:  # a state is a NumPy array
                    return eagerly(self.draw, scores, **keywords)
                is_seeded = self._seed is not None
                return torch_ops.draw(self.draw, self._handle, is_seeded, scores, **keywords)
            scores = adopted(scores)
        if state is None and self._chain.memory:
            self._check_first(position)
        want = None if logprobs is None and not probs else want_for(logprobs, probs, scores)
        seed = self._seed if seed is None else seed
        framework = checked_framework(scores)
        request = Request(scores, framework, seed, stream, position, tokens, mask, state)
        outcome = self._run(request, want)
        if stream is not None and len(scores.shape) > 2:
            warn_if_positions_share(request)
        draw = make_draw(outcome, scores, logprobs)
        if model_logprob:
            draw.model_logprob = plain_logprob(scores, outcome.token, self.backend)
        return draw

    def probs(
        self,
        scores: ArrayT,
        *,
        position: Key = 0,
        seed: Key | None = None,
        stream: Key | None = None,
        tokens: Ids | None = None,
        mask: Mask | None = None,
        state: NDArray[np.float64] | None = None,
        last: bool = False,
    ) -> NDArray[np.float64]:
        """The exact distribution that `draw` samples with these arguments: float64 [..., V].

        Only XTC's coin makes it depend on the seed and the stream.
        """
        if (
            seed is None
            and self._seed is None
            and not any(x.chain.has_coins for x in self._engines)
        ):
            seed = 0  # leave the global generator alone
        draw = self.draw(
            scores, position=position, seed=seed, stream=stream, tokens=tokens, mask=mask,
            state=state, last=last, probs=True,
        )  # fmt: skip
        assert draw.probs is not None
        return draw.probs

    def explain(
        self,
        scores: ArrayT,
        *,
        position: Key = 0,
        seed: Key | None = None,
        stream: Key | None = None,
        tokens: Ids | None = None,
        mask: Mask | None = None,
        state: NDArray[np.float64] | None = None,
        last: bool = False,
        row: int | None = None,
        tokenizer: Tokenizer | None = None,
        top: int = 8,
    ) -> Explanation:
        """What each stage does in `draw` with these arguments. Print it, or show it in a notebook.

        Args:
            row: which row of a batch to explain, counted in C order.
            tokenizer: anything with `decode([id])`, to show each token's text.
            top: how many candidates to show from before the chain, and from after it.
        """
        scores, seed = (
            _last_position(scores) if last else adopted(scores),
            self._seed if seed is None else seed,
        )
        request = new_request(scores, seed, stream, position, tokens, mask, state)
        if state is None and self._chain.memory:
            self._check_first(position)
        engine = self._engine
        if self._chain.controls:
            number = row_number(row, request)
            shares = controlled.of_call(self._engines, request)
            engine, _, request = next(share for share in shares if share.rows[number])
        return explain(engine, request, row, tokenizer, top)

    def score(
        self,
        scores: ArrayT,
        tokens: Ids,
        *,
        prompt: Ids | None = None,
        seed: Key | None = None,
        stream: Key | None = None,
        position: Key | None = None,
        mask: Mask | None = None,
        grammar: Constraint | Sequence[Constraint | None] | None = None,
        kept: Ids | Sequence[Ids] | None = None,
    ) -> Scored[ArrayT]:
        """What the draws of these tokens reported, or would have. It is differentiable.

        Args:
            scores: [sequences, positions, V] or [positions, V].
            tokens: the id that follows each row of scores. Negative ids are padding.
            prompt: the ids before the first position, for all sequences or for each.
            seed, stream: as in `draw`, or one for each sequence.
            position: that of each token, as in `draw`; or as an integer or [sequences, 1], that of
                a sequence's first. By default it is 0.
            mask: the int32 bitmask [..., ceil(V / 32)] that each draw had.
            grammar: the one that all sequences followed, or one or None for each.
            kept: for each sequence, the ids that its rollout kept at each token. They take the
                place of the cuts and masks, so that none of them scores -inf.
        """
        if tokens is None:
            raise TypeError("tokens must be the ids to score, but is None")
        seed = self._seed if seed is None else seed
        inputs = tokens, prompt, seed, stream, position, mask, grammar, kept
        return scoring.score(scoring.Rollouts(self._engines, adopted(scores), *inputs))

    def kept_mask(
        self,
        scores: ArrayT,
        tokens: Ids | None = None,
        *,
        prompt: Ids | None = None,
        seed: Key | None = None,
        stream: Key | None = None,
        position: Key | None = None,
        mask: Mask | None = None,
        grammar: Constraint | Sequence[Constraint | None] | None = None,
    ) -> ArrayT:
        """Bools like the scores: which tokens survive. Padding keeps all. See `score`.

        `tokens` are those that were drawn, as in `score`, and not the history. Without them, the
        rows of scores [rows, V] are sequences at one position, whose history is `prompt`.
        """
        seed = self._seed if seed is None else seed
        inputs = tokens, prompt, seed, stream, position, mask, grammar
        return scoring.kept_mask(scoring.Rollouts(self._engines, adopted(scores), *inputs))

    def sample_target(
        self, logprobs: ArrayT, *, row_ids: Sequence[int], positions: Sequence[int]
    ) -> ArrayT:
        """mlx-vlm's hook: the tokens for [rows, V], each drawn at its position in stream row_id."""
        shape = tuple(new_request(logprobs).scores.shape)
        if len(shape) != 2 or not shape[0] == len(row_ids) == len(positions):
            raise ValueError(
                "row_ids and positions must each have one entry for each row of scores [rows, V], "
                f"but have {len(row_ids)} and {len(positions)} for scores of shape {shape}"
            )
        if stage := self._chain.memory or self._chain.follows_text:
            raise ValueError(
                f"{stage} follows one sequence, which sample_target cannot do: {_USE_THE_PAIR}"
            )
        if isinstance(self._seed, list):
            raise ValueError(
                f"seed must be one integer, since mlx-vlm's rows come and go, but is {self._seed}"
            )
        # A batch can give all its rows the id 0. Unseeded rows must be independent even so.
        stream, position = (None, 0) if self._seed is None else (row_ids, positions)
        generated = positions if self._seed is None else None
        request = new_request(logprobs, self._seed, stream, position, generated=generated)
        return tokens_like(self._engine.run(request).token, logprobs)

    def sample_proposal(
        self, logprobs: ArrayT, *, row_ids: Sequence[int], positions: Sequence[int]
    ) -> ArrayT:
        """mlx-vlm's hook: a column of each row of a drafter's candidates, at our temperature."""
        return self._proposer.sample_target(logprobs, row_ids=row_ids, positions=positions)

    def backend_for(self, scores: ArrayT) -> Choice:
        """Which back end a call on these scores would use, and why."""
        return self._chain.choice(self._engine.backend, new_request(adopted(scores), self._seed))

    @functools.cached_property
    def _proposer(self) -> "Sampler":
        # The columns are a drafter's candidates and not token ids, so a ban or a bias would hit the
        # wrong ones. Whatever is proposed, the text is that of sample_target.
        stages = [stage for stage in self.stages if isinstance(stage, Temperature)]
        return self.replace(stages=stages, vocab_size=None, thinking=None)

    def _check_first(self, position: Key) -> None:
        if key_part("position", position).any():
            raise ValueError(
                f"{self._chain.memory} has memory: after position 0, pass state=, which is the "
                ".state of the draw at the position before"
            )

    def _call_with_memory(self, request: Request) -> Outcome:
        with self._lock:  # each draw needs the state of the one before
            count, state, rows = self.position, self._state, math.prod(request.scores.shape[:-1])
            if state is not None and (not state.size or rows % state.size):
                raise ValueError(
                    f"{self._chain.memory} has memory of {state.size} rows, but the scores have "
                    f"{rows}: call reset() before another generation, or in mlx-lm {_USE_THE_PAIR}"
                )
            request.position = 0 if self._seed is None else count
            request.generated, request.state = count, state
            outcome = self._run(request, None)
            self._state, self._position.next = outcome.state, count + 1
        return outcome

    def _arguments(self) -> dict[str, Any]:
        """The arguments that make this sampler, less those at their defaults."""
        others = {
            "seed": (self._seed, None),
            "vocab_size": (self._chain.vocab_size, None),
            "backend": (self._engine.backend, "auto"),
            "on_invalid": (self._engine.watch.policy, "warn"),
        }
        changed = {name: value for name, (value, default) in others.items() if value != default}
        return {"stages": list(self.stages), **changed}

    def __repr__(self) -> str:
        return f"Sampler({', '.join(f'{k}={v!r}' for k, v in self._arguments().items())})"

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            state = None if self._state is None else self._state.tolist()
            saved = {"arguments": self._arguments(), "position": self.position, "state": state}
        return saved | {"keywords": self._keywords, "prompts": dict(self._prompts.counts)}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        Sampler.__init__(self, **saved["arguments"])
        self._position.next = saved["position"]
        self._state = None if saved["state"] is None else np.array(saved["state"], np.float64)
        # The first format has neither of these.
        self._keywords, self._prompts = saved.get("keywords"), PromptCounts(saved.get("prompts"))


def _last_position(scores: Array) -> Array:
    scores = adopted(scores)
    checked_framework(scores)
    if len(scores.shape) < 3 or scores.shape[-2] == 0:
        raise ValueError(
            "last=True takes the last position of scores [batch, positions, V], "
            f"but their shape is {tuple(scores.shape)}"
        )
    return part_of(scores, (..., -1, slice(None)))
