"""NumPy, torch and MLX arrays in and out. A framework is imported only by the caller."""

import sys
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokensampler.plan import VOCABULARY_LIMIT

Array: TypeAlias = Any
"""A NumPy, torch or MLX array."""

_READ_IN_PLACE = frozenset(map(np.dtype, (np.float32, np.float16)))


class Framework(Protocol):
    name: str

    def read(self, scores: Array) -> NDArray[Any]:
        """Scores on the host, uncopied if possible: float32, float16, or bfloat16 as uint16."""

    def float32_copy(self, scores: Array) -> Array:
        """A float32 array on the same device, which can be changed without changing `scores`."""

    def from_numpy(self, values: NDArray[Any], like: Array) -> Array:
        """The values, on the device of `like`."""

    def tokens(self, ids: Array, like: Array) -> Array:
        """A back end's token ids as this framework's loops want them."""

    def fresh_seed(self) -> int:
        """A seed from the framework's global generator."""


def _wrong_dtype(dtype: object) -> TypeError:
    return TypeError(f"scores must be floats, integers or bools, but their dtype is {dtype}")


class _NumPy:
    name = "numpy"

    def read(self, scores: Array) -> NDArray[Any]:
        if scores.dtype in _READ_IN_PLACE:
            return np.asarray(scores)
        if scores.dtype.name == "bfloat16":  # from ml_dtypes
            return np.asarray(scores).view(np.uint16)
        return self.float32_copy(scores)

    def float32_copy(self, scores: Array) -> NDArray[np.float32]:
        if scores.dtype.kind not in "fiub" and scores.dtype.name != "bfloat16":
            raise _wrong_dtype(scores.dtype)
        with np.errstate(all="ignore"):
            return np.array(scores, np.float32)

    def from_numpy(self, values: NDArray[Any], like: Array) -> Array:
        return values[()]

    tokens = from_numpy

    def fresh_seed(self) -> int:
        return int(np.random.random() * 2.0**53)


class _Torch:
    name = "torch"

    def __init__(self, torch: Any) -> None:
        self.torch = torch

    def read(self, scores: Array) -> NDArray[Any]:
        torch, dtype = self.torch, scores.dtype
        if scores.requires_grad or not scores.is_cpu:
            scores = scores.detach().cpu()
        if dtype is torch.bfloat16:
            scores = scores.view(torch.uint16)
        elif dtype is not torch.float32 and dtype is not torch.float16:
            scores = self.float32_copy(scores)
        return scores.numpy()  # type: ignore[no-any-return]

    def float32_copy(self, scores: Array) -> Array:
        if scores.is_complex():
            raise _wrong_dtype(scores.dtype)
        return scores.detach().to(self.torch.float32, copy=True)

    def from_numpy(self, values: NDArray[Any], like: Array) -> Array:
        tensor = self.torch.from_numpy(values)
        return tensor if like.is_cpu else tensor.to(like.device)

    tokens = from_numpy

    def fresh_seed(self) -> int:
        return int(self.torch.empty((), dtype=self.torch.int64, device="cpu").random_())


class _MLX:
    name = "mlx"

    def __init__(self, mx: Any) -> None:
        self.mx = mx

    def evaluate(self, array: Array) -> None:
        """Evaluate before any readback: on a traced array, the buffer protocol cannot raise."""
        try:
            self.mx.eval(array)
        except ValueError as error:
            if "function transformations" not in str(error):
                raise
            raise ValueError(
                "this call reads an MLX array back to the CPU, which cannot be done under "
                "mx.compile or mx.vmap: make it outside the transformed function"
            ) from error

    def read(self, scores: Array) -> NDArray[Any]:
        self.evaluate(scores)
        view = memoryview(scores)
        if view.format != "bfloat16":
            return NUMPY.read(np.asarray(view))
        if view.c_contiguous:  # then no further operation has to go through MLX's queue
            return np.ndarray(scores.shape, np.uint16, view)
        return np.asarray(scores.view(self.mx.uint16))

    def float32_copy(self, scores: Array) -> Array:
        mx = self.mx
        if scores.dtype == mx.complex64:
            raise _wrong_dtype(scores.dtype)
        stream = mx.cpu if scores.dtype == mx.float64 else None  # no GPU has float64
        return mx.array(scores.astype(mx.float32, stream=stream))

    def from_numpy(self, values: NDArray[Any], like: Array) -> Array:
        return self.mx.array(values)

    def tokens(self, ids: Array, like: Array) -> Array:
        return self.mx.array(ids.astype(np.uint32)) if isinstance(ids, np.ndarray) else ids

    def seed_halves(self) -> Array:
        """The low and the high half of a fresh seed, not yet evaluated."""
        return self.mx.random.randint(0, 2**31 - 1, (2,))

    def fresh_seed(self) -> int:
        halves = self.seed_halves()
        self.evaluate(halves)
        low, high = halves.tolist()
        return int(high << 32 | low)


NUMPY: Framework = _NumPy()
_by_type: dict[type, Framework] = {np.ndarray: NUMPY}


def find_framework(array: object) -> Framework | None:
    kind = type(array)
    if kind not in _by_type:
        torch, mx = sys.modules.get("torch"), sys.modules.get("mlx.core")
        if isinstance(array, np.ndarray) and not isinstance(array, np.ma.MaskedArray):
            _by_type[kind] = NUMPY
        elif torch and isinstance(array, torch.Tensor):
            _by_type[kind] = _Torch(torch)
        elif mx and isinstance(array, mx.array):
            _by_type[kind] = _MLX(mx)
    return _by_type.get(kind)


def framework_of(array: object, name: str = "scores") -> Framework:
    framework = _by_type.get(type(array)) or find_framework(array)
    if framework is None:
        raise TypeError(
            f"{name} must be a NumPy, torch or MLX array, but got {type(array).__name__}"
        )
    return framework


def dtype_name(array: Array) -> str:
    """Such as "float32", whatever the framework."""
    return str(array.dtype).rpartition(".")[2]


def check_shape(shape: Sequence[int]) -> None:
    if not shape or not 0 < shape[-1] < VOCABULARY_LIMIT:
        raise ValueError(
            "scores must have a last axis of 1 to 2^24 - 1 token ids, "
            f"but their shape is {tuple(shape)}"
        )


def to_numpy(values: Any) -> NDArray[Any]:
    """Small inputs such as seeds and token ids, from any framework or from lists."""
    framework = find_framework(values)
    if isinstance(framework, _Torch):
        values = values.detach().cpu()
    elif isinstance(framework, _MLX):
        framework.evaluate(values)
    return np.asarray(values)
