"""One call in a process of its own, for work that holds the GIL for long or may not end.

The process is a new Python, as a fork of one with threads and MLX is unsafe. It imports only the
module of the function that it calls.
"""

import gc
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import tracemalloc
from collections.abc import Callable
from typing import IO, TypeVar

from tokensampler.server.side import POLL, end_if_stopped

_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _work; _work()"
_OUT_OF_MEMORY = 3  # an exit status
_T = TypeVar("_T")


class LimitError(ValueError):
    """The work has passed its limit of time or of memory."""


def in_process(work: Callable[[], _T], *, seconds: int = 0, most_bytes: int = 0) -> _T:
    """The result of `work`, which must pickle. If the side task is stopped, the process is killed.

    A limit of 0 is none. An error that does not pickle is raised as a ValueError.
    """
    command, pipe = [sys.executable, "-c", _PROGRAM, *sys.path], subprocess.PIPE
    # With close_fds, subprocess would fork. Python's own descriptors are not inherited anyway.
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, close_fds=False) as process:
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            _write(process.stdin, pickle.dumps((work, seconds, most_bytes)))
            _wait(process.stdout, select.POLLIN)
            outcome: _T | Exception = pickle.load(process.stdout)  # each read yields the GIL
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            if process.wait() == -signal.SIGALRM:
                raise LimitError(f"it takes more than {seconds} seconds") from None
            if process.returncode == _OUT_OF_MEMORY:
                raise LimitError(f"it takes more than {most_bytes:,} bytes of memory") from None
            raise RuntimeError(f"a worker ended with the status {process.returncode}") from None
        finally:
            process.kill()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _wait(pipe: IO[bytes], event: int) -> None:
    poll = select.poll()
    poll.register(pipe, event)
    while not poll.poll(1000 * POLL):
        end_if_stopped()


def _write(pipe: IO[bytes], data: bytes) -> None:
    os.set_blocking(pipe.fileno(), False)
    left = memoryview(data)
    while left:
        _wait(pipe, select.POLLOUT)
        left = left[os.write(pipe.fileno(), left) :]


def _work() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the server too, which ends this
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would import it
    results, sys.stdout = sys.stdout.buffer, sys.stderr
    gc.disable()
    work, seconds, most_bytes = pickle.load(sys.stdin.buffer)
    signal.alarm(seconds)  # it has no handler, so it ends even a call that keeps the GIL
    if most_bytes:
        tracemalloc.start()
    threading.Thread(target=_watch, args=(most_bytes,), daemon=True).start()
    try:
        outcome = work()
    except Exception as error:
        try:
            outcome = pickle.loads(pickle.dumps(error))
        except Exception:
            outcome = ValueError(str(error))
    signal.alarm(0)
    pickler = pickle.Pickler(results)
    pickler.fast = True  # no result holds itself, so neither side needs a table of its objects
    pickler.dump(outcome)
    results.flush()
    os._exit(0)


def _watch(most_bytes: int) -> None:
    """The server sends nothing more, so the input is readable only once the server has died."""
    while not select.select([sys.stdin], [], [], POLL)[0]:
        if tracemalloc.get_traced_memory()[1] > most_bytes:
            os._exit(_OUT_OF_MEMORY)
    os._exit(0)
