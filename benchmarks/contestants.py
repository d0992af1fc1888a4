"""Our sampler and the peers, each given its scores in its own kind of array."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import tokensampler as ts
from benchmarks import peers
from benchmarks.inputs import Feed
from benchmarks.timing import Contestant

OURS = "tokensampler"
PEERS = ("llama.cpp", "NumPy", "mlx-lm", "transformers")
NO_HISTORY = np.empty(0, np.int64)


def fed(feed: Feed, call: Callable[[], object]) -> Contestant:
    """A contestant whose call already knows the feed's buffer."""

    def prepare(index: int) -> Callable[[], object]:
        feed.load(index)
        return call

    return prepare


def ours(feed: Feed, stages: peers.Stages, history: np.ndarray = NO_HISTORY) -> Contestant:
    """The bare call of a seeded sampler, on a NumPy array."""
    sampler = ts.Sampler(stages=stages, seed=0, backend="cpu")
    tokens = {"tokens": history} if len(history) else {}
    return fed(feed, partial(sampler, feed.scores, **tokens))


def stepping(feed: Feed, generation: ts.Generation) -> Contestant:
    """`Generation.step`, in a text that never ends."""
    step = partial(generation.step, feed.scores[0])

    def prepare(index: int) -> Callable[[], object]:
        if generation.finished:
            generation.rewind(1)
        feed.load(index)
        return step

    return prepare


def peer(
    name: str, feed: Feed, stages: peers.Stages, history: np.ndarray = NO_HISTORY
) -> Contestant | None:
    """None if this peer lacks one of the stages."""
    match name:
        case "llama.cpp":
            chain = peers.llama_cpp_chain(stages, history)
            # A given history stays as it is, as it does for the others.
            return chain and fed(feed, chain.bind(feed.scores, accept=len(history) == 0))
        case "NumPy":
            sample = peers.numpy_sampler(stages)
            return sample and fed(feed, partial(sample, feed.scores))
        case "mlx-lm":
            sample = peers.mlx_lm_sampler(stages, history)
            return sample and _from_mlx(feed, sample)
        case "transformers":
            sample = peers.transformers_sampler(stages, history)
            return sample and fed(feed, partial(sample, torch.from_numpy(feed.scores)))
    raise ValueError(f"there is no peer called {name!r}")


def _from_mlx(feed: Feed, sample: Callable) -> Contestant:
    import mlx.core as mx

    def prepare(index: int) -> Callable[[], object]:
        feed.load(index)
        scores = mx.array(feed.scores)  # a copy, which is the one to have in the cache
        np.asarray(scores).max()
        return partial(sample, scores)

    return prepare
