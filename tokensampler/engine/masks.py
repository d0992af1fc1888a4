"""The bitmasks that a caller gives for the requests of a step."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokensampler.arrays import Array, adopted, dtype_name, framework_of
from tokensampler.backends.request import bitmask, refuse_flags, table
from tokensampler.engine.choice import stays_on_cpu


def masks_for_rows(mask: Array, rows: int, size: int, backend: str) -> Sequence[Array]:
    """None, or a one-dimensional bitmask over `size` ids, for each row.

    A mask stays on its device only if this back end can read it there.
    """
    if isinstance(mask, int):
        raise TypeError("mask must be an int32 array, or a list of them, but holds Python integers")
    if isinstance(mask, list | tuple):
        masks = [own if own is None else masks_for_rows(own, 1, size, backend)[0] for own in mask]
    else:
        mask = adopted(mask)
        framework = framework_of(mask, "mask")
        is_lazy = framework.is_lazy(mask) and not stays_on_cpu(backend, framework)
        if not is_lazy or dtype_name(mask) not in ("int32", "uint32"):
            mask = _plain(bitmask(mask), size)
        if len(mask.shape) not in (1, 2):
            raise ValueError(f"mask must be [words] or [rows, words], but is {tuple(mask.shape)}")
        masks = list(mask) if len(mask.shape) == 2 else [mask]
        masks *= rows if len(masks) == 1 else 1
    if len(masks) != rows:
        raise ValueError(f"mask must be for one row or for each of {rows}, but is for {len(masks)}")
    return masks


def on_host(mask: Array, size: int) -> NDArray[np.int32]:
    """One row's bitmask [words], in a form that the native core takes as it is."""
    if type(mask) is not np.ndarray or mask.ndim != 1 or mask.dtype != np.int32:
        mask = table("mask", bitmask(mask), (1,), 1)[0]
    return _plain(mask, size)


def _plain(words: NDArray[np.int32], size: int) -> NDArray[np.int32]:
    if words.shape[-1] == size:  # the native core leaves a word for each token to Python
        refuse_flags(words, size)
        words = words[..., : -(-size // 32)]
    return words if words.flags.c_contiguous and words.flags.aligned else words.copy()
