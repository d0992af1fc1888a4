"""Whether there is a Metal GPU."""

import functools
import re
from typing import Any

from tokensampler.arrays.tracing import mlx as mlx

OLDEST_MLX = (0, 32, 1)  # earlier kernel caches mix up dtypes and sources


@functools.cache
def why_missing() -> str | None:
    try:
        mx = mlx()
    except ImportError:
        return "MLX is not installed"
    # `is_available` is true in every Metal build, even where there is no GPU, so count them too.
    if not (mx.metal.is_available() and mx.device_count(mx.gpu)):
        return "MLX finds no Metal device"
    if tuple(map(int, re.findall(r"\d+", mx.__version__)[:3])) < OLDEST_MLX:
        return f"MLX {mx.__version__} is older than {'.'.join(map(str, OLDEST_MLX))}"
    return None


@functools.cache
def find() -> Any:
    """The MLX device that runs our kernels, or None."""
    return None if why_missing() else mlx().gpu


def available() -> bool:
    return find() is not None


def is_default() -> bool:
    """MLX arrays have no device: they are "on the GPU" where operations go there by default."""
    return available() and bool(mlx().default_device() == find())
