"""The result of a draw, and what has to be asked of a back end for it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokensampler import _core
from tokensampler.arrays import framework_of
from tokensampler.plan import VOCABULARY_LIMIT, Outcome, Want
from tokensampler.stages.settings import Rule
from tokensampler.typing import ArrayT

_LOGPROBS = Rule(
    "a whole number from 0 to 2^24 - 1", lambda n: 0 <= n < VOCABULARY_LIMIT, None, True
)


@dataclasses.dataclass(slots=True, eq=False)
class Draw(Generic[ArrayT]):
    """Arrays of the scores' framework, device and leading shape, unless noted.

    Attributes:
        token: the ids drawn; uint32 for MLX, int64 otherwise.
        status: uint8 `Status` flags, 0 for a sound row.
        state: for a chain with memory, the NumPy float64 to pass as `state=` at the next position.
        logprob: with `logprobs=`, the token's float32 log-probability in the distribution sampled.
        top_tokens: with `logprobs=n`, the n best ids [..., n], then -1 if fewer can be drawn.
        top_logprobs: their log-probabilities, and -inf beside -1.
        probs: with `probs=True`, the distribution sampled, as NumPy float64 [..., V].
        model_logprob: with `model_logprob=True`, the token's under the plain softmax of the scores.
    """

    token: ArrayT
    status: ArrayT
    state: NDArray[np.float64] | None = None
    logprob: ArrayT | None = None
    top_tokens: ArrayT | None = None
    top_logprobs: ArrayT | None = None
    probs: NDArray[np.float64] | None = None
    model_logprob: ArrayT | None = None

    def __setstate__(self, saved: tuple[None, dict[str, Any]]) -> None:
        for field in dataclasses.fields(self):  # an older pickle has fewer
            setattr(self, field.name, saved[1].get(field.name))


@dataclasses.dataclass(slots=True, eq=False)
class BatchDraw(Draw[ArrayT]):
    """What `draw_batch` gives: the fields of a `Draw`, with a row for each generation.

    A GPU's `errors`, `top_tokens`, `top_logprobs` and `model_logprob` are worked out when they are
    first read, which waits for that step. `state` is NaN for a row whose chain has no memory.

    Attributes:
        errors: the exception of each row that failed, by its index. Its generation has not moved.
            Its token is 0, unless a GPU had drawn another before the failure was known.
    """

    errors: dict[int, Exception] = dataclasses.field(default_factory=dict)
    _later: dict[str, Callable[[], object]] = dataclasses.field(
        default_factory=dict, init=False, repr=False
    )

    def _defer(self, name: str, work_out: Callable[[], object]) -> None:
        delattr(self, name)
        self._later[name] = work_out

    if not TYPE_CHECKING:  # a type checker would take any name for a field

        def __getattr__(self, name: str) -> object:
            if name == "_later" or name not in self._later:
                raise AttributeError(f"a BatchDraw has no attribute {name!r}")
            setattr(self, name, value := self._later[name]())
            del self._later[name]
            return value

    def __getstate__(self) -> tuple[None, dict[str, object]]:
        names = [field.name for field in dataclasses.fields(self) if field.init]
        return None, {name: getattr(self, name) for name in names} | {"_later": {}}


_Drawn = TypeVar("_Drawn", bound=Draw[Any])


def want_for(logprobs: int | None, probs: bool, scores: ArrayT) -> Want | None:
    if logprobs is None:
        if not probs:
            return None
        logprobs = 0
    elif type(logprobs) is not int or not 0 <= logprobs < VOCABULARY_LIMIT:
        logprobs = _LOGPROBS.check("logprobs", logprobs)
        if not isinstance(logprobs, int):
            raise TypeError(f"logprobs must be one number for all rows, but is {logprobs}")
    shape = getattr(scores, "shape", ())  # the engine refuses an input with no shape
    return _want(min(logprobs, shape[-1]) if shape else 0, bool(probs))


@functools.lru_cache(maxsize=64)
def _want(top: int, weights: bool) -> Want:
    return Want(mass=True, top=top, weights=weights, logprob=not (top or weights))


def make_draw(outcome: Outcome, scores: ArrayT, logprobs: int | None) -> Draw[ArrayT]:
    return filled(Draw(outcome.token, outcome.status, outcome.state), outcome, scores, logprobs)


def filled(draw: _Drawn, outcome: Outcome, scores: ArrayT, logprobs: int | None) -> _Drawn:
    """The draw with the outcome's reports, and its arrays in the scores' framework."""
    if logprobs is not None:
        if outcome.mass is None:  # a GPU has the log-probability, and no best tokens are wanted
            shape = *outcome.logprob.shape, 0
            reports: Any = outcome.logprob, np.empty(shape, np.int64), np.empty(shape, np.float32)
        else:
            reports = _core.logprobs(outcome, int(logprobs))
        draw.logprob, draw.top_tokens, draw.top_logprobs = reports
    if type(scores) is not np.ndarray:
        framework = framework_of(scores)
        draw.token = framework.tokens(draw.token, scores)
        for name in "status", "logprob", "top_tokens", "top_logprobs":
            if isinstance(values := getattr(draw, name), (np.ndarray, np.generic)):
                setattr(draw, name, framework.from_numpy(values, scores))
    if outcome.weights is not None:
        draw.probs = np.asarray(outcome.weights / outcome.mass[..., None])
    return draw
