"""Metal as the engine sees it: which calls it takes."""

from collections.abc import Sequence

import numpy as np

from tokensampler.arrays.tracing import mlx
from tokensampler.backends.metal import device, parity, selfcheck
from tokensampler.backends.metal.backend import MetalBackend
from tokensampler.backends.metal.program import program_of
from tokensampler.backends.request import Request
from tokensampler.plan import Outcome, Plan, Want


class Metal(MetalBackend):
    framework = "mlx"

    def available(self) -> bool:
        return device.available()

    def require(self) -> None:
        if not device.available():
            raise RuntimeError(
                "backend='metal' needs a Mac with Apple silicon and MLX, but "
                f"{device.why_missing()}; backend='auto' gives the same tokens on any machine"
            )

    def declines(
        self, plans: Sequence[Plan], request: Request, want: Want, asked: bool
    ) -> str | None:
        if want.surprise or want.spread:
            return "only the CPU scores given tokens"
        if not asked:
            if not device.available():
                return device.why_missing()
            if not device.is_default():
                return "MLX's default device is the CPU"
            if want.mass or want.top or want.weights:
                return "probabilities are wanted, which are worked out on the CPU"
        for program in map(program_of, plans):
            if program.lacking:
                return f"the Metal kernels lack {program.lacking}"
            if problem := parity.failure(program, request, want):
                selfcheck.give_up("metal" if asked else "auto", problem)
                return f"the Metal kernels failed their self-check: {problem}"
        return None

    def run_rows(self, plans: Sequence[Plan], request: Request, want: Want) -> Outcome:
        keys = request.seed, request.stream, request.position
        columns = [*keys, *(x or [None] * len(plans) for x in (request.tokens, request.mask))]
        outcomes = [
            self.run(plan, Request(scores, request.framework, *inputs), want)
            for plan, scores, *inputs in zip(plans, request.scores, *columns, strict=True)
        ]
        stack = mlx().stack if request.framework.name == "mlx" else np.stack
        return Outcome(stack([x.token for x in outcomes]), stack([x.status for x in outcomes]))


METAL = Metal()
