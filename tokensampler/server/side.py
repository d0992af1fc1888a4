"""A request's work beside the model's, on a thread that can be asked to stop."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

POLL = 0.02  # seconds that a side task may block for before it looks whether it has been stopped
_T = TypeVar("_T")


class _Stopped(BaseException):
    """As with KeyboardInterrupt, `except Exception` lets it pass and `finally` runs."""


class SideTask(threading.Thread):
    """Runs `work`, and passes its result or its error to `done` unless it was stopped first."""

    def __init__(self, work: Callable[[], _T], done: Callable[["_T | Exception"], object]) -> None:
        super().__init__(target=self._run, args=(work, done), daemon=True)
        self.is_stopped = False
        self.start()

    def stop(self) -> None:
        self.is_stopped = True

    def _run(self, work: Callable[[], _T], done: Callable[["_T | Exception"], object]) -> None:
        try:
            outcome: _T | Exception = work()
        except Exception as error:
            outcome = error
        except BaseException as error:  # _Stopped, or a panic in a tokenizer or in llguidance
            outcome = RuntimeError(f"{type(error).__name__}: {error}")
        if not self.is_stopped:
            done(outcome)


def end_if_stopped() -> None:
    """A stopped task ends here: as it waits for a turn or a process, or calls the tokenizer."""
    if isinstance(thread := threading.current_thread(), SideTask) and thread.is_stopped:
        raise _Stopped


class Turns:
    """Lets so many threads in at once, in the order in which they came."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._line: list[threading.Thread] = []

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        self._line.append(own := threading.current_thread())
        try:
            while self._line.index(own) >= self._most:
                time.sleep(POLL)
                end_if_stopped()
            yield
        finally:
            self._line.remove(own)


def have_ended(seconds: float) -> bool:
    """Wait for the side tasks, and say whether all have ended in time."""
    deadline = time.monotonic() + seconds
    while any(isinstance(thread, SideTask) for thread in threading.enumerate()):
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL)
    return True
