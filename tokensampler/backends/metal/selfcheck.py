"""No kernel variant is used before it has matched the CPU on this machine.

Apple's compiler builds the kernels at run time, and could reject or miscompile them.
"""

import threading
import warnings
from collections.abc import Callable, Hashable

Check = Callable[..., str | None]
"""Runs kernels beside the CPU, and returns what differed or None. It may also raise."""

_verdicts: dict[tuple[Hashable, ...], str | None] = {}
_lock = threading.RLock()
_warned: list[bool] = []


def attempt(check: Check, *arguments: object) -> str | None:
    try:
        return check(*arguments)
    except Exception as error:  # whatever it is, these kernels cannot be used
        return f"{type(error).__name__}: {error}"


def failure(check: Check, *variant: Hashable) -> str | None:
    """What `check(*variant)` found wrong, if anything. It runs once in a process."""
    key = (check, *variant)
    if key not in _verdicts:
        with _lock:
            if key not in _verdicts:
                _verdicts[key] = attempt(check, *variant)
    return _verdicts[key]


def give_up(backend: str, problem: str) -> None:
    """After a failure: raise if Metal was asked for by name, and otherwise warn once."""
    message = f"the Metal kernels failed their self-check: {problem}"
    advice = "Please report this with the output of `tokensampler check`."
    if backend == "metal":
        raise RuntimeError(f'{message}\nbackend="cpu" gives the same tokens. {advice}')
    with _lock:
        if _warned:
            return
        _warned.append(True)
    warnings.warn(
        f"{message}\nThe CPU is used instead, and gives the same tokens. {advice}",
        RuntimeWarning,
        stacklevel=2,
    )
