"""Programs that tests start, on this machine's loopback address only."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LOOPBACK = "127.0.0.1"
OFFLINE = {"HF_HUB_OFFLINE": "1"}


def free_port(count=1):
    """The first of `count` free ports in a row."""
    while True:
        with contextlib.ExitStack() as held, contextlib.suppress(OSError, OverflowError):
            first = held.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1]
            for port in range(first + 1, first + count):
                held.enter_context(socket.create_server((LOOPBACK, port)))
            return first


def two_ranks(*arguments):
    """The arguments with which Python runs MLX's launcher, to start Python twice with these."""
    launcher = "from mlx._distributed_utils.launch import main; main()"  # the mlx.launch script
    flags = ["--backend", "ring", "--hosts", LOOPBACK, "-n", "2", "-p", str(free_port(2))]
    return ["-c", launcher, *flags, "--python", sys.executable, "--", *arguments]


@contextlib.contextmanager
def interruptible():
    """Programs started in the block heed SIGINT, which they would ignore in a background job."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


@contextlib.contextmanager
def python(arguments, log):
    """A running Python that writes to the file `log`. It and its children end with the block."""
    with open(log, "wb") as output, interruptible():
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=os.environ | OFFLINE,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    with process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
