"""One SIMD max pass over the scores, called from Python: the limit that we measure against."""

import ctypes
import functools
import platform
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.compiled import compile_and_load


@functools.cache
def _library() -> ctypes.CDLL:
    flags = ["-march=native"] if platform.machine() == "x86_64" else []
    library = compile_and_load(Path(__file__).with_suffix(".cpp"), *flags)
    library.max_pass.restype = ctypes.c_float
    return library


def vector_bits() -> int:
    return _library().vector_bits()


def native(scores: np.ndarray) -> Callable[[], float]:
    """A call that finds the maximum of contiguous float32 `scores` as they then are."""
    address = scores.ctypes.data_as(ctypes.c_void_p)
    return functools.partial(_library().max_pass, address, ctypes.c_size_t(scores.size))
