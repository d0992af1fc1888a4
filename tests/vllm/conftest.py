"""These tests need the environment that `make test-vllm` sets up, and are collected only there."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
ENVIRONMENT = {
    # On the CPU, with no compiler.
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    # On loopback, with no usage reports and no downloads.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    os.environ.update(ENVIRONMENT)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process compiles all of vLLM again
    sys.dont_write_bytecode = False
    # vLLM looks for its plug-ins' entry points, here and in the processes that it starts.
    PATHS = [str(ROOT), str(Path(__file__).with_name("plugin"))]
    sys.path += PATHS
    os.environ["PYTHONPATH"] = os.pathsep.join(PATHS)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from tests.vllm.engines import Model

    return Model(tmp_path_factory.mktemp("model"))
