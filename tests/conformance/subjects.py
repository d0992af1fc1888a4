"""The back ends under test. A new one is added here and inherits the whole suite."""

import contextlib

from tests.conformance.harness import Subject, on_host
from tokensampler import backends

NAMES = ["cpu"]


@contextlib.contextmanager
def start(name):
    if name == "reference":
        yield Subject(name, on_host(backends.REFERENCE), slow=True)
    else:
        yield Subject(name, on_host(backends.CPU))
