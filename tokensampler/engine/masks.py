"""The bitmask of each request of a step: the caller's, its grammar's, or both."""

from collections.abc import Sequence

from tokensampler.arrays import Array, adopted, framework_of
from tokensampler.backends.request import bitmask, refuse_flags, table
from tokensampler.engine.choice import stays_on_cpu
from tokensampler.engine.invalid import failure
from tokensampler.typing import Matcher


def masks_for_rows(mask: Array, rows: int, for_cuda: bool = False) -> Sequence[Array]:
    """None, or a one-dimensional bitmask, for each row."""
    if mask is None:
        return [None] * rows
    if isinstance(mask, int):
        raise TypeError("mask must be an int32 array, or a list of them, but holds Python integers")
    if isinstance(mask, list | tuple):
        masks = [None if own is None else masks_for_rows(own, 1, for_cuda)[0] for own in mask]
    else:
        mask = adopted(mask)
        if stays_on_cpu("cuda" if for_cuda else "auto", framework_of(mask, "mask")):
            mask = bitmask(mask)
        if len(mask.shape) not in (1, 2):
            raise ValueError(f"mask must be [words] or [rows, words], but is {tuple(mask.shape)}")
        masks = list(mask) if len(mask.shape) == 2 else [mask]
        masks *= rows if len(masks) == 1 else 1
    if len(masks) != rows:
        raise ValueError(f"mask must be for one row or for each of {rows}, but is for {len(masks)}")
    return masks


def under_grammar(matcher: Matcher, mask: Array, size: int, row: int) -> Array:
    """A bitmask of what the grammar and the mask both allow, or None for all."""
    try:
        allowed = matcher.mask()
    except ValueError as error:
        raise failure(f"the grammar leaves no token to draw: {error}", [row]) from error
    if allowed is None or mask is None:
        return mask if allowed is None else allowed
    words = table("mask", bitmask(mask), (1,), 1)[0]
    refuse_flags(words, size)
    return words[: len(allowed)] & allowed[: len(words)]
