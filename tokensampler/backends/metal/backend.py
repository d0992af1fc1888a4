"""A plan run by the kernels."""

import dataclasses
import math
from functools import partial
from typing import Any

import numpy as np

from tokensampler.arrays import Array, to_numpy
from tokensampler.arrays.tracing import either_flags, is_placeholder, is_traced, mlx
from tokensampler.backends import cpu
from tokensampler.backends.metal import launch, tables
from tokensampler.backends.metal.program import Phase, Program, program_of
from tokensampler.backends.metal.tables import over_rows
from tokensampler.backends.request import Request, table
from tokensampler.plan import Outcome, Plan, Status, Want

_SETTINGS = "the per-row settings"


class _Call:
    """One request, taken through a program as far as the cuts of its last phase."""

    def __init__(self, program: Program, request: Request) -> None:
        self.program, self.shape = program, tuple(request.scores.shape)
        self.rows = self.shape[:-1]
        self.scores = tables.widened(
            tables.scores_table(request.scores, request.framework), -np.inf
        )
        tokens, mask = request.tokens, request.mask
        self._history = None if tokens is None else tables.history_table(tokens, self.rows)
        self.statuses: list[Array] = []  # of the phases before the last
        self.phase = program.phases[0]
        self._edit(None if mask is None else tables.mask_table(mask, self.rows, self.shape[-1]))
        for phase in program.phases[1:]:
            before, status = self.kept(tempered=False)
            self.phase, self.scores = phase, before
            self.statuses.append(status)
            self._edit(None)
            # A row with +inf or nothing left ends at its first cut or temperature.
            self.scores = mlx().where((status > Status.NAN.value)[:, None], before, self.scores)

    def _per_row(self, words: Array) -> Array:
        return tables.lined_up(_SETTINGS, words, self.program.shape, self.rows)

    def _edit(self, mask: Array | None) -> None:
        edits = self.phase.edits
        if edits.any or mask is not None:
            history = tables.history_table([], ()) if self._history is None else self._history
            program = self._per_row(edits.table(history.shape[1], mask is not None))
            (self.scores,) = over_rows(
                partial(launch.edit, edits.window),
                self.scores,
                program,
                program if mask is None else mask,  # then it is never read
                history,
            )

    def _finish(self, function: Any, *keys: Array, tempered: bool = False) -> Any:
        program = self._per_row(self.phase.table(tempered))
        return over_rows(partial(function, self.phase), self.scores, program, *keys)

    def _with_earlier(self, status: Array) -> Array:
        return either_flags(status, self.statuses[-1]) if self.statuses else status

    def draw(self, keys: list[Array]) -> tuple[Array, Array, Array]:
        token, status, reports = self._finish(launch.draw, *keys)
        return token, self._with_earlier(status), reports

    def kept(self, tempered: bool) -> tuple[Array, Array]:
        scores, status = self._finish(launch.kept, tempered=tempered)
        return scores, self._with_earlier(status)

    def weights(self) -> Array:
        return self._finish(launch.weights)[0]

    def like_scores(self, values: Array) -> Array:
        return values[:, : self.shape[-1]].reshape(self.shape)

    def temperatures(self, status: Array) -> Any:
        """A row with no distribution keeps the temperature at which it lost it."""
        result = np.ones(len(status))
        for phase, flags in zip(self.program.phases, [*self.statuses, status], strict=True):
            result = np.where(to_numpy(flags) > Status.NAN, result, self._temperatures_of(phase))
        return result.reshape(self.rows)

    def _temperatures_of(self, phase: Phase) -> Any:
        values = table(_SETTINGS, phase.temperatures.reshape(self.program.shape), self.rows, 0)
        return np.repeat(values, math.prod(self.rows) // len(values))


class MetalBackend:
    """Token and status stay lazy for MLX scores, if nothing else is wanted. All else is NumPy."""

    def run(self, plan: Plan, request: Request, want: Want) -> Outcome:
        program = program_of(plan)
        if program.lacking or not math.prod(request.scores.shape):
            return cpu.run(plan, request.to_batch(plan), want)
        lazy = request.framework.name == "mlx"
        if request.seed is None and not lazy:
            request = dataclasses.replace(request, seed=request.framework.fresh_seed())
        call = _Call(program, request)
        keys = tables.key_tables(request.seed, request.stream, request.position, call.rows)
        if lazy:
            _refuse_to_freeze(request, keys[0], call.phase.greedy)
        token, status, reports = call.draw(keys)
        if lazy and want == Want():
            return Outcome(token.reshape(call.rows), status.reshape(call.rows))

        outcome = Outcome.blank(plan, call.shape, want)
        outcome.token[...] = to_numpy(token).reshape(call.rows)
        outcome.status[...] = to_numpy(status).reshape(call.rows)
        if want.mass:
            columns = to_numpy(reports).T.reshape(3, *call.rows)
            outcome.mass[...], outcome.weight[...], outcome.cut[...] = columns
        if want.weights:
            outcome.weights[...] = to_numpy(call.like_scores(call.weights()))
        if want.scores:
            outcome.scores[...] = to_numpy(call.like_scores(call.kept(tempered=False)[0]))
            outcome.temperature[...] = call.temperatures(status)
        if want.top:  # no kernel lists the best tokens, and no key can change them
            ranked = cpu.run(plan, dataclasses.replace(request, seed=0).to_batch(plan), want)
            outcome.top_ids, outcome.top_weights = ranked.top_ids, ranked.top_weights
        return outcome

    def scores_after(self, plan: Plan, request: Request) -> tuple[Array, Any]:
        if not math.prod(request.scores.shape):
            status = np.zeros(request.scores.shape[:-1], np.uint8)
            return request.framework.float32_copy(request.scores), status
        call = _Call(program_of(plan), request)
        scores, status = call.kept(tempered=True)
        scores, status = call.like_scores(scores), status.reshape(call.rows)
        if request.framework.name == "mlx":
            return scores, status
        copy = np.array(to_numpy(scores))
        return request.framework.from_numpy(copy, request.scores), to_numpy(status)


def _refuse_to_freeze(request: Request, seeds: Array, greedy: bool) -> None:
    """A transformed function is traced once, so it would repeat whatever Python supplied then."""
    if request.counted:
        what = "a seeded sampler's count of its calls"
        remedy = "use sampler.draw(scores, position=...) with an MLX array as position"
    elif request.seed is None and not greedy and not is_traced(seeds):
        what = "a seed from MLX's global generator"
        remedy = (
            "use sampler.draw(scores, seed=...) with an MLX array as seed, or compile with "
            "inputs=mx.random.state and outputs=mx.random.state"
        )
    else:
        return
    inputs = request.scores, request.tokens, request.mask
    if any(isinstance(x, mlx().array) and is_placeholder(x) for x in inputs):
        raise ValueError(f"mx.compile and mx.vmap would freeze {what}: {remedy}")


METAL = MetalBackend()
