"""The sampler's C++ core under sanitizers and on other instruction sets, as back ends to test."""

import dataclasses
import functools

import numpy as np

from tests.native.builds import Driver, program
from tokensampler.plan import Outcome

BUILDS = ("baseline", "sanitized", "neon", "neon-gcc")


def _fields(record):
    return [getattr(record, field.name) for field in dataclasses.fields(record)]


@functools.cache
def runner(build):
    """(plan, batch, want) -> Outcome."""
    driver = Driver(program(build, "sampler_driver.cpp", ["job.cpp"], ["engine.cpp"]))

    def run(plan, batch, want):
        outcome = Outcome.blank(plan, batch.scores.shape, want)
        arrays = _fields(batch) + _fields(outcome)
        for step in plan.steps:
            arrays += np.int32([step.op]), np.int32(step.ids), np.float64(step.values)
        driver.call(arrays, _fields(outcome))
        return outcome

    return run
