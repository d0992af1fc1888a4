"""CUDA as the engine sees it."""

import dataclasses
import functools
from contextlib import AbstractContextManager

from tokensampler.arrays import Array, Tensor
from tokensampler.backends.cuda import compiler
from tokensampler.backends.cuda.launcher import CudaLauncher, Device, torch
from tokensampler.backends.gpu.backend import GpuBackend
from tokensampler.backends.gpu.launcher import Launcher
from tokensampler.backends.request import Request


def why_missing() -> str | None:
    try:
        if not torch().cuda.is_available() or torch().version.hip:
            return "torch finds no CUDA device"
    except ImportError:
        return "torch is not installed"
    try:
        compiler.nvrtc()
    except ImportError:
        return "the package cuda-bindings is not installed"
    return None


class Cuda(GpuBackend):
    title = "CUDA"
    framework = ""  # "auto" offers it nothing, until its tests have passed on a real GPU

    def __init__(self) -> None:
        super().__init__()
        self._device = functools.cache(Device)

    def available(self) -> bool:
        return not why_missing()

    def require(self) -> None:
        if reason := why_missing():
            raise RuntimeError(
                f"backend='cuda' needs an NVIDIA GPU and torch's CUDA build, but {reason}; "
                "backend='auto' gives the same tokens on any machine"
            )

    def why_not_by_default(self) -> str | None:
        return "the CUDA kernels run only with backend='cuda'"

    def device_of(self, scores: Tensor) -> int:
        is_there = isinstance(scores, torch().Tensor) and scores.is_cuda
        return int(scores.device.index if is_there else torch().cuda.current_device())

    def launcher_for(self, scores: Array) -> Launcher:
        return CudaLauncher(self._device(self.device_of(scores)))

    def seeded(self, request: Request, is_random: bool, counts: bool) -> Request:
        """A CUDA graph would repeat what Python supplied while it was captured."""
        would_freeze = counts or (request.seed is None and is_random)
        if would_freeze and torch().cuda.is_current_stream_capturing():
            what = "a sampler's count of its calls" if counts else "a fresh seed"
            raise ValueError(
                f"a CUDA graph would freeze {what}: use sampler.draw(scores, seed=..., "
                "position=...) with a CUDA tensor as position"
            )
        if request.seed is None:
            return dataclasses.replace(request, seed=request.framework.fresh_seed())
        return request

    def checking(self, scores: Array) -> AbstractContextManager[object]:
        if torch().cuda.is_current_stream_capturing():
            raise RuntimeError(
                "the first call compiles and checks the CUDA kernels, which cannot be done while "
                "a CUDA graph is captured: make the same call once before the capture"
            )
        context: AbstractContextManager[object] = torch().cuda.device(self.device_of(scores))
        return context


CUDA = Cuda()
