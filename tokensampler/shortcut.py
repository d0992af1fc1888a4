"""The short way to the native core, for the usual call: scores alone, one seed, no hooks.

It gives the tokens that `Chain.run` would, without building a request, a batch and an outcome.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from tokensampler.arrays import Array, check_shape, framework_of
from tokensampler.backends import cpu, metal
from tokensampler.engine.chain import Chain
from tokensampler.engine.invalid import Watch

Shortcut: TypeAlias = Callable[[Array, int, Watch], Array]
"""(scores, position, watch) -> tokens, or None if the scores may be on a Metal GPU."""


def make_shortcut(chain: Chain, backend: str, seed: object) -> Shortcut | None:
    if backend not in ("auto", "cpu") or isinstance(seed, list) or chain.plans[0].shape:
        return None
    if chain.hooks or chain.memory or chain.reads_history:
        return None
    sample, plan, ndarray = cpu._core.sample, cpu.native_plan(chain.plans[0]), np.ndarray

    def shortcut(scores: Array, position: int, watch: Watch) -> Array:
        if type(scores) is ndarray and seed is not None:
            ids = sample(plan, scores, seed, position, False)
            if ids is not None:
                return ids
        framework = framework_of(scores)
        if backend == "auto" and framework.name == "mlx" and metal.available():
            return None
        check_shape(scores.shape)
        host = framework.read(scores)
        key = (framework.fresh_seed(), 0) if seed is None else (seed, position)
        ids = sample(plan, host, *key, True)
        if type(ids) is tuple:
            ids, status = ids
            watch.see(np.frombuffer(status, np.uint8).reshape(ids.shape))
        return framework.tokens(ids, scores)

    return shortcut
