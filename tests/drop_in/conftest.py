import pytest

from tests.support.tiny_models import save_tiny_llama


@pytest.fixture(scope="package")
def model_folder(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("model"))
