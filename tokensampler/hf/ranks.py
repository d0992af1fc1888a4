"""Under tensor parallelism each rank draws by itself, so they all need one seed."""

import torch
from transformers import PreTrainedModel


def across_ranks(model: PreTrainedModel) -> torch.Tensor | None:
    """A DTensor on the ranks that compute one text together, for `fresh_seed`, if there are any."""
    if (getattr(model, "_tp_size", None) or 1) == 1:
        return None
    from torch.distributed.tensor import DTensor

    mesh = model._device_mesh
    mesh = mesh["tp"] if mesh.ndim > 1 else mesh
    return DTensor.from_local(torch.empty(0, device=mesh.device_type), mesh)
