"""No kernel variant is used before it has matched the CPU on this machine.

The kernels are compiled at run time, by a compiler that could reject or miscompile them.
"""

import re
from collections.abc import Callable, Hashable

from tokensampler.caller import warn

Check = Callable[..., str | None]
"""Runs kernels beside the CPU, and returns what differed or None. It may also raise."""

# MLX and NVIDIA's libraries have no exception class for lack of memory, so match the message.
_OUT_OF_MEMORY = re.compile(r"MemoryError|out.?of.?memory|insufficient memory|malloc\]", re.I)


def attempt(check: Check, *arguments: object) -> str | None:
    try:
        return check(*arguments)
    except Exception as error:  # whatever it is, these kernels cannot be used
        problem = f"{type(error).__name__}: {error}"
        # A lack of memory may pass, so it is raised and not recorded against the kernels.
        if _OUT_OF_MEMORY.search(problem):
            raise
        return problem


class SelfCheck:
    """What the checks of one kind of GPU have found in this process.

    It takes no lock, so two threads may make the same check.
    """

    def __init__(self, title: str) -> None:
        self._title = title
        self._passed: frozenset[Hashable] = frozenset()
        self._failed: dict[frozenset[Hashable], str] = {}
        self._warning_left = [True]

    def has_seen(self, features: frozenset[Hashable]) -> bool:
        return features <= self._passed or features in self._failed

    def failure(
        self, features: frozenset[Hashable], check: Check, *arguments: object
    ) -> str | None:
        """What is wrong with these features, if anything. `check(*arguments)` tries them all."""
        if not self.has_seen(features):
            if problem := attempt(check, *arguments):
                message = f"the {self._title} kernels failed their self-check: {problem}"
                self._failed[features] = message
            else:
                self._passed |= features
        return self._failed.get(features)

    def give_up(self, failure: str, asked: bool) -> None:
        """Raise if this GPU was asked for by name, and otherwise warn once."""
        advice = "Please report this with the output of `tokensampler check`."
        if asked:
            raise RuntimeError(f'{failure}\nbackend="cpu" gives the same tokens. {advice}')
        try:
            self._warning_left.pop()  # atomic, so one thread warns
        except IndexError:
            return
        instead = "The CPU is used instead, and gives the same tokens."
        warn(f"{failure}\n{instead} {advice}", RuntimeWarning)
