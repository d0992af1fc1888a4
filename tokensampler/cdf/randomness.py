"""A call's seed or key, and whether MLX is tracing it."""

import numpy as np

from tokensampler.arrays import Array, dtype_name, find_framework, framework_of, to_numpy
from tokensampler.arrays.tracing import mlx


def seed_or_key(key: Array | None, seed: object, logits: Array) -> int | Array:
    """A checked seed, or a key, whose values cannot be looked at yet because it may be traced."""
    if key is not None:
        if seed is not None:
            raise ValueError(f"give key or seed, not both, but there is a key and seed is {seed!r}")
        framework_of(key, "key")
        if key.shape != (2,) or dtype_name(key) != "uint32":
            raise ValueError(
                "key must be two uint32 values, as from mx.random.key, but has shape "
                f"{tuple(key.shape)} and dtype {key.dtype}"
            )
        return key if is_mlx(key) else seed_of(key)
    if seed is None:
        if is_mlx(logits):
            mx = mlx()
            return mx.random.randint(0, 2**31 - 1, (2,), mx.uint32)
        return framework_of(logits).fresh_seed()
    value = seed
    if not isinstance(seed, int) and find_framework(seed):
        if is_traced(seed):
            raise TypeError("seed must be an integer, but is a traced array: pass a key as key=")
        value = to_numpy(seed).tolist()
    error: type[Exception] = TypeError
    if isinstance(value, (int, np.integer)) and not isinstance(value, bool):
        if 0 <= int(value) < 1 << 64:
            return int(value)
        error = ValueError
    raise error(f"seed must be an integer from 0 to 2^64 - 1, but is {seed!r}")


def seed_of(randomness: int | Array) -> int:
    if isinstance(randomness, int):
        return randomness
    high, low = to_numpy(randomness).tolist()
    return int(high << 32 | low)


def is_mlx(value: object) -> bool:
    framework = find_framework(value)
    return framework is not None and framework.name == "mlx"


def is_traced(*values: object) -> bool:
    """Whether any is an MLX array inside a transformation. If not, they start to be evaluated."""
    if arrays := [value for value in values if is_mlx(value)]:
        try:
            mlx().async_eval(arrays)
        except ValueError as error:
            if "transformation" not in str(error):
                raise
            return True
    return False
