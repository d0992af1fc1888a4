import pytest

from tests.emulator import cuda_device


@pytest.fixture
def cuda():
    """The real GPU if there is one. Otherwise the emulator, which is then the value."""
    with cuda_device() as emulator:
        yield emulator
