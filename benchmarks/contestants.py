"""Our sampler, the peers and the max pass, each given its scores in its own kind of array."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch

import tokensampler as ts
from benchmarks import max_pass, peers
from benchmarks.inputs import Feed
from benchmarks.timing import Contestant

OURS = "tokensampler"
NO_HISTORY = np.empty(0, np.int64)


def our_sampler(stages: peers.Stages) -> ts.Sampler:
    return ts.Sampler(stages=stages, seed=0, backend="cpu")


def fed(feed: Feed, call: Callable[[], object]) -> Contestant:
    """A contestant whose call already knows the feed's buffer."""

    def prepare(index: int) -> Callable[[], object]:
        feed.load(index)
        return call

    return prepare


def from_numpy(feed: Feed, sample: Callable) -> Contestant:
    return fed(feed, partial(sample, feed.scores))


def from_torch(feed: Feed, sample: Callable, dtype: torch.dtype = torch.float32) -> Contestant:
    return fed(feed, partial(sample, torch.from_numpy(feed.scores).view(dtype)))


def from_mlx(feed: Feed, sample: Callable) -> Contestant:
    import mlx.core as mx

    def prepare(index: int) -> Callable[[], object]:
        feed.load(index)
        scores = mx.array(feed.scores)  # a copy, which is the one to have in the cache
        np.asarray(scores).max()
        return partial(sample, scores)

    return prepare


def max_passes(feed: Feed) -> dict[str, Contestant]:
    return {name: fed(feed, call) for name, call in max_pass.both(feed.scores).items()}


def peer(
    name: str, feed: Feed, stages: peers.Stages, history: np.ndarray = NO_HISTORY
) -> Contestant | None:
    """None if this peer lacks one of the stages."""
    match name:
        case "llama.cpp":
            chain = peers.llama_cpp_chain(stages, feed.scores.shape[1], history)
            # A given history stays as it is, as it does for the others.
            return chain and fed(feed, chain.bind(feed.scores, accept=len(history) == 0))
        case "NumPy":
            sample = peers.numpy_sampler(stages)
            return sample and from_numpy(feed, sample)
        case "mlx-lm":
            sample = peers.mlx_lm_sampler(stages, history)
            return sample and from_mlx(feed, sample)
        case "transformers":
            sample = peers.transformers_sampler(stages, history)
            return sample and from_torch(feed, sample)
    raise ValueError(f"there is no peer called {name!r}")


def able_peers(
    names: Iterable[str], feed: Feed, stages: peers.Stages, history: np.ndarray = NO_HISTORY
) -> dict[str, Contestant]:
    """Those of these peers that have all the stages."""
    return {name: found for name in names if (found := peer(name, feed, stages, history))}
