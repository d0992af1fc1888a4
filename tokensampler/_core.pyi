from collections.abc import Callable, Sequence

import numpy
import numpy.typing

import tokensampler.plan


def thread_limit() -> int: ...

def set_thread_limit(arg: int, /) -> None: ...

class History:
    """Token ids, and what the steps keep about them."""

    def __init__(self) -> None: ...

    def append(self, arg: int, /) -> None: ...

    def extend(self, arg: Sequence[int], /) -> None: ...

    def truncate(self, arg: int, /) -> None: ...

    def agreeing(self, start: int, ids: object) -> int: ...

    def __len__(self) -> int: ...

    def ends_of(self, pattern: Sequence[int]) -> numpy.typing.NDArray[numpy.int64]: ...

    def array(self, start: int = 0) -> numpy.typing.NDArray[numpy.int64]: ...

class Plan:
    """A plan.Plan, converted once."""

    def __init__(self, steps: Sequence[tuple[str, int, Sequence[int], Sequence[float]]], settings: Sequence[float], settings_rows: int, reach: int, needs_history: bool) -> None: ...

class Position:
    def __init__(self) -> None: ...

    def take(self) -> int: ...

    def give_back(self, arg: int, /) -> None: ...

    @property
    def next(self) -> int: ...

    @next.setter
    def next(self, arg: int, /) -> None: ...

def run(plans: Plan | Sequence[Plan | None], scores: object, seed: object, stream: object, position: object, generated: object, tokens: object, mask: object, state: object, want: tokensampler.plan.Want | None, on_fault: Callable[[numpy.typing.NDArray[numpy.uint8]], None] | None, settings: object = None, given: object = None, drafts: Sequence[int] | None = None) -> tokensampler.plan.Outcome | None:
    """
    Draw for each row, or give None if some argument has to be lowered to a table first.

    uint16 scores are bfloat16. With `settings`, the arguments are the tables of a Batch. A
    row whose plan is None is left out. `on_fault` gets the status if any row is flagged.
    """

def logprobs(outcome: tokensampler.plan.Outcome, count: int) -> tuple[numpy.typing.NDArray[numpy.float32], numpy.typing.NDArray[numpy.int64], numpy.typing.NDArray[numpy.float32]]:
    """
    The token's, and `count` of the best ids with theirs: -1 and -inf past the last.
    """

def next_mlx_seed(arg: tuple[int, int], /) -> tuple[int, int]: ...

def fixed_point_cdf(arg0: object, arg1: object, /) -> None: ...

def categorical_search(arg0: object, arg1: object, arg2: object, /) -> None: ...

def categorical(arg0: object, arg1: int, arg2: object, /) -> None: ...

def categorical_distinct(arg0: object, arg1: int, arg2: object, arg3: object, /) -> None: ...
