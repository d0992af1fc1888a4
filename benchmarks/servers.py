"""Servers that a benchmark starts, on this machine's loopback address only."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

LOOPBACK = "127.0.0.1"
OURS = [sys.executable, "-m", "tokensampler", "serve"]
STOCK = [sys.executable, "-m", "mlx_lm", "server"]


class Server(NamedTuple):
    process: subprocess.Popen
    port: int


@contextlib.contextmanager
def serving(command: Sequence[str], model: str, *flags: str) -> Iterator[Server]:
    """A server that listens. It and its children end with the block."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen(
        [*command, "--model", model, "--host", LOOPBACK, "--port", str(port), *flags],
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as process:
        try:
            while not _listens(port):
                if process.poll() is not None:
                    raise RuntimeError(f"{' '.join(process.args)} has ended")
                time.sleep(0.1)
            yield Server(process, port)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0
