"""torch's tensors."""

from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokensampler.arrays.backlog import CudaBacklog
from tokensampler.arrays.base import Array, Tensor, rebased, wrong_dtype
from tokensampler.arrays.numpy import NUMPY


class Torch:
    name = "torch"

    def __init__(self, torch: ModuleType) -> None:
        self.torch = torch

    def read(self, scores: Tensor) -> NDArray[Any]:
        torch, dtype = self.torch, scores.dtype
        if scores.requires_grad or not scores.is_cpu:
            scores = scores.detach().cpu()
        if dtype is torch.bfloat16:
            scores = scores.view(torch.uint16)
        elif dtype is torch.float64:
            return NUMPY.read(scores.numpy())
        elif dtype is not torch.float32 and dtype is not torch.float16:
            scores = self.float32_copy(scores)
        return scores.numpy()  # type: ignore[no-any-return]

    def float32_copy(self, scores: Tensor) -> Array:
        if scores.is_complex():
            raise wrong_dtype(scores.dtype)
        torch, scores = self.torch, scores.detach()
        if scores.dtype is torch.float64 and scores.numel():
            row_max = partial(torch.amax, dim=-1, keepdim=True)
            scores = rebased(torch, scores, scores.float().double(), row_max)
        return scores.to(torch.float32, copy=True)

    def to_numpy(self, values: Tensor) -> NDArray[Any]:
        return np.asarray(values.detach().cpu())

    def from_numpy(self, values: Array, like: Tensor) -> Array:
        tensor = self.torch.from_numpy(np.asarray(values))
        if like.is_cpu:
            return tensor
        if not tensor.numel():
            return like.new_empty(tensor.shape, dtype=tensor.dtype)
        if like.is_cuda:  # only a copy from pinned memory is sure not to wait
            return tensor.pin_memory().to(like.device, non_blocking=True)
        return tensor.to(like.device)

    def tokens(self, ids: Array, like: Tensor) -> Array:
        return self.from_numpy(ids, like) if isinstance(ids, (np.ndarray, np.generic)) else ids

    def join(self, parts: Sequence[Array]) -> Array:
        return self.torch.cat(list(parts))

    def is_lazy(self, array: Tensor) -> bool:
        return not array.is_cpu

    def is_traced(self, array: Tensor) -> bool:
        return bool(array.is_cuda and self.torch.cuda.is_current_stream_capturing())

    def has_values(self, array: Tensor) -> bool:
        return not self.is_traced(array)

    def backlog(self) -> CudaBacklog[Any]:
        return CudaBacklog(self.torch)

    def queue(self, arrays: Sequence[Array]) -> None:
        pass  # torch queues each operation as it is called

    def carrying(self, token: Array, reports: Sequence[Array]) -> Array:
        return token

    def fresh_seed(self) -> int:
        return int(self.torch.empty((), dtype=self.torch.int64, device="cpu").random_())
