"""The sampler's C++ core under sanitizers and on other instruction sets, as back ends to test."""

import dataclasses
import functools

import numpy as np

from tests.native.builds import Driver, program
from tokensampler.plan import Outcome

BUILDS = ("baseline", "sanitized", "neon", "neon-gcc")

# The fields that the core fills, in the order of its own Outcome.
OUTCOME = (
    *("token", "status", "state", "mass", "weight", "cut", "top_ids", "top_weights", "weights"),
    *("scores", "temperature", "surprise", "entropy", "kept"),
)


@functools.cache
def runner(build):
    """(plan, batch, want) -> Outcome. sampler_driver.cpp says what rivals are."""
    driver = Driver(
        program(build, "sampler_driver.cpp", ["job.cpp", "history.cpp"], ["engine.cpp"])
    )

    def run(plan, batch, want, rivals=(None, None, None)):
        outcome = Outcome.blank(plan, batch.scores.shape, want)
        outputs = [getattr(outcome, name) for name in OUTCOME]
        arrays = [*(getattr(batch, field.name) for field in dataclasses.fields(batch)), *outputs]
        arrays += rivals
        for step in plan.steps:
            kind = np.int32([step.op.kind, *step.op.name.lower().encode()])
            arrays += kind, np.int32(step.ids), np.float64(step.values)
        driver.call(arrays, outputs)
        return outcome

    return run
