"""The sampler's C++ core under sanitizers and on other instruction sets, as back ends to test."""

import dataclasses
import functools

import numpy as np

from tests.native.builds import Driver, program
from tokensampler.plan import Outcome

BUILDS = ("baseline", "sanitized", "neon", "neon-gcc")


@functools.cache
def runner(build):
    """(plan, batch, want) -> Outcome."""
    driver = Driver(
        program(build, "sampler_driver.cpp", ["job.cpp", "history.cpp"], ["engine.cpp"])
    )

    def run(plan, batch, want):
        outcome = Outcome.blank(plan, batch.scores.shape, want)
        outputs = [getattr(outcome, field.name) for field in dataclasses.fields(outcome)]
        arrays = [*(getattr(batch, field.name) for field in dataclasses.fields(batch)), *outputs]
        for step in plan.steps:
            kind = np.int32([step.op, step.op.kind])
            arrays += kind, np.int32(step.ids), np.float64(step.values)
        driver.call(arrays, outputs)
        return outcome

    return run
