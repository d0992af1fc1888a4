"""The same values as an array of each framework, and back."""

import numpy as np
import pytest


class NumPy:
    token_dtype = "int64"

    def __init__(self):
        self.module, self.kind, self.seed = np, (np.ndarray, np.generic), np.random.seed

    def array(self, values, dtype="float32"):
        if dtype == "bfloat16":
            dtype = pytest.importorskip("ml_dtypes").bfloat16
        return np.array(values, dtype)

    def values(self, array):
        return np.array(array.tolist(), np.float64)

    def dtype(self, array):
        return str(array.dtype).split(".")[-1]

    def broadcast(self, array, shape):
        return self.module.broadcast_to(array, shape)


class Torch(NumPy):
    def __init__(self):
        self.module = torch = pytest.importorskip("torch")
        self.kind, self.seed = torch.Tensor, torch.manual_seed

    def array(self, values, dtype="float32"):
        return self.module.tensor(np.array(values)).to(getattr(self.module, dtype))


class MLX(NumPy):
    token_dtype = "uint32"

    def __init__(self):
        self.module = mx = pytest.importorskip("mlx.core")
        self.kind, self.seed = mx.array, mx.random.seed

    def array(self, values, dtype="float32"):
        mx = self.module
        kind = mx.bool_ if dtype == "bool" else getattr(mx, dtype)
        return mx.array(np.array(values)).astype(kind, stream=mx.cpu)


FRAMEWORKS = {"numpy": NumPy, "torch": Torch, "mlx": MLX}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(0, 2, shape).astype(np.float32)
