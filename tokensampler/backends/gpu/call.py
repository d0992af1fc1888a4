"""A request taken through a program by one launcher."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokensampler.arrays import Array, to_numpy
from tokensampler.backends.gpu import sequence, tables
from tokensampler.backends.gpu.launcher import Constant, Launcher
from tokensampler.backends.gpu.program import Program
from tokensampler.backends.request import Request, table
from tokensampler.plan import Status

_SETTINGS = "the per-row settings"


class Call:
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
        if program.spares_prompt and request.generated is not None:
            self.generated = tables.key_tables(launcher, 0, 0, request.generated, rows)[2]
        self.mask = self.history = None
        if request.tokens is not None and by_row:
            self.history = tables.histories_table(launcher, request.tokens, program.window)
        elif request.tokens is not None:
            self.history = tables.history_table(launcher, request.tokens, rows, program.window)
        if request.mask is not None and by_row:
            self.mask = tables.masks_table(launcher, request.mask, self.shape[-1])
        elif request.mask is not None:
            self.mask = tables.mask_table(launcher, request.mask, rows, self.shape[-1])

    def run(self, results: tuple[str, ...], tempered: bool = False) -> dict[str, Array]:
        """With `tempered`, "kept" is divided by the temperature."""
        launcher, program = self.launcher, self.program
        layout = program.layout(self.mask is not None, results)
        inputs = [self.scores, *self.keys] + ([] if self.mask is None else [self.mask])
        width = 0
        if layout.has_history:
            history = self.history
            if history is None:
                history = tables.history_table(launcher, [], (), 0)
            width = sequence.recall_width(history, program.window)
            inputs += launcher.run(sequence.recall, width, history, reuse=False)
            inputs.append(self.generated)
        inputs += map(self._per_row, program.tables(layout, width, tempered))
        found = launcher.run(sequence.run, layout, *inputs, reuse=True)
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
