"""A lock that a forked child does not inherit in a held state."""

import os
import threading
import weakref


class Lock:
    """Reentrant. A thread that held it at a fork does not exist in the child, so it opens there."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        self._lock.release()


def _open_all() -> None:
    for lock in list(_locks):
        if lock._lock.acquire(blocking=False):  # it is free, or the thread that forked holds it
            lock._lock.release()
        else:
            lock._lock = threading.RLock()


_locks: "weakref.WeakSet[Lock]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_open_all)
