"""Metal as the engine sees it."""

import dataclasses

from tokensampler.arrays import Array
from tokensampler.arrays.mlx import MLX
from tokensampler.arrays.tracing import is_placeholder, is_traced, mlx
from tokensampler.backends.gpu.backend import GpuBackend
from tokensampler.backends.gpu.launcher import Launcher
from tokensampler.backends.metal import device
from tokensampler.backends.metal.launcher import LAUNCHER
from tokensampler.backends.metal.replay import MetalReplay
from tokensampler.backends.request import Request
from tokensampler.plan import Plan


class Metal(GpuBackend):
    title = "Metal"
    framework = "mlx"

    def available(self) -> bool:
        return device.available()

    def require(self) -> None:
        if not device.available():
            raise RuntimeError(
                "backend='metal' needs a Mac with Apple silicon and MLX, but "
                f"{device.why_missing()}; backend='auto' gives the same tokens on any machine"
            )

    def why_not_by_default(self) -> str | None:
        if not device.available():
            return device.why_missing()
        return None if device.is_default() else "MLX's default device is the CPU"

    def launcher_for(self, scores: Array) -> Launcher:
        return LAUNCHER

    def replay(self, plans: tuple[Plan, ...], asked: bool) -> MetalReplay:
        return MetalReplay(self, plans, asked)

    def seeded(self, request: Request, is_random: bool, counts: bool) -> Request:
        """A transformed function is traced once, so it would repeat what Python supplied then."""
        if counts:
            _refuse_under_a_transform(
                request,
                "a sampler's count of its calls: use sampler.draw(scores, position=...) "
                "with an MLX array as position",
            )
        if request.seed is not None:
            return request
        if isinstance(request.framework, MLX) and is_traced(mlx().random.state[0]):
            halves = request.framework.seed_halves()
            return dataclasses.replace(request, seed=halves.view(mlx().uint64).reshape(()))
        if is_random:
            _refuse_under_a_transform(
                request,
                "a seed from MLX's global generator: use sampler.draw(scores, seed=...) with an "
                "MLX array as seed, or compile with inputs=mx.random.state and "
                "outputs=mx.random.state",
            )
        return dataclasses.replace(request, seed=request.framework.fresh_seed())


def _refuse_under_a_transform(request: Request, what: str) -> None:
    inputs = [x for x in (request.scores, request.tokens, request.mask) if LAUNCHER.holds(x)]
    if inputs and is_traced(*inputs) and any(map(is_placeholder, inputs)):
        raise ValueError(f"mx.compile and mx.vmap would freeze {what}")


METAL = Metal()
