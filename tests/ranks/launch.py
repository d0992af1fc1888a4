"""Two gloo ranks on loopback, each of which runs a module's `main(folder, rank)`."""

import datetime
import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

ENVIRONMENT = {
    "WORLD_SIZE": "2",
    "LOCAL_WORLD_SIZE": "2",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


def on_two_ranks(module, folder):
    """What each rank's `main` returns."""
    command, processes = [sys.executable, "-m", __name__, module, folder], []
    try:
        with (folder / "log").open("a") as log:
            for rank in "01":
                env = os.environ | ENVIRONMENT | {"RANK": rank, "LOCAL_RANK": rank}
                options = {"cwd": Path(__file__).parents[2], "stdout": log, "stderr": log}
                processes.append(subprocess.Popen(command, env=env, **options))
        codes = [process.wait(600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert codes == [0, 0], (folder / "log").read_text()
    return [torch.load(folder / f"{rank}.pt") for rank in "01"]


def run_rank(module, folder, rank):
    main = importlib.import_module(module).main
    torch.distributed.init_process_group(
        "gloo",
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=2,
        timeout=datetime.timedelta(minutes=5),
    )
    torch.save(main(folder, rank), folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    run_rank(sys.argv[1], Path(sys.argv[2]), int(os.environ["RANK"]))
