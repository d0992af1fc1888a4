import pytest

from tests.emulator import metal_device


@pytest.fixture
def gpu():
    with metal_device():
        yield
