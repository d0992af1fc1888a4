"""From weights to a token."""

import numpy as np
from numpy.typing import NDArray

from tokensampler.reference.arithmetic import mulhi
from tokensampler.reference.philox import Key


def draw(weights: NDArray[np.uint64], key: Key, first_word: int = 0) -> int:
    """Search the CDF over the bits of the token id, highest first, with a fresh word for each.

    Bit b takes word b, and a half with no mass is never entered, so masked ids at the end of the
    row change nothing.
    """
    token = 0
    for bit in reversed(range((len(weights) - 1).bit_length())):
        half = 1 << bit
        left = int(weights[token : token + half].sum())
        right = int(weights[token + half : token + 2 * half].sum())
        if mulhi(key.word(first_word + bit), left + right) >= left:
            token += half
    return token
