import contextlib
import os
import warnings
from unittest import mock

import pytest

from tests.server.clients import watched
from tests.server.models import save_all
from tests.server.recording import SERVERS
from tests.support.tiny_models import tiny_mlx_lm

# These tests compare loops, so the model's scores must agree between them to float32's precision.
os.environ.setdefault("MLX_ENABLE_TF32", "0")

KEY = "open-sesame"


@pytest.fixture(autouse=True)
def _completions_are_not_deprecated_here():
    warnings.filterwarnings("ignore", "deprecated", module="openai")


@pytest.fixture(scope="package")
def lm():
    return tiny_mlx_lm()


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return save_all(tmp_path_factory.mktemp("models"))


# A server takes seconds to start, and a worker's files of this package are not run in a row.
@pytest.fixture(scope="session")
def client(folders, tmp_path_factory):
    """For a server with the default settings, which loads any of the models on request."""
    with watched(tmp_path_factory.mktemp("plain"), folders, SERVERS["plain"]) as client:
        yield client
        assert client.send("/health").status == 200


@pytest.fixture(scope="session")
def guarded(folders, tmp_path_factory):
    """For a server of the agent model alone, with a key from the environment and low limits."""
    flags = (
        "--model @agent --only-model --max-body-size 1MB --max-requests 4 --idle-timeout 1 "
        "--stuck-after 1 --allowed-origins https://a.test,https://b.test --log-level DEBUG"
    )
    folder = tmp_path_factory.mktemp("guarded")
    with contextlib.ExitStack() as stack:
        with mock.patch.dict(os.environ, TOKENSAMPLER_API_KEY=KEY):
            client = stack.enter_context(watched(folder, folders, flags, KEY))
        yield client
