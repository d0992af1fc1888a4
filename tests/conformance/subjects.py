"""The back ends under test. A new one is added here and inherits the whole suite."""

import contextlib

from tests.conformance.harness import Subject, on_host
from tests.emulator import metal_device
from tokensampler import backends

NAMES = ["cpu"] + ["metal"] * hasattr(backends, "METAL")
REFERENCE = Subject("reference", on_host(backends.REFERENCE), slow=True)


@contextlib.contextmanager
def start(name):
    if name == "reference":
        yield REFERENCE
    elif name == "cpu":
        yield Subject(name, on_host(backends.CPU))
    else:
        with metal_device():
            yield Subject(name, on_host(backends.METAL), slow=True)
