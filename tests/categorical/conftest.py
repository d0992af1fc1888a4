import pytest

from tests.categorical import paths


@pytest.fixture(params=paths.NAMES)
def run(request):
    return paths.runner(request.param)


@pytest.fixture
def mx():
    return pytest.importorskip("mlx.core")
