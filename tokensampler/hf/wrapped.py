"""transformers' logits processors as hooks, for scores of any framework and rank."""

import functools
import threading
from typing import Any

import numpy as np
import torch

from tokensampler.arrays import Array, check_shape, framework_of, to_numpy
from tokensampler.backends.request import history, table
from tokensampler.hf.histories import Ids, is_same_request, starts_with
from tokensampler.hf.stateful import Guarded, Template, may_keep_state
from tokensampler.stages.settings import prompt_ids


def wrap(processor: Any, *, prompt: Any = None, stateless: bool = False) -> "Wrapped":
    """A transformers logits processor, or a list of them, as a hook `(tokens, scores) -> scores`.

    The hook is an mlx-lm logits processor and a stage of a Sampler. A processor that changes its
    own attributes when called is copied afresh for each request, and raises on a rewind.

    Args:
        prompt: the prompt's token ids, for loops that leave some of them out of the history.
        stateless: run the processor itself and allow rewinds, since it keeps at most a cache.
    """
    if not isinstance(stateless, bool):
        raise TypeError(f"stateless must be True or False, but is {stateless!r}")
    prompt = prompt_ids(prompt)
    return Wrapped(_flatten(processor), prompt, stateless)


def _flatten(processor: Any) -> list[Any]:
    if isinstance(processor, list | tuple):
        return [each for part in processor for each in _flatten(part)]
    if not callable(processor) or isinstance(processor, type):
        raise TypeError(
            "processor must be an instance of a logits processor, such as "
            f"NoRepeatNGramLogitsProcessor(3), or a list of them, but is {processor!r}"
        )
    return [processor]


class Wrapped:
    """Gives processors what transformers would: int64 ids [rows, n], float32 scores [rows, V]."""

    def __init__(self, processors: list[Any], prompt: tuple[int, ...] | None, stateless: bool):
        self._processors, self._prompt, self._stateless = processors, prompt, stateless
        self._templates = [
            Template(each) if not stateless and may_keep_state(each) else None
            for each in processors
        ]
        self._lock = threading.Lock()  # shared with the copies, as stateless processors are
        self._reset(one_request=False)

    def _reset(self, one_request: bool) -> None:
        self._one_request = one_request
        self._guards: dict[tuple[int, int | None], Guarded] = {}
        self._restorer = _PromptRestorer(self._prompt) if self._prompt else None

    def _for_request(self) -> "Wrapped":
        """A copy that has seen nothing, for one request. Generation loops call this."""
        fresh = object.__new__(Wrapped)
        vars(fresh).update(vars(self))
        fresh._reset(one_request=True)
        return fresh

    def __call__(self, tokens: Any, scores: Array) -> Array:
        """Float32 scores of the same framework, device and shape. The arguments are not changed."""
        framework = framework_of(scores)
        check_shape(scores.shape)
        shape = tuple(scores.shape)
        rows = framework.float32_copy(scores)
        if framework.name != "torch":
            rows = torch.from_numpy(np.array(to_numpy(rows)))
        rows = rows.reshape(-1, shape[-1])
        if len(rows):
            with self._lock, torch.no_grad():
                rows = self._process(tokens, rows, shape[:-1])
        rows = rows.reshape(shape)
        return rows if framework.name == "torch" else framework.from_numpy(rows.numpy(), scores)

    def _process(self, tokens: Any, scores: Any, leading: tuple[int, ...]) -> Any:
        if tokens is None:
            try:
                return self._run(None, scores)
            except (AttributeError, TypeError) as error:
                raise ValueError(
                    f"{self} needs the tokens so far: pass tokens=, or in mlx-lm pass "
                    "**tokensampler.mlx_lm.generation_kwargs(sampler) instead of sampler="
                ) from error
        ids = table("tokens", history(tokens), leading, 1)
        if self._restorer:
            ids = self._restorer.restore(ids)
        ids = np.repeat(ids, len(scores) // len(ids), axis=0)
        if ids.size == 0 or ids.min() >= 0:
            return self._run(ids, scores)
        # Processors know nothing of padding, so each row runs alone with its real tokens.
        return torch.cat(
            [self._run(own[None, own >= 0], scores[row, None], row) for row, own in enumerate(ids)]
        )

    def _run(self, ids: Ids | None, scores: Any, row: int | None = None) -> Any:
        input_ids = None if ids is None else torch.tensor(ids, device=scores.device)
        shape = tuple(scores.shape)
        for number, processor in enumerate(self._processors):
            if template := self._templates[number]:
                if (number, row) not in self._guards:
                    self._guards[number, row] = Guarded(template, self._one_request)
                processor = self._guards[number, row].processor_for(ids)
            scores = processor(input_ids, scores)
            if not isinstance(scores, torch.Tensor) or scores.shape != shape:
                raise ValueError(
                    f"{type(processor).__name__} must return a tensor of shape {shape}, but "
                    f"returned {type(scores).__name__} of shape {getattr(scores, 'shape', None)}"
                )
        return scores.float()

    def __repr__(self) -> str:
        names = [getattr(each, "__name__", type(each).__name__) for each in self._processors]
        return f"wrap({names[0]})" if len(names) == 1 else f"wrap([{', '.join(names)}])"

    def __reduce__(self) -> tuple[Any, ...]:
        remake = functools.partial(wrap, prompt=self._prompt, stateless=self._stateless)
        return remake, (self._processors,)


class _PromptRestorer:
    """Puts back the start of the prompt, which mlx-lm omits with a draft model or a cache."""

    def __init__(self, prompt: tuple[int, ...]) -> None:
        self._prompt = np.array([prompt], np.int64)
        self._seen: tuple[Ids, Ids] | None = None  # the first and the last ids of this request
        self._missing = 0

    def restore(self, ids: Ids) -> Ids:
        if len(ids) != 1:
            raise ValueError(f"prompt= is for one sequence, but tokens has {len(ids)} rows")
        ids = ids.copy()
        if self._seen and is_same_request(ids, *self._seen):
            self._seen = self._seen[0], ids
        else:
            self._missing, self._seen = self._count_missing(ids), (ids, ids)
        return np.concatenate([self._prompt[:, : self._missing], ids], axis=1)

    def _count_missing(self, ids: Ids) -> int:
        if starts_with(ids, self._prompt):
            return 0
        missing = self._prompt.shape[1] - ids.shape[1]
        if missing < 0 or not np.array_equal(self._prompt[:, missing:], ids):
            raise ValueError(
                "prompt= must be the ids of the prompt in use, but it ends in "
                f"{self._prompt[0, -5:].tolist()} and the tokens in {ids[0, -5:].tolist()}"
            )
        return int(missing)
