"""The native SIMD back end. `core/` is C++ that knows no Python; `binding/` joins the two."""

import math
import numbers
import os
import weakref

import numpy as np

from tokensampler import _core as _core
from tokensampler.plan import Batch, Outcome, Plan, Want

MOST_THREADS = 1024

_native_plans: "weakref.WeakKeyDictionary[Plan, _core.Plan]" = weakref.WeakKeyDictionary()


def native_plan(plan: Plan) -> _core.Plan:
    if plan not in _native_plans:
        steps = [(op.name.lower(), op.kind.value, ids, values) for op, _, ids, values in plan.steps]
        rows = math.prod(plan.shape)
        if rows > 1 and len(plan.shape) > 1:  # then each batch brings its own table
            rows = 0
        settings = plan.settings.ravel().tolist() if rows else []
        _native_plans[plan] = _core.Plan(steps, settings, rows, plan.reach, plan.needs_history)
    return _native_plans[plan]


def run(plan: Plan, batch: Batch, want: Want) -> Outcome:
    seed, stream, position = batch.keys.T
    outcome = _core.run(
        native_plan(plan), batch.scores, seed, stream, position, batch.generated, batch.history,
        batch.mask, batch.state, want, None, batch.settings, batch.given,
    )  # fmt: skip
    if outcome is None:
        raise ValueError("a table of the batch does not fit its scores")
    outcome.token, outcome.status = np.asarray(outcome.token), np.asarray(outcome.status)
    return outcome


def set_num_threads(count: int) -> None:
    """Let a large batch use up to this many threads. The tokens do not depend on it."""
    problem = f"count must be a whole number from 1 to {MOST_THREADS}, but is {count!r}"
    if isinstance(count, bool) or not isinstance(count, numbers.Integral):
        raise TypeError(problem)
    if not 1 <= count <= MOST_THREADS:
        raise ValueError(problem)
    _core.set_thread_limit(int(count))


def get_num_threads() -> int:
    """The most threads that a call uses: at first, one for each core that the process may use."""
    return _core.thread_limit()


_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
set_num_threads(min(_cores or 1, MOST_THREADS))
