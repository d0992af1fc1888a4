"""One SIMD max pass over the scores, called from Python: the limit that we measure against."""

import ctypes
import functools
import platform
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from benchmarks.compiled import compile_and_load
from benchmarks.timing import Timing

NATIVE, NUMPY = "max pass, native", "max pass, NumPy"


@functools.cache
def _library() -> ctypes.CDLL:
    flags = ["-march=native"] if platform.machine() == "x86_64" else []
    library = compile_and_load(Path(__file__).with_suffix(".cpp"), "-pthread", *flags)
    library.max_pass.restype = library.max_pass_on_two_threads.restype = ctypes.c_float
    return library


def vector_bits() -> int:
    return _library().vector_bits()


def native(scores: np.ndarray, two_threads: bool = False) -> Callable[[], float]:
    """A call that finds the maximum of contiguous float32 `scores` as they then are."""
    function = _library().max_pass_on_two_threads if two_threads else _library().max_pass
    address = scores.ctypes.data_as(ctypes.c_void_p)
    return functools.partial(function, address, ctypes.c_size_t(scores.size))


def both(scores: np.ndarray) -> dict[str, Callable[[], object]]:
    return {NATIVE: native(scores), NUMPY: scores.max}


def limit(timings: Mapping[str, Timing]) -> float:
    """The median of the faster pass."""
    return min(timings[NATIVE].median, timings[NUMPY].median)
