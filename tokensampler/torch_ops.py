"""A sampler's calls as torch custom operators, which torch.compile does not look into.

The first call under torch.compile imports this module, and so registers them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tokensampler.arrays import fresh_seed
from tokensampler.engine.handles import BY_HANDLE, eagerly
from tokensampler.results.draw import Draw
from tokensampler.typing import ArrayT, Ids, Mask

# An operator that changes a count or the global generator claims to write to this tensor. So the
# compiler keeps such calls in their order, and neither merges nor drops any.
_ORDER = torch.zeros((), device="cpu")

# Python runs in each operator, and may read tensors back. A CUDA graph would skip that.
_TAGS = tuple(getattr(torch.Tag, name) for name in ["cudagraph_unsafe"] if hasattr(torch.Tag, name))


def _define(schema: str, real: Callable[..., object], fake: Callable[..., object]) -> None:
    name, _, signature = schema.partition("(")
    torch.library.define(f"tokensampler::{name}", f"({signature}", tags=_TAGS)
    torch.library.impl(f"tokensampler::{name}", "default", real)
    torch.library.register_fake(f"tokensampler::{name}", fake)


def _call(
    order: Tensor, handle: int, scores: Tensor, tokens: Tensor | None, mask: Tensor | None
) -> Tensor:
    return BY_HANDLE[handle](scores, tokens=tokens, mask=mask).contiguous()


def _fake_call(order: Tensor, handle: int, scores: Tensor, *others: object) -> Tensor:
    return scores.new_empty(scores.shape[:-1], dtype=torch.int64)


_INPUTS = ("position", "seed", "stream", "tokens", "mask")


def _fields(logprobs: int | None, model_logprob: bool) -> list[str]:
    reports = [] if logprobs is None else ["logprob", "top_tokens", "top_logprobs"]
    return ["token", "status", *reports, *(["model_logprob"] if model_logprob else [])]


def _draw(
    handle: int, scores: Tensor, logprobs: int | None, model_logprob: bool, *inputs: Tensor | None
) -> list[Tensor]:
    given = dict(zip(_INPUTS, inputs, strict=True))
    found = BY_HANDLE[handle].draw(scores, logprobs=logprobs, model_logprob=model_logprob, **given)
    return [getattr(found, name).contiguous() for name in _fields(logprobs, model_logprob)]


def _fake_draw(
    handle: int, scores: Tensor, logprobs: int | None, model_logprob: bool, *inputs: object
) -> list[Tensor]:
    types = {"token": torch.int64, "status": torch.uint8, "top_tokens": torch.int64}
    return [
        scores.new_empty(
            (*scores.shape[:-1], *([logprobs] if name.startswith("top_") else [])),
            dtype=types.get(name, torch.float32),
        )
        for name in _fields(logprobs, model_logprob)
    ]


_define(
    "call(Tensor(a!) order, SymInt handle, Tensor scores, Tensor? tokens, Tensor? mask) -> Tensor",
    _call,
    _fake_call,
)
_define(
    "draw(SymInt handle, Tensor scores, int? logprobs, bool model_logprob, "
    f"{', '.join(f'Tensor? {name}' for name in _INPUTS)}) -> Tensor[]",
    _draw,
    _fake_draw,
)
_define(
    "fresh_seed(Tensor(a!) order) -> Tensor",
    lambda order: torch.tensor(fresh_seed(order), device="cpu"),
    lambda order: order.new_empty((), dtype=torch.int64),
)


def _are_tensors(scores: object, *inputs: object) -> bool:
    """Whether all can be arguments of an operator. An integer can, as `_tensor` gives it."""
    usable = [x is None or isinstance(x, (Tensor, int)) for x in inputs]
    return isinstance(scores, Tensor) and all(usable)


def _tensor(value: Any) -> Tensor | None:
    """An integer stays on the host, where it is checked as ever."""
    if not isinstance(value, int):
        return value
    return torch.tensor(value, dtype=torch.uint64 if value >= 1 << 63 else None, device="cpu")


def call(
    eager: Callable[..., ArrayT], handle: int, scores: ArrayT, tokens: Ids | None, mask: Mask | None
) -> ArrayT:
    """`Sampler.__call__`. The sampler counts when the graph runs, and not when it is traced."""
    if not _are_tensors(scores, tokens, mask):
        return eagerly(eager, scores, tokens=tokens, mask=mask)
    token: ArrayT = torch.ops.tokensampler.call(
        _ORDER, handle, torch.detach(scores), _tensor(tokens), _tensor(mask)
    )
    return token


def draw(
    eager: Callable[..., Draw[ArrayT]],
    handle: int,
    is_seeded: bool,
    scores: ArrayT,
    **keywords: Any,
) -> Draw[ArrayT]:
    """`Sampler.draw` without a state. Probabilities are a NumPy array, so they break the graph."""
    inputs = {name: keywords[name] for name in _INPUTS}
    if keywords["probs"] or not _are_tensors(scores, *inputs.values()):
        return eagerly(eager, scores, **keywords)
    if inputs["seed"] is None and not is_seeded:
        inputs["seed"] = torch.ops.tokensampler.fresh_seed(_ORDER)
    reports = keywords["logprobs"], keywords["model_logprob"]
    tensors = [_tensor(value) for value in inputs.values()]
    found = torch.ops.tokensampler.draw(handle, torch.detach(scores), *reports, *tensors)
    return Draw(**dict(zip(_fields(*reports), found, strict=True)))
