"""llama.cpp's samplers, with no model: a peer for the differential tests and the benchmarks.

    chain = Chain(penalties(64, repeat=1.1), top_k(40), temp(0.8), dist(seed=1))
    chain.accept(history)
    left = chain.apply(row)    # left.ids, left.logits, left.probs, left.token

The library is looked for in $LLAMA_CPP_PREFIX, or else in build/llama, where this puts it:

    micromamba create -p build/llama -c conda-forge 'llama.cpp=*=cpu*'
"""

import functools
import os
import weakref
from ctypes import c_bool, c_char_p, c_int, c_void_p
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.compiled import BUILD, compile_and_load

PREFIX = Path(os.environ.get("LLAMA_CPP_PREFIX") or BUILD / "llama").resolve()
_HEADER = PREFIX / "include" / "llama.h"
_SIGNATURES = {
    "chain_new": (c_void_p,),
    "chain_free": (None, c_void_p),
    "chain_add": (c_bool, c_void_p, c_char_p, c_void_p, c_int),
    "chain_accept": (None, c_void_p, c_void_p, c_int),
    "chain_apply": (c_int, c_void_p, c_void_p, c_int),
    "chain_sample": (None, c_void_p, c_void_p, c_int, c_int, c_bool, c_void_p),
    "chain_count_left": (c_int, c_void_p),
    "chain_copy_left": (None, c_void_p, c_void_p, c_void_p, c_void_p),
}


def available():
    return _HEADER.exists()


def version():
    """The build number, if the library came from conda-forge."""
    records = PREFIX.glob("conda-meta/llama.cpp-*.json")
    return next((f"b{record.name.split('-')[1]}" for record in records), "(unknown build)")


@functools.cache
def _shim():
    shim = compile_and_load(
        Path(__file__).with_suffix(".cpp"),
        f"-I{_HEADER.parent}",
        f"-L{PREFIX / 'lib'}",
        f"-Wl,-rpath,{PREFIX / 'lib'}",
        "-lllama",
        depends=[_HEADER],
    )
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(shim, name)
        function.restype, function.argtypes = result, arguments
    return shim


# Each stage is the name of a llama_sampler_init_* function, followed by numbers.


def greedy():
    return ("greedy",)


def dist(seed=0):
    return "dist", seed


def top_k(k):
    return "top_k", k


def top_p(p, min_keep=1):
    return "top_p", p, min_keep


def min_p(p, min_keep=1):
    return "min_p", p, min_keep


def typical(p, min_keep=1):
    return "typical", p, min_keep


def temp(t):
    return "temp", t


def temp_ext(t, delta, exponent=1.0):
    """Dynamic temperature, from t - delta to t + delta."""
    return "temp_ext", t, delta, exponent


def xtc(probability, threshold, min_keep=1, seed=0):
    return "xtc", probability, threshold, min_keep, seed


def top_n_sigma(n):
    return "top_n_sigma", n


def mirostat_v2(tau, eta, seed=0):
    """Selects a token, and learns from it in the same step."""
    return "mirostat_v2", tau, eta, seed


def adaptive_p(target, decay, seed=0):
    """Selects a token, and learns from it once it is accepted."""
    return "adaptive_p", target, decay, seed


def penalties(last_n, repeat=1.0, frequency=0.0, presence=0.0):
    return "penalties", last_n, repeat, frequency, presence


def dry(multiplier, base=1.75, allowed_length=2, last_n=4096, breakers=()):
    """Each breaker is a sequence of token ids."""
    ids = [i for breaker in breakers for i in (*breaker, -1)]
    return "dry", multiplier, base, allowed_length, last_n, *ids


def logit_bias(vocab_size, bias):
    return "logit_bias", vocab_size, *(number for pair in bias.items() for number in pair)


class Candidates(NamedTuple):
    """What a chain left, in its order. Some stages drop a token, and some set its logit to -inf."""

    ids: np.ndarray
    logits: np.ndarray
    probs: np.ndarray  # as the last stage that needed them left them: end with `dist` to use them
    token: int | None  # None if no stage selects one


class Chain:
    def __init__(self, *stages):
        self._shim = _shim()
        self._handle = self._shim.chain_new()
        weakref.finalize(self, self._shim.chain_free, self._handle)
        for name, *numbers in stages:
            array = np.array(numbers, np.float64)
            if not self._shim.chain_add(self._handle, name.encode(), array.ctypes.data, array.size):
                raise ValueError(f"llama.cpp has no stage called {name!r}")

    def accept(self, tokens):
        """Add one token or several to the history."""
        tokens = np.ascontiguousarray(tokens, np.int32)
        self._shim.chain_accept(self._handle, tokens.ctypes.data, tokens.size)

    def apply(self, row):
        """Run the chain on scores [V]. The selected token is not accepted."""
        row = np.ascontiguousarray(row, np.float32)
        token = self._shim.chain_apply(self._handle, row.ctypes.data, row.size)
        count = self._shim.chain_count_left(self._handle)
        columns = [np.empty(count, dtype) for dtype in (np.int32, np.float32, np.float32)]
        self._shim.chain_copy_left(self._handle, *(column.ctypes.data for column in columns))
        return Candidates(*columns, None if token < 0 else token)

    def bind(self, scores, accept=True):
        """A function of no arguments that draws from float32 `scores` [B, V] as they then are.

        The addresses are worked out here, so that timing it times little but llama.cpp.
        """
        if scores.dtype != np.float32 or not scores.flags.c_contiguous:
            raise ValueError("scores must be contiguous float32")
        tokens = np.empty(len(scores), np.int32)
        arguments = (
            scores.ctypes.data_as(c_void_p),
            *scores.shape,
            accept,
            tokens.ctypes.data_as(c_void_p),
        )

        def sample():
            self._shim.chain_sample(self._handle, *arguments)
            return tokens

        return sample
