"""torch's DTensor. Each rank gathers what is sharded, and gets the same plain tensors back."""

from types import ModuleType
from typing import Any

from numpy.typing import NDArray

from tokensampler.arrays.base import Array, Tensor
from tokensampler.arrays.torch import Torch


class Distributed(Torch):
    """The tensors of one device mesh, all of whose ranks have to make the same calls."""

    def __init__(self, torch: ModuleType, like: Tensor) -> None:
        super().__init__(torch)
        self._mesh = like.device_mesh

    def read(self, scores: Tensor) -> NDArray[Any]:
        return super().read(gathered(scores.detach()))

    def float32_copy(self, scores: Tensor) -> Array:
        return super().float32_copy(gathered(scores.detach()))

    def to_numpy(self, values: Tensor) -> NDArray[Any]:
        return super().to_numpy(gathered(values.detach()))

    def fresh_seed(self) -> int:
        """That of the mesh's first rank, since the ranks' generators may differ."""
        torch, mesh = self.torch, self._mesh
        seed = torch.tensor([super().fresh_seed()], device=mesh.device_type)
        for axis in range(mesh.ndim):
            group = mesh.get_group(axis)
            torch.distributed.broadcast(seed, torch.distributed.get_global_rank(group, 0), group)
        return int(seed)


def is_distributed(tensor: object) -> bool:
    return hasattr(type(tensor), "full_tensor")


def gathered(tensor: Tensor) -> Array:
    """The whole of a DTensor, through which gradients flow. Any other array is as it was."""
    return tensor.full_tensor() if is_distributed(tensor) else tensor
