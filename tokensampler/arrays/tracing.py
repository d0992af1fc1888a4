"""What can be learned of an MLX array without evaluating it."""

import functools
import io
import threading
from typing import Any

from tokensampler.arrays import Array


@functools.cache
def mlx() -> Any:
    import mlx.core

    return mlx.core


_probe = threading.local()


def _note_run(array: Array) -> Array:
    _probe.ran = True
    return array


def _compiled_probe() -> Any:
    """One for each thread, so that its traces go while the thread still holds the GIL.

    MLX's own clean-up of them comes later, races with Python's exit, and can abort the process.
    """
    if not hasattr(_probe, "compiled"):
        _probe.compiled = mlx().compile(_note_run, shapeless=True)
    return _probe.compiled


def _runs_again(array: Array) -> bool:
    for _ in range(2):
        _probe.ran = False
        _compiled_probe()(array)
        if not _probe.ran:
            return False
    return True


def is_traced(array: Array) -> bool:
    """Whether the array stands for an argument of mx.compile, mx.vmap or the like.

    MLX runs a compiled function's Python body once for each kind of input, but every time for
    such an array. (And for any array while compilation is disabled.)
    """
    return _runs_again(array) and not _runs_again(mlx().array(0))


def is_placeholder(array: Array) -> bool:
    """Whether it is traced and has no value, as under mx.compile and mx.vmap but not mx.grad."""
    try:
        if is_traced(array):
            mlx().eval(array)
    except ValueError:
        return True
    return False


def is_scheduled(array: Array) -> bool:
    """Whether mx.eval or mx.async_eval has reached this array, which cuts it from its graph.

    If not, MLX walks that graph by recursion, and a deep one overflows the stack: see `receipt`.
    """
    graph = io.StringIO()
    mlx().export_to_dot(graph, array)
    return "->" not in graph.getvalue()


def evaluated_with(array: Array, other: Array) -> Array:
    """The array, such that evaluating it evaluates the other too, and a new `receipt`."""
    mx = mlx()
    _probe.receipt = None if is_traced(other) else mx.stop_gradient(mx.array(0))
    return array if _probe.receipt is None else mx.depends(array, [other, _probe.receipt])


def receipt() -> Array | None:
    """An array that is scheduled along with this thread's last `evaluated_with`; None if traced.

    Its own graph is one operation, which takes no dispatch.
    """
    return _probe.receipt


def either_flags(first: Array, second: Array) -> Array:
    """first | second. Under mx.vmap, MLX's | is wrong if only one of them is mapped."""
    both = mlx().stack([first, second])
    return both[0] | both[1]
