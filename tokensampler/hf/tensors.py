"""NumPy, torch and MLX arrays as the tensors that transformers' processors take, and back."""

import math
import sys
from collections.abc import Sequence

import numpy as np
import torch

from tokensampler.hf.histories import Histories
from tokensampler.typing import Array, Ids

_VOCABULARY_LIMIT = 1 << 24


def float32_tensor(scores: Array) -> torch.Tensor:
    """A copy that a processor may change. A tensor's stays on its device."""
    if not isinstance(scores, torch.Tensor | np.ndarray) and not _is_mlx(scores):
        raise TypeError(
            f"scores must be a NumPy, torch or MLX array, but got {type(scores).__name__}"
        )
    if not scores.shape or not 0 < scores.shape[-1] < _VOCABULARY_LIMIT:
        raise ValueError(
            "scores must have a last axis of 1 to 2^24 - 1 token ids, "
            f"but their shape is {tuple(scores.shape)}"
        )
    if not any(kind in str(scores.dtype) for kind in ("float", "int", "bool")):
        raise TypeError(
            f"scores must be floats, integers or bools, but their dtype is {scores.dtype}"
        )
    if isinstance(scores, torch.Tensor):
        return scores.detach().to(torch.float32, copy=True)
    if not isinstance(scores, np.ndarray):
        mx = sys.modules["mlx.core"]
        scores = mx.array.astype(scores, mx.float32, stream=mx.cpu)  # no GPU has float64
    with np.errstate(all="ignore"):
        return torch.from_numpy(np.array(_on_host(scores), np.float32))


def in_framework_of(scores: Array, values: torch.Tensor) -> Array:
    result: Array = values if isinstance(scores, torch.Tensor) else values.numpy()
    if _is_mlx(scores):
        result = sys.modules["mlx.core"].array(result)
    return result


def history_for_each_row(tokens: Ids, leading: tuple[int, ...]) -> Histories:
    """A copy [rows, length]. The axes of `tokens` line up with the first axes of the scores."""
    ids = _padded(tokens)
    outer, length = ids.shape[:-1], ids.shape[-1]
    while outer and outer[-1] == 1:
        outer = outer[:-1]
    if len(outer) > len(leading) or any(
        m not in (1, n) for m, n in zip(outer, leading, strict=False)
    ):
        raise ValueError(
            "tokens must be for one row or for each, but the rows of tokens have shape "
            f"{ids.shape[:-1]} and those of the scores {leading}"
        )
    ids = ids.reshape(*outer, *[1] * (len(leading) - len(outer)), length)
    return np.broadcast_to(ids, (*leading, length)).reshape(math.prod(leading), length).copy()


def _padded(tokens: Ids) -> Histories:
    """Histories of unequal length are padded on the left with -1."""
    if isinstance(tokens, list | tuple) and tokens and _has_an_axis(tokens[0]):
        each = [_padded(row) for row in tokens]
        longest = max(row.shape[-1] for row in each)
        padding = [np.full((*row.shape[:-1], longest - row.shape[-1]), -1) for row in each]
        return np.stack([np.concatenate(pair, -1) for pair in zip(padding, each, strict=True)])
    ids = np.asarray(_on_host(tokens))
    if ids.ndim == 0 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(
            "tokens must be a sequence of integer ids, or one for each row, "
            f"but has shape {ids.shape} and dtype {ids.dtype}"
        )
    return ids.astype(np.int64)


def _has_an_axis(value: object) -> bool:
    return isinstance(value, Sequence) or bool(getattr(value, "shape", ()))


def _is_mlx(value: object) -> bool:
    return "mlx.core" in sys.modules and isinstance(value, sys.modules["mlx.core"].array)


def _on_host(values: object) -> object:
    if isinstance(values, torch.Tensor):
        return values.detach().cpu()
    if _is_mlx(values):  # under mx.compile this raises, which NumPy's reading of it cannot
        sys.modules["mlx.core"].eval(values)
    return values
