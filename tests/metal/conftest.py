import pytest

from tests.emulator import metal_device
from tokensampler.backends.metal import selfcheck


@pytest.fixture
def gpu():
    with metal_device():
        yield


@pytest.fixture
def unchecked(monkeypatch):
    """No variant has been checked, and the verdicts of this test are not kept."""
    monkeypatch.setattr(selfcheck, "_verdicts", {})
    monkeypatch.setattr(selfcheck, "_warned", [])
