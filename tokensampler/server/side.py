"""A request's work beside the model's, on a thread that can be stopped."""

import contextlib
import ctypes
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

POLL = 0.02  # seconds that a side task may block for, since only running Python can be stopped
_NAME = "side task"
# These take a lock in one call and free it in another, so an exception between the two would hang
# every later import or log record. An import that is cut short also leaves half a package.
_NOT_STOPPED_IN = ("importlib", "_frozen_importlib", "logging")
_T = TypeVar("_T")


class _Stopped(BaseException):
    """As with KeyboardInterrupt, `except Exception` lets it pass and `finally` runs."""


class SideTask(Generic[_T]):
    """Runs `work`, and passes its result or its error to `done` unless it was stopped first."""

    def __init__(self, work: Callable[[], _T], done: Callable[["_T | Exception"], object]) -> None:
        self._lock = threading.Lock()
        self._may_work = True
        self._working: int | None = None  # the thread's id, which a later thread may get too
        threading.Thread(target=self._run, args=(work, done), name=_NAME, daemon=True).start()

    def stop(self) -> None:
        with self._lock:
            self._may_work = False
            if self._working is None:
                return
            if _may_be_stopped(self._working):
                raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
                raise_in(ctypes.c_ulong(self._working), ctypes.py_object(_Stopped))
                self._working = None
            else:
                threading.Timer(POLL, self.stop).start()

    def _run(self, work: Callable[[], _T], done: Callable[["_T | Exception"], object]) -> None:
        with contextlib.suppress(_Stopped):
            with self._lock:
                if not self._may_work:
                    return
                self._working = threading.get_ident()
            try:
                outcome: _T | Exception = work()
            except Exception as error:
                outcome = error
            except _Stopped:
                return
            except BaseException as error:  # as a panic in a tokenizer or in llguidance is
                outcome = RuntimeError(f"{type(error).__name__}: {error}")
            with self._lock:
                self._working = None
            if self._may_work:
                done(outcome)


def _may_be_stopped(thread: int) -> bool:
    stack = traceback.walk_stack(sys._current_frames()[thread])
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in stack)
    return not any(module.startswith(_NOT_STOPPED_IN) for module in modules)


class Turns:
    """Lets so many threads in at once, in order. A stopped one cannot leak its turn."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._line: list[threading.Thread] = []

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        own = threading.current_thread()
        self._line.append(own)
        try:
            while self._ahead_of(own) >= self._most:
                time.sleep(POLL)
            yield
        finally:
            self._line.remove(own)

    def _ahead_of(self, own: threading.Thread) -> int:
        line = self._line.copy()
        return len(set(threading.enumerate()).intersection(line[: line.index(own)]))


def have_ended(seconds: float) -> bool:
    """Wait for the side tasks. A stopped one goes on to the end of a call into native code."""
    deadline = time.monotonic() + seconds
    while any(thread.name == _NAME for thread in threading.enumerate()):
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL)
    return True
