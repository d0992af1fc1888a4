"""The dispatches of a call. Each phase of its program runs

    edit or survey  [histogram] [cut]

and then either hands its scores to the next phase, with `[weigh, xtc,] kept`, or is the last and
gives the results. `survey` reads each row once, and `edit` and `kept` survey what they write.
`histogram` reads it again, and so does `weigh` if nothing is cut. Otherwise only the lanes are read
whose best score survives.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tokensampler.arrays import Array, dtype_name
from tokensampler.backends.gpu import kernel
from tokensampler.backends.gpu.kernel import FORMATS, PADDED_WIDTH, THREADS, Kernel, Variant
from tokensampler.backends.gpu.launcher import Constant, Launcher, Shape
from tokensampler.reference.arithmetic import LN_2, LOG2_E, LOG2_SLACK

TILE_BITS = 12  # from 8 to 12; no result depends on it
_SIDE = 16  # as in group.h

_SOUND = Constant([[]])  # the flags of a row before its first phase
NO_MASK = Constant([[]])  # not _SOUND, since mx.compile refuses an input that it also captures
NO_TOKENS = Constant([[-1] * PADDED_WIDTH], "int64")
_FLOAT64S = [2 * LOG2_E, LN_2, LOG2_SLACK, *(1 / n for n in range(21, 0, -2))]  # as in float64.h
_NUMBERS = Constant([np.array(_FLOAT64S).view(np.uint64)], "uint64")


class Needs(NamedTuple):
    """Which dispatches one phase needs, for any of its rows."""

    edits: bool = False
    controls: bool = False  # among its edits is a minimum or a thinking budget
    histogram: bool = False
    cuts: bool = False
    xtc: bool = False
    greedy: bool = False  # for all of its rows


class Schedule(NamedTuple):
    """All that decides the dispatches, besides the shape and format of the scores.

    Attributes:
        results: names of the last phase's outputs. "statuses 0" are those of the first phase.
    """

    phases: tuple[Needs, ...]
    has_mask: bool
    has_history: bool
    results: tuple[str, ...]

    @property
    def has_edits(self) -> bool:
        return any(needs.edits for needs in self.phases)


def format_of(scores: Array) -> str:
    """The format in which scores of any framework reach the kernels."""
    name = dtype_name(scores)
    return name if name in FORMATS else "float32"


def constants(format: str) -> tuple[tuple[str, int], ...]:
    return ("FORMAT", FORMATS.index(format)), ("TILE_BITS", TILE_BITS)


class _Dispatcher:
    """Takes scores through the phases. It holds the current ones, with their survey and cut."""

    def __init__(self, launcher: Launcher, scores: Array, keys: Sequence[Array]) -> None:
        self.launcher, self.scores, self.keys = launcher, scores, keys
        self.rows, self.width = self.shape = tuple(scores.shape)
        self.tiles = -(-self.width >> TILE_BITS)
        lanes, runs = min(self.width, THREADS), min(self.width, _SIDE)
        self.survey_shapes = self._per_tile(lanes), self._per_tile(2 + runs)
        self.survey: Sequence[Array] = ()
        self.earlier = launcher.constant(_SOUND)

    def begin(self, needs: Needs, program: Array, edit_inputs: Sequence[Array]) -> None:
        """Edits, surveys and cuts the scores, as far as the phase needs."""
        self.needs, self.program = needs, program
        if needs.edits:
            more, shapes = [*edit_inputs, self.earlier], (self.shape, *self.survey_shapes)
            self.scores, *self.survey = self._launch(kernel.EDIT, self.tiles, more, *shapes)
        elif not self.survey:
            self.survey = self._launch(kernel.SURVEY, self.tiles, [], *self.survey_shapes)
        self.stand_in = self.survey[-1]  # for a uint64 input that the programs never read
        histograms = cuts = self.stand_in
        if needs.histogram and self.tiles > 1:
            size = self._per_tile(2 * THREADS + _SIDE + (THREADS + (1 << TILE_BITS)) // 4)
            (histograms,) = self._launch(kernel.HISTOGRAM, self.tiles, self.survey, size)
        if needs.cuts:
            (cuts,) = self._launch(kernel.CUT, 1, [*self.survey, histograms], self._per_row())
        self.survivors = [*self.survey, cuts]

    def _per_tile(self, count: int = 1) -> Shape:
        return (max(self.rows * self.tiles * count, PADDED_WIDTH),)

    def _per_row(self) -> Shape:
        return (max(self.rows, PADDED_WIDTH),)

    def _launch(
        self, which: Kernel, parts: int, more: Sequence[Array], *shapes: Shape
    ) -> Sequence[Array]:
        variant = Variant(which, constants(format_of(self.scores)))
        inputs = [self.scores, self.program, *more]
        return self.launcher.launch(variant, inputs, shapes, (parts, self.rows))

    def _weigh(self) -> Sequence[Array]:
        size = self._per_tile()
        return self._launch(kernel.WEIGH, self.tiles, self.survivors, size, size)

    def draw(self) -> Sequence[Array]:
        """Tokens, statuses, and reports that start with mass, weight and the last survivor."""
        weighed = [self.stand_in] * 2 if self.needs.greedy else self._weigh()
        more = [*self.survivors, *weighed, self.earlier, *self.keys]
        shapes = (self.rows,), (self.rows,), (self.rows, PADDED_WIDTH)
        return self._launch(kernel.DRAW, 1, more, *shapes)

    def weights(self) -> Array:
        return self._launch(kernel.WEIGHTS, self.tiles, self.survivors, self.shape)[0]

    def end(self) -> Array:
        """The phase's statuses. The scores become float32, with -inf where they were cut."""
        ceilings = self.stand_in
        if self.needs.xtc:
            more = [*self.survivors, self._weigh()[0], self.launcher.constant(_NUMBERS), *self.keys]
            (ceilings,) = self._launch(kernel.XTC, 1, more, self._per_row())
        more = [*self.survivors, ceilings, self.earlier]
        shapes = self.shape, *self.survey_shapes, (self.rows,), (self.rows, PADDED_WIDTH)
        kept = self._launch(kernel.KEPT, self.tiles, more, *shapes)
        self.scores, *self.survey, statuses, self.earlier = kept
        return statuses


def run(launcher: Launcher, schedule: Schedule, scores: Array, *tables: Array) -> list[Array]:
    """The schedule's results.

    Args:
        tables: seeds, streams and positions. Then, if any phase has edits, how many tokens were
            generated, the mask, the recent tokens and the forced ids. Then for each phase
            its program, and its edits if it has any.
    """
    rest, results, found = iter(tables[3:]), schedule.results, {}
    past = list(itertools.islice(rest, 4)) if schedule.has_edits else []
    dispatcher = _Dispatcher(launcher, scores, tables[:3])
    for number, needs in enumerate(schedule.phases):
        if number:
            found[f"statuses {number - 1}"] = dispatcher.end()
        dispatcher.begin(needs, next(rest), [next(rest), *past] if needs.edits else [])
    if "weights" in results:
        found["weights"] = dispatcher.weights()
    if "tokens" in results:
        found["tokens"], found["statuses"], found["reports"] = dispatcher.draw()
    if "logprobs" in results:
        found["logprobs"] = logprobs(launcher, found["reports"])
    if "kept" in results:
        found.setdefault("statuses", dispatcher.end())
        found["kept"] = dispatcher.scores
    return [found[name] for name in results]


def logprobs(launcher: Launcher, reports: Array) -> Array:
    inputs, rows = [reports, launcher.constant(_NUMBERS)], len(reports)
    return launcher.launch(Variant(kernel.LOGPROB), inputs, [(rows,)], (1, rows))[0]


def recall_width(length: int, window: int) -> int:
    """A power of two up to the window, so that a growing history seldom changes the shapes."""
    return max(min(1 << (length - 1).bit_length(), window), PADDED_WIDTH)


def recall(launcher: Launcher, width: int, history: Array) -> Sequence[Array]:
    """The last `width` tokens of each history, newest first."""
    inputs, rows = [history, launcher.constant(_width_table(width))], len(history)
    return launcher.launch(Variant(kernel.RECALL), inputs, [(rows, width)], (1, rows))


@functools.lru_cache(maxsize=256)
def _width_table(width: int) -> Constant:
    return Constant([[width]])


def features(schedule: Schedule, format: str) -> Iterator[tuple[str, str]]:
    """Each kernel that `run` launches, and each further path through one, with its format."""
    for number, needs in enumerate(schedule.phases):
        if needs.edits:
            yield "edit", format
            if schedule.has_history:
                yield "edit by history", format
            if number:
                yield "edit of a row that has ended", format
            if needs.controls:
                yield "edit by controls", format
            format = "float32"
        elif not number:
            yield "survey", format
        names = ["histogram"] * needs.histogram + ["cut"] * needs.cuts
        if number < len(schedule.phases) - 1:
            names += ["weigh", "xtc"] * needs.xtc + ["kept", "kept for a next phase"]
        else:
            names += {"kept", "weights", "tokens", "logprobs"}.intersection(schedule.results)
            if "tokens" in schedule.results and not needs.greedy:
                names += ["weigh", "weighed tokens"]
        yield from ((name, format) for name in names)
        format = "float32"
