"""A request taken through a program by one launcher."""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from tokensampler._core import History
from tokensampler.arrays import Array, to_numpy
from tokensampler.backends.gpu import sequence, tables
from tokensampler.backends.gpu.launcher import Constant, Launcher
from tokensampler.backends.gpu.program import Program
from tokensampler.backends.gpu.thoughts import HostIds
from tokensampler.backends.request import Request, table
from tokensampler.plan import Status

_SETTINGS = "the per-row settings"
_Entry = TypeVar("_Entry")


class GpuCall:
    """The inputs of a request as tables. With `by_row`, they are as `Gpu.run_rows` gets them."""

    def __init__(
        self, launcher: Launcher, program: Program, request: Request, by_row: bool = False
    ) -> None:
        self.launcher, self.program = launcher, program
        self.shape = tuple(request.scores.shape)
        self.rows = rows = self.shape[:-1]
        self.scores = tables.scores_table(launcher, request.scores, request.framework)
        self.keys = tables.key_tables(
            launcher, request.seed, request.stream, request.position, rows
        )
        self.generated = self.keys[2]
        generated = request.generated
        if program.counts and generated is not None and generated is not request.position:
            self.generated = tables.key_tables(launcher, 0, 0, generated, rows)[2]
        if program.most_limits and all(map(launcher.holds, [request.tokens, request.scores])):
            # A thinking budget reads the ids on the host. A GPU works in order, so queue the ids
            # before the scores: it then computes the scores while the ids are read.
            request.framework.queue([request.tokens])
            request.framework.queue([request.scores])
        self.recent = self.forced = launcher.constant(sequence.NO_TOKENS)
        if by_row and isinstance(request.tokens, list):
            self._read_each_history(request.tokens)
        elif request.tokens is not None:
            self._read_history(request.tokens)
        self.mask = None
        if by_row and isinstance(request.mask, list):
            self.mask = tables.masks_table(launcher, request.mask, self.shape[-1])
        elif request.mask is not None:
            self.mask = tables.mask_table(launcher, request.mask, rows, self.shape[-1])

    def _read_each_history(self, each: Sequence[object]) -> None:
        launcher, program = self.launcher, self.program
        if program.window:
            self.recent = tables.recent_table(launcher, each, program.windows)
        if program.most_limits:
            self.forced = tables.forced_table(launcher, each, program.limits, self.shape[-1])

    def _read_history(self, tokens: object) -> None:
        launcher, program = self.launcher, self.program
        if program.most_limits:
            tokens = ids = tables.host_ids(tokens)
            each: list[HostIds]
            each = [ids] if isinstance(ids, History) else [*table("tokens", ids, self.rows, 1)]
            places = np.arange(len(program.limits)).reshape(program.shape)
            limits = [program.limits[i] for i in table(_SETTINGS, places, self.rows, 0)]
            count = max(len(each), len(limits))  # both line up with the rows, so one divides it
            self.forced = tables.forced_table(
                launcher, _stretched(each, count), _stretched(limits, count), self.shape[-1]
            )
        history = tables.history_table(launcher, tokens, self.rows, program.window)  # checks it too
        if program.window:
            self.recent = tables.recalled(launcher, history, program.window)

    def run(self, results: tuple[str, ...], tempered: bool = False) -> dict[str, Array]:
        """With `tempered`, "kept" is divided by the temperature."""
        launcher, program = self.launcher, self.program
        schedule = program.schedule(self.mask is not None, results)
        inputs = [self.scores, *self.keys]
        if schedule.has_edits:
            mask = launcher.constant(sequence.NO_MASK) if self.mask is None else self.mask
            inputs += self.generated, mask, self.recent, self.forced
        inputs += map(self._per_row, program.tables(schedule, self.recent.shape[1], tempered))
        found = launcher.run(sequence.run, schedule, *inputs, reuse=True)
        return dict(zip(results, found, strict=True))

    def _per_row(self, words: Constant) -> Array:
        values = self.launcher.constant(words)
        return tables.lined_up(self.launcher, _SETTINGS, values, self.program.shape, self.rows)

    def like_scores(self, values: Array) -> Array:
        return values[:, : self.shape[-1]].reshape(self.shape)

    def temperatures(self, statuses: Sequence[Array]) -> NDArray[np.float64]:
        """From each phase's statuses. A row with no distribution keeps what it had until then."""
        result = np.ones(math.prod(self.rows))
        for phase, flags in zip(self.program.phases, statuses, strict=True):
            values = table(_SETTINGS, phase.temperatures.reshape(self.program.shape), self.rows, 0)
            values = np.repeat(values, len(result) // len(values))
            result = np.where(to_numpy(flags) > Status.NAN, result, values)
        return result.reshape(self.rows)


def _stretched(entries: Sequence[_Entry], count: int) -> list[_Entry]:
    return [entries[i * len(entries) // count] for i in range(count)]
