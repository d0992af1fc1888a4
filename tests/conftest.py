import importlib.util

import pytest

pytest.register_assert_rewrite("tests.conformance.harness")

from tests.conformance import subjects  # noqa: E402
from tests.emulator import emulate_metal_for_good  # noqa: E402
from tests.support import tiers, versions  # noqa: E402
from tokensampler import backends  # noqa: E402
from tokensampler.backends.gpu.selfcheck import SelfCheck  # noqa: E402

# The server needs an mlx-lm that needs Python 3.11, and its tests cannot even be imported without.
collect_ignore = ["server"] if versions.is_older("mlx-lm", (0, 32)) else []

if importlib.util.find_spec("hypothesis"):  # `make test-cuda` does without it
    import hypothesis

    hypothesis.settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--emulate-metal",
        action="store_true",
        help="make emulated Metal MLX's default device, also in the programs that tests start",
    )


def pytest_configure(config):
    if config.getoption("--emulate-metal"):
        emulate_metal_for_good()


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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "emulated" in getattr(item, "fixturenames", ()):
            item.add_marker("emulated")
        if tiers.is_slow(item):
            item.add_marker("slow")
        if reason := versions.why_skipped(item):
            item.add_marker(pytest.mark.skip(reason))


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """A GPU case that went wholly to the CPU does not count as passed."""
    result = yield
    for argument in pyfuncitem.funcargs.values():
        gpu = argument.run_plan if isinstance(argument, subjects.Subject) else None
        if isinstance(gpu, subjects.OnGpu) and gpu.lacking and not gpu.has_run:
            pytest.skip(f"the kernels lack {', '.join(sorted(gpu.lacking))}")
    return result


@pytest.fixture
def unchecked(monkeypatch):
    """No variant has been checked, and the verdicts of this test are not kept."""
    for gpu in backends.GPUS.values():
        monkeypatch.setattr(gpu, "selfcheck", SelfCheck(gpu.title))
