"""The back ends under test. A new one is added here and inherits the whole suite."""

import contextlib

import numpy as np

from tests import native
from tests.conformance.harness import TOKEN_ONLY, Subject, on_host
from tests.emulator import metal_device
from tokensampler import backends
from tokensampler.arrays import framework_of
from tokensampler.backends.request import Request

NAMES = ["cpu", "metal", *native.BUILDS]
REFERENCE = Subject("reference", on_host(backends.REFERENCE), slow=True)


def _on_metal(plan, scores, inputs, want):
    """Tokens alone come from MLX scores, as in a loop. The rest comes from scores on the host."""
    if want != TOKEN_ONLY:
        return on_host(backends.METAL)(plan, scores, inputs, want)
    import mlx.core as mx

    array = mx.array(scores.copy())
    array = array.view(mx.bfloat16) if scores.dtype == np.uint16 else array
    outcome = backends.METAL.run(plan, Request(array, framework_of(array), **inputs), want)
    outcome.token, outcome.status = np.array(outcome.token, np.int64), np.array(outcome.status)
    return outcome


@contextlib.contextmanager
def start(name):
    if name == "reference":
        yield REFERENCE
    elif name == "cpu":
        yield Subject(name, on_host(backends.CPU))
    elif name == "metal":
        with metal_device():
            yield Subject(name, _on_metal, slow=True)
    else:
        build = backends.HostBackend(native.runner(name))
        yield Subject(name, on_host(build), slow=name.startswith("neon"))
