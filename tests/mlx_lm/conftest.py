import os

import pytest

from tests.support.tiny_models import save_tiny_llama, tiny_llama, tiny_mlx_lm

# These tests compare loops, so the model's scores must agree between them to float32's precision.
os.environ.setdefault("MLX_ENABLE_TF32", "0")


@pytest.fixture(scope="session")
def lm():
    return tiny_mlx_lm()


@pytest.fixture(scope="session")
def draft():
    """A draft model that is right some of the time."""
    model = tiny_llama()
    model.lm_head.weight += 0.3 * tiny_llama(seed=1).lm_head.weight
    return model


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("model"))
