"""What the engine asks of a framework."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, Union

from numpy.typing import NDArray

if TYPE_CHECKING:
    import mlx.core as mx
    import torch

Tensor: TypeAlias = "torch.Tensor"
MlxArray: TypeAlias = "mx.array"
Array: TypeAlias = Union[NDArray[Any], Tensor, MlxArray]  # noqa: UP007 (two of them are texts)
"""A NumPy, torch or MLX array, inside the package. The public type is in `typing.py`."""

LARGE_OFFSET = 2.0**14  # from here on, neighbouring float32 scores are 0.2% apart in probability
_VISIBLE_ERROR, _VISIBLE_DEPTH = 2.0**-10, 64


class Framework(Protocol):
    name: str

    def read(self, scores: Array) -> NDArray[Any]:
        """Scores on the host, uncopied if possible: float32, float16, or bfloat16 as uint16."""

    def float32_copy(self, scores: Array) -> Array:
        """A float32 array on the same device, which can be changed without changing `scores`."""

    def to_numpy(self, values: Array) -> NDArray[Any]:
        """Small inputs such as ids, on the host."""

    def from_numpy(self, values: Array, like: Array) -> Array:
        """A NumPy array or scalar, on the device of `like`."""

    def tokens(self, ids: Array, like: Array) -> Array:
        """A back end's token ids as this framework's loops want them."""

    def join(self, parts: Sequence[Array]) -> Array:
        """A new array of these, one after another along the first axis."""

    def is_lazy(self, array: Array) -> bool:
        """Whether reading the array may have to wait for a device."""

    def queue(self, arrays: Sequence[Array]) -> None:
        """Have the device compute these after all that it has been given, and do not wait."""

    def carrying(self, token: Array, reports: Sequence[Array]) -> Array:
        """The token, such that a device which computes it computes the reports too."""

    def fresh_seed(self) -> int:
        """A seed from the framework's global generator."""


def wrong_dtype(dtype: object) -> TypeError:
    return TypeError(f"scores must be floats, integers or bools, but their dtype is {dtype}")


def rebased(
    xp: ModuleType, scores: Array, rounded: Array, row_max: Callable[[Array], Array]
) -> Array:
    """float64 scores, less the top score of each row that the cast to float32 would damage.

    That is a row with a large offset, in which `rounded`, the cast widened again, has visibly
    moved a score near the top against the top score. Other rows stay as they are.
    """
    top = row_max(xp.where(xp.isfinite(scores), scores, -float("inf")))
    top_error = row_max(xp.where(scores == top, rounded - scores, -float("inf")))
    is_true = xp.abs(rounded - scores - top_error) <= _VISIBLE_ERROR
    moved = xp.where(xp.abs(top - scores) <= _VISIBLE_DEPTH, xp.where(is_true, 0, 1), 0)
    return scores - xp.where(xp.abs(top) >= LARGE_OFFSET, xp.where(row_max(moved) > 0, top, 0), 0)
