"""The native SIMD back end. `core/` is C++ that knows no Python; `binding/` joins the two."""

import numbers
import os
import weakref
from operator import attrgetter
from typing import Any

from tokensampler.backends.cpu import _core as _core
from tokensampler.plan import Batch, Outcome, Plan, Want

MOST_THREADS = 1024

Counter = _core.Counter
batch_fields, outcome_fields = attrgetter(*Batch.__slots__), attrgetter(*Outcome.__slots__)

_native_plans: "weakref.WeakKeyDictionary[Plan, Any]" = weakref.WeakKeyDictionary()


def native_plan(plan: Plan) -> Any:
    native = _native_plans.get(plan)
    if native is None:
        steps = [(int(step.op), step.ids, step.values) for step in plan.steps]
        settings = [] if plan.shape else plan.settings.ravel().tolist()
        native = _native_plans[plan] = _core.Plan(steps, settings)
    return native


def run(plan: Plan, batch: Batch, want: Want) -> Outcome:
    outcome = Outcome.blank(plan, batch.scores.shape, want)
    native_plan(plan).run(batch_fields(batch), outcome_fields(outcome))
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
    return int(_core.thread_limit())


_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
set_num_threads(min(_cores or 1, MOST_THREADS))
