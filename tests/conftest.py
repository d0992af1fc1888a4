import hypothesis
import pytest

pytest.register_assert_rewrite("tests.conformance.harness")

from tests.conformance import subjects  # noqa: E402
from tokensampler.backends.metal import selfcheck  # noqa: E402

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(params=subjects.NAMES)
def backend(request):
    """Each back end that must equal the reference, as a `harness.Subject`."""
    with subjects.start(request.param) as subject:
        yield subject


@pytest.fixture(params=["reference", *subjects.NAMES])
def any_backend(request):
    """The same and the reference itself, for tests that know the right answer."""
    with subjects.start(request.param) as subject:
        yield subject


@pytest.fixture
def unchecked(monkeypatch):
    """No variant has been checked, and the verdicts of this test are not kept."""
    monkeypatch.setattr(selfcheck, "_verdicts", {})
    monkeypatch.setattr(selfcheck, "_warned", [])
