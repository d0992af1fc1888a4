"""Many draws from one distribution, by searching its stored fixed-point CDF."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tokensampler.arrays import adopted, dtype_name, framework_of, to_numpy
from tokensampler.arrays.tracing import mlx
from tokensampler.backends.cpu import cdf as native
from tokensampler.backends.metal import search as metal
from tokensampler.cdf.layout import Layout, Shape, categories_last, check_length, draw_layout
from tokensampler.cdf.randomness import is_mlx, is_traced, seed_of, seed_or_key
from tokensampler.typing import Array, ArrayT


def categorical(
    logits: ArrayT,
    axis: int = -1,
    shape: Sequence[int] | None = None,
    num_samples: int | None = None,
    key: Array | None = None,
    *,
    seed: int | None = None,
    replace: bool = True,
) -> ArrayT:
    """Draw uint32 indices from softmax(logits), as `mx.random.categorical` does.

    M draws from N categories take O(N + M) memory. The first +inf wins, NaN is masked, and a row
    of only NaN and -inf gives 0.

    Args:
        logits: a NumPy, torch or MLX array, never changed.
        axis: the axis of the categories. The other axes are the rows.
        shape: the shape of the result, to which the rows must broadcast. By default, theirs.
        num_samples: in place of `shape`, this many draws from each row, along a new last axis.
        key: two uint32 values. `mx.random.key(s)` gives the draws of `seed=s`.
        seed: in place of `key`, an integer below 2^64. With neither, the call takes a seed from
            the global generator of the logits' framework.
        replace: if false, a row's draws are all different, and each is in proportion to the
            weights of the categories that are left. A row with too few categories that have weight
            is refused, as is a call under `mx.compile` or `mx.vmap`.
    """
    logits = adopted(logits)
    framework = framework_of(logits, "logits")
    logits, rows, length = categories_last(logits, axis)
    layout = draw_layout(rows, shape, num_samples)
    table = (layout.rows, length)
    _check_replace(replace, layout.count, length)
    randomness = seed_or_key(key, seed, logits)
    if framework.name == "mlx" and is_traced(logits, randomness):
        if not replace:
            raise ValueError(
                "replace=False must count the categories that have weight, which cannot be done "
                "under mx.compile or mx.vmap: call it outside, on the whole batch"
            )
        from tokensampler.backends import traced_cdf

        scores = framework.float32_copy(logits).reshape(table)
        key = traced_cdf.key_of(randomness)
        return layout.from_rows(traced_cdf.categorical(scores, key, layout.count))
    scores = framework.read(logits).reshape(table)
    if replace:
        draws = native.categorical(scores, seed_of(randomness), layout.count)
    else:
        draws, drawn = native.without_replacement(scores, seed_of(randomness), layout.count)
        _check_drawn(drawn, layout.count, rows)
    return framework.from_numpy(np.asarray(layout.from_rows(draws), order="C"), logits)


def fixed_point_cdf(logits: ArrayT, axis: int = -1) -> ArrayT:
    """The inclusive uint64 CDF that `categorical` searches, with the categories last.

    Each row has the finest power-of-two grid on which its total fits, so the total exceeds 2^62.
    """
    logits = adopted(logits)
    framework = framework_of(logits, "logits")
    logits, rows, length = categories_last(logits, axis)
    table = (math.prod(rows), length)
    if framework.name == "mlx" and is_traced(logits):
        from tokensampler.backends import traced_cdf

        scores = framework.float32_copy(logits).reshape(table)
        return traced_cdf.fixed_point_cdf(scores).reshape(*rows, length)
    cdf = native.fixed_point_cdf(framework.read(logits).reshape(table))
    return framework.from_numpy(cdf.reshape(*rows, length), logits)


def categorical_search(cdf: ArrayT, bits: Array) -> ArrayT:
    """For each word, the first index whose CDF value exceeds floor(word * total / 2^width).

    Args:
        cdf: uint64 [..., N], never decreasing along a row, which is not checked. A row's total
            is its last value, and a total of 0 gives index 0.
        bits: uint32 or uint64 words [..., M]. The leading axes broadcast against the CDF's.

    Returns:
        uint32 [..., M], in the framework of `cdf`.
    """
    cdf, bits = adopted(cdf), adopted(bits)
    framework = framework_of(cdf, "cdf")
    _check_words("cdf", cdf, "uint64")
    _check_words("bits", bits, "uint32", "uint64")
    *rows, length = cdf.shape
    check_length("cdf", length, cdf.shape)
    try:
        shape = (*np.broadcast_shapes(rows, bits.shape[:-1]), bits.shape[-1])
    except ValueError:
        raise ValueError(
            "the leading axes of cdf and bits must broadcast, but their shapes are "
            f"{tuple(cdf.shape)} and {tuple(bits.shape)}"
        ) from None
    layout = Layout((*rows, 1), shape)
    if framework.name == "mlx" and (search := _lazy_search(cdf, bits)):
        mx = mlx()
        words = mx.broadcast_to(bits if is_mlx(bits) else mx.array(to_numpy(bits)), shape)
        return layout.from_rows(search(cdf.reshape(layout.rows, length), layout.to_rows(words)))
    words = layout.to_rows(np.broadcast_to(to_numpy(bits), shape))
    found = native.search(to_numpy(cdf).reshape(layout.rows, length), words)
    return framework.from_numpy(np.asarray(layout.from_rows(found), order="C"), cdf)


def _check_replace(replace: object, count: int, length: int) -> None:
    if not isinstance(replace, (bool, np.bool_)):
        raise TypeError(f"replace must be True or False, but is {replace!r}")
    if not replace and count > length:
        raise ValueError(
            f"replace=False cannot take {count} samples from a row of {length} categories"
        )


def _check_drawn(drawn: list[int], count: int, rows: Shape) -> None:
    if drawn and (fewest := min(drawn)) < count:
        index = [int(i) for i in np.unravel_index(drawn.index(fewest), rows)]
        raise ValueError(
            f"replace=False cannot take {count} samples from {f'row {index}' if rows else 'a row'} "
            f"in which the number of categories that have weight is {fewest}. A category has none "
            "if its logit is NaN or -inf, if its probability is below about 2^-64, or if another "
            "is the row's first +inf"
        )


def _check_words(name: str, array: Array, *dtypes: str) -> None:
    framework_of(array, name)
    if dtype_name(array) not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(dtypes)}, but has {array.dtype}")
    if not array.shape:
        raise ValueError(f"{name} must have at least one axis, but has shape ()")


def _lazy_search(cdf: Array, bits: Array) -> Callable[[Array, Array], Array] | None:
    """A search of MLX tables that reads nothing back, or None if the CPU is to do it."""
    if is_traced(cdf, bits):
        from tokensampler.backends import traced_cdf

        return traced_cdf.search
    return metal.search if metal.is_usable(dtype_name(bits)) else None
