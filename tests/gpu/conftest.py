import pytest

from tests.conformance import subjects
from tests.emulator import emulated_cuda, emulated_device


@pytest.fixture(params=subjects.GPUS)
def name(request):
    return request.param


@pytest.fixture
def gpu(name):
    """Each GPU as a `harness.Subject`: the real one if there is one, and otherwise the emulator."""
    with subjects.start(name) as subject:
        yield subject


@pytest.fixture
def emulated(name):
    """Starts the emulator of each GPU."""
    return {"metal": emulated_device, "cuda": emulated_cuda}[name]
