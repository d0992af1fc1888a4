"""What can be learned of an MLX array without evaluating it."""

import functools
import io
import threading
from typing import Any

from tokensampler.arrays.base import Array


@functools.cache
def mlx() -> Any:
    import mlx.core

    return mlx.core


class _Probe(threading.local):
    """MLX runs a compiled function's Python body once for each kind of input, but every time for
    traced arrays. (And for any while compilation is disabled.)

    Each thread has its own, so that its traces go while the thread still holds the GIL. MLX's own
    clean-up of them comes later, races with Python's exit, and can abort the process.
    """

    def __init__(self) -> None:
        self.state: tuple[Any, list[None]] | None = None

    def start(self) -> tuple[Any, list[None]]:
        runs: list[None] = []

        def body(*arrays: Array) -> Array:
            runs.append(None)
            return arrays[0]

        self.state = mlx().compile(body, shapeless=True), runs
        return self.state


_probe = _Probe()


def is_traced(*arrays: Array) -> bool:
    """Whether any of them stands for an argument of mx.compile, mx.vmap or the like."""
    compiled, runs = _probe.state or _probe.start()
    compiled(*arrays)
    if not runs:
        return False

    def runs_again(*arrays: Array) -> bool:
        compiled(*arrays)
        runs.clear()
        compiled(*arrays)
        return bool(runs)

    found = runs_again(*arrays) and not runs_again(mlx().array(0))
    runs.clear()
    return found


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

    MLX has no call for this, but can print an array's graph. It walks that graph by recursion, so
    a deep one overflows the stack.
    """
    graph = io.StringIO()
    mlx().export_to_dot(graph, array)
    return "->" not in graph.getvalue()
