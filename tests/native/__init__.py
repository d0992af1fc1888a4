"""The sampler's C++ core under sanitizers and on other instruction sets, as back ends to test."""

import functools

import numpy as np

from tests.native.builds import Driver, program
from tokensampler.backends.cpu import batch_fields, outcome_fields
from tokensampler.plan import Outcome

BUILDS = ("baseline", "sanitized", "neon", "neon-gcc")


@functools.cache
def runner(build):
    """(plan, batch, want) -> Outcome."""
    driver = Driver(program(build, "sampler_driver.cpp", ["job.cpp"], ["engine.cpp"]))

    def run(plan, batch, want):
        outcome = Outcome.blank(plan, batch.scores.shape, want)
        arrays = [*batch_fields(batch), *outcome_fields(outcome)]
        for step in plan.steps:
            arrays += np.int32([step.op]), np.int32(step.ids), np.float64(step.values)
        driver.call(arrays, outcome_fields(outcome))
        return outcome

    return run
