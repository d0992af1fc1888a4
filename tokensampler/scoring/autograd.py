"""Results from the host, joined to torch's or MLX's graph with a backward pass of our own."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from tokensampler.arrays import Array, Tensor, framework_of, to_numpy
from tokensampler.arrays.dtensor import gathered

Backward: TypeAlias = Callable[[Sequence[Array]], Iterator[NDArray[np.float32]]]
"""From the NumPy gradients of the results to that of the scores, a position at a time."""


def is_recording(scores: Array) -> bool:
    """Whether torch will want a gradient. MLX says so only when it asks for one."""
    if framework_of(scores).name != "torch":
        return False
    return bool(cast(Tensor, scores).requires_grad and sys.modules["torch"].is_grad_enabled())


def attached(scores: Array, results: Sequence[Array], backward: Backward) -> Sequence[Array]:
    if is_recording(scores):
        results = _torch_function().apply(gathered(scores), results, backward)
    elif framework_of(scores).name == "mlx":
        results = _mlx_function(tuple(results), backward)(scores)
    return results


@functools.cache
def _torch_function() -> Any:
    torch = sys.modules["torch"]

    def forward(context: Any, scores: Array, results: Array, backward: Backward) -> Array:
        context.save_for_backward(scores)  # so that torch objects if they have changed by then
        context.by_position = backward
        return tuple(result.clone() for result in results)

    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, *incoming: Array) -> tuple[Array, None, None]:
        (scores,) = context.saved_tensors
        gradient = scores.new_empty(scores.shape)
        for t, values in enumerate(context.by_position([*map(to_numpy, incoming)])):
            gradient[..., t, :] = torch.from_numpy(values).view(*scores.shape[:-2], -1)
        return gradient, None, None

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Score", (torch.autograd.Function,), methods)


def _mlx_function(results: tuple[Array, ...], backward: Backward) -> Any:
    mx = sys.modules["mlx.core"]

    def vjp(scores: Array, incoming: Array, _: Array) -> Array:
        gradient = np.empty(scores.shape, np.float32)
        for t, values in enumerate(backward([*map(to_numpy, incoming)])):
            gradient[..., t, :] = values.reshape(*scores.shape[:-2], -1)
        return mx.array(gradient).astype(scores.dtype, stream=mx.cpu)

    function = mx.custom_function(lambda scores: results)
    function.vjp(vjp)
    return function
