"""How everything is timed.

A contestant is a function `prepare(index) -> call`. It is not timed: it puts input number `index`
in place and returns the call, which takes no arguments and is timed.
"""

import gc
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

Contestant = Callable[[int], Callable[[], object]]


class Timing(NamedTuple):
    """Seconds for one call."""

    median: float
    mean: float


def race(contestants: Mapping[str, Contestant], count: int, *, turn: int = 8) -> dict[str, Timing]:
    """Time every contestant on inputs 0 to `count` - 1.

    They take turns of `turn` inputs, so that all see the same drift of the machine. A turn opens
    with an untimed call on another input, so that no one's figure depends on who ran before.
    """
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    gc.disable()
    try:
        for first in range(0, count, turn):
            for name, prepare in contestants.items():
                prepare((first - 1) % count)()
                for index in range(first, min(first + turn, count)):
                    seconds[name].append(_time(prepare(index)))
    finally:
        gc.enable()
    return {name: summarise(values) for name, values in seconds.items()}


def summarise(seconds: list[float]) -> Timing:
    return Timing(float(np.median(seconds)), float(np.mean(seconds)))


def _time(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
