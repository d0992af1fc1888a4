"""One call of a user's hook: the ids that it gets, and the check of what it gives back."""

from typing import cast

from tokensampler.arrays import Array, Tensor, find_framework, snapshot
from tokensampler.backends.request import Request, history
from tokensampler.backends.text import Text, is_texts
from tokensampler.extras import call_processor
from tokensampler.typing import Hook


def call_hook(hook: Hook, scores: Array, request: Request) -> Array:
    framework, shape, ids = request.framework, tuple(scores.shape), _ids_for(request, scores)
    result = call_processor(hook, ids, scores)
    if getattr(find_framework(result), "name", None) != framework.name:
        raise TypeError(
            f"the hook {hook!r} must return a {framework.name} array, "
            f"but returned {type(result).__name__}"
        )
    if tuple(result.shape) != shape:
        raise ValueError(
            f"the hook {hook!r} must return scores of shape {shape}, "
            f"but returned {tuple(result.shape)}"
        )
    return result


def _ids_for(request: Request, scores: Array) -> Array:
    """The history beside the scores, as a copy in case the hook writes to it."""
    framework, tokens = request.framework, cast(Array, request.tokens)
    if isinstance(request.tokens, Text):
        tokens = request.tokens.on_device(framework, scores)
    elif is_texts(request.tokens):
        tokens = history([text.history().array() for text in request.tokens])
    if tokens is None or (framework.name == "mlx" and find_framework(tokens) is framework):
        return snapshot(tokens)
    if getattr(tokens, "is_cuda", False) and tokens.device == getattr(scores, "device", None):
        return cast(Tensor, tokens).long().clone()
    return framework.from_numpy(history(tokens).copy(), scores)
