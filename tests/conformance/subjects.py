"""The back ends under test. A new one is added here and inherits the whole suite."""

import contextlib

from tests import native
from tests.conformance.harness import Subject, on_host
from tests.emulator import metal_device
from tokensampler import backends

NAMES = ["cpu", *["metal"] * hasattr(backends, "METAL"), *native.BUILDS]
REFERENCE = Subject("reference", on_host(backends.REFERENCE), slow=True)


@contextlib.contextmanager
def start(name):
    if name == "reference":
        yield REFERENCE
    elif name == "cpu":
        yield Subject(name, on_host(backends.CPU))
    elif name == "metal":
        with metal_device():
            yield Subject(name, on_host(backends.METAL), slow=True)
    else:
        build = backends.HostBackend(native.runner(name))
        yield Subject(name, on_host(build), slow=name.startswith("neon"))
