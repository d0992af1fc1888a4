"""NumPy, torch and MLX arrays in and out. A framework is imported only by the caller."""

import copy
import sys
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from tokensampler.arrays.base import Array as Array
from tokensampler.arrays.base import Framework as Framework
from tokensampler.arrays.base import MlxArray as MlxArray
from tokensampler.arrays.base import Tensor as Tensor
from tokensampler.arrays.dtensor import Distributed, is_distributed
from tokensampler.arrays.mlx import MLX
from tokensampler.arrays.numpy import NUMPY as NUMPY
from tokensampler.arrays.torch import Torch
from tokensampler.plan import VOCABULARY_LIMIT
from tokensampler.typing import ArrayT

_by_type: dict[type, Framework] = {np.ndarray: NUMPY}
_NUMPYS_OWN = (np.ndarray, np.generic)  # not subclasses: a masked array would lose its mask


def find_framework(array: object) -> Framework | None:
    kind = type(array)
    if kind not in _by_type:
        torch, mx = sys.modules.get("torch"), sys.modules.get("mlx.core")
        if isinstance(array, np.ndarray) and not isinstance(array, np.ma.MaskedArray):
            _by_type[kind] = NUMPY
        elif torch and isinstance(array, torch.Tensor):
            # A DTensor's framework depends on its mesh, so it cannot be cached by type.
            if is_distributed(array):
                return Distributed(torch, array)
            _by_type[kind] = Torch(torch)
        elif mx and isinstance(array, mx.array):
            _by_type[kind] = MLX(mx)
    return _by_type.get(kind)


def framework_of(array: object, name: str = "scores") -> Framework:
    framework = _by_type.get(type(array)) or find_framework(array)
    if framework is None:
        raise TypeError(
            f"{name} must be a NumPy, torch or MLX array, but got {type(array).__name__}"
        )
    return framework


def checked_framework(scores: Array) -> Framework:
    """The framework of scores [..., V], whose shape is checked too."""
    framework, shape = _by_type.get(type(scores)) or framework_of(scores), scores.shape
    if not shape or not 0 < shape[-1] < VOCABULARY_LIMIT:
        raise ValueError(
            "scores must have a last axis of 1 to 2^24 - 1 token ids, "
            f"but their shape is {tuple(shape)}"
        )
    return framework


def adopted(array: ArrayT) -> ArrayT:
    """Another library's array, such as JAX's, as a NumPy array. Anything else stays as it is."""
    if type(array) in _by_type or find_framework(array) or isinstance(array, _NUMPYS_OWN):
        return array
    foreign: Array = array
    if hasattr(foreign, "__array__"):  # first, as NumPy takes no bfloat16 through DLPack
        foreign = np.asarray(foreign)
    elif hasattr(foreign, "__dlpack__"):
        foreign = np.from_dlpack(foreign)
    return cast(ArrayT, foreign)


def tokens_like(ids: Array, scores: ArrayT) -> ArrayT:
    """A back end's token ids as the loops of the scores' framework want them."""
    tokens: ArrayT = ids if type(scores) is np.ndarray else framework_of(scores).tokens(ids, scores)
    return tokens


def snapshot(array: Array) -> Array:
    """A copy that the caller's later writes do not reach. A lazy array stays lazy."""
    return array.clone() if hasattr(array, "clone") else copy.copy(array)


def part_of(scores: Array, index: Any) -> Array:
    """scores[index]. MLX would take it on the GPU, which has no float64."""
    mx = sys.modules.get("mlx.core")
    if mx and isinstance(scores, mx.array) and scores.dtype == mx.float64:
        with mx.stream(mx.cpu):
            return scores[index]
    return scores[index]


def fresh_seed(like: ArrayT) -> int:
    """A seed from the global generator of this array's framework, as an unseeded call takes."""
    return framework_of(like, "like").fresh_seed()


def dtype_name(array: Array) -> str:
    """Such as "float32", whatever the framework."""
    return str(array.dtype).rpartition(".")[2]


def to_numpy(values: object) -> NDArray[Any]:
    """Small inputs such as seeds and token ids, from any framework or from lists."""
    return (find_framework(values) or NUMPY).to_numpy(values)
