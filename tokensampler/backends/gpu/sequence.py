"""The dispatches of a call. Each phase of its program runs

    [edit]  survey  [histogram] [cut]

and then either hands its scores to the next phase, with `[weigh, xtc,] kept`, or is the last and
gives the results. `survey` reads each row once. `histogram` reads it again, and so does `weigh` if
nothing is cut. Otherwise only the lanes are read whose best score survives.
"""

import functools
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
_NO_TOKENS = Constant([[-1] * PADDED_WIDTH], "int64")
_FLOAT64S = [2 * LOG2_E, LN_2, LOG2_SLACK, *(1 / n for n in range(21, 0, -2))]  # as in float64.h
_NUMBERS = Constant([np.array(_FLOAT64S).view(np.uint64)], "uint64")


class Needs(NamedTuple):
    """Which dispatches one phase needs, for any of its rows."""

    edits: bool = False
    histogram: bool = False
    cuts: bool = False
    xtc: bool = False
    greedy: bool = False  # for all of its rows


class Layout(NamedTuple):
    """All that decides the dispatches, besides the shape and format of the scores.

    Attributes:
        results: names of the last phase's outputs. "statuses 0" are those of the first phase.
    """

    phases: tuple[Needs, ...]
    has_mask: bool
    has_history: bool
    results: tuple[str, ...]


def format_of(scores: Array) -> str:
    """The format in which scores of any framework reach the kernels."""
    name = dtype_name(scores)
    return name if name in FORMATS else "float32"


def constants(format: str) -> tuple[tuple[str, int], ...]:
    return ("FORMAT", FORMATS.index(format)), ("TILE_BITS", TILE_BITS)


class _Surveyed:
    """One phase's scores, surveyed and cut, and the dispatches that can follow."""

    def __init__(self, launcher: Launcher, needs: Needs, scores: Array, program: Array) -> None:
        self.launcher, self.needs = launcher, needs
        self.rows, self.width = self.shape = tuple(scores.shape)
        self.tiles = -(-self.width >> TILE_BITS)
        self.constants = constants(format_of(scores))
        self.inputs = [scores, program]
        sizes = self._per_tile(min(self.width, THREADS)), self._per_tile(2 + min(self.width, _SIDE))
        self.inputs += self._launch(kernel.SURVEY, self.tiles, [], *sizes)
        self.stand_in = self.inputs[-1]  # for a uint64 input that the programs never read
        histograms = cuts = self.stand_in
        if needs.histogram and self.tiles > 1:
            size = self._per_tile(2 * THREADS + _SIDE + (THREADS + (1 << TILE_BITS)) // 4)
            (histograms,) = self._launch(kernel.HISTOGRAM, self.tiles, [], size)
        if needs.cuts:
            (cuts,) = self._launch(kernel.CUT, 1, [histograms], self._per_row())
        self.inputs.append(cuts)

    def _per_tile(self, count: int = 1) -> Shape:
        return (max(self.rows * self.tiles * count, PADDED_WIDTH),)

    def _per_row(self) -> Shape:
        return (max(self.rows, PADDED_WIDTH),)

    def _launch(
        self, which: Kernel, parts: int, more: Sequence[Array], *shapes: Shape
    ) -> Sequence[Array]:
        variant = Variant(which, self.constants)
        return self.launcher.launch(variant, [*self.inputs, *more], shapes, (parts, self.rows))

    def _weigh(self) -> Sequence[Array]:
        return self._launch(kernel.WEIGH, self.tiles, [], self._per_tile(), self._per_tile())

    def draw(self, earlier: Array, keys: Sequence[Array]) -> Sequence[Array]:
        """Tokens, statuses, and reports that start with mass, weight and the last survivor."""
        weighed = [self.stand_in] * 2 if self.needs.greedy else self._weigh()
        shapes = (self.rows,), (self.rows,), (self.rows, PADDED_WIDTH)
        return self._launch(kernel.DRAW, 1, [*weighed, earlier, *keys], *shapes)

    def kept(self, earlier: Array, keys: Sequence[Array]) -> Sequence[Array]:
        """float32 scores with -inf where cut, statuses, and the same as flags for a next phase."""
        ceilings = self.stand_in
        if self.needs.xtc:
            more = [self._weigh()[0], self.launcher.constant(_NUMBERS), *keys]
            (ceilings,) = self._launch(kernel.XTC, 1, more, self._per_row())
        shapes = self.shape, (self.rows,), (self.rows, PADDED_WIDTH)
        return self._launch(kernel.KEPT, self.tiles, [ceilings, earlier], *shapes)

    def weights(self) -> Array:
        return self._launch(kernel.WEIGHTS, self.tiles, [], self.shape)[0]


def run(launcher: Launcher, layout: Layout, scores: Array, *tables: Array) -> list[Array]:
    """The layout's results.

    Args:
        tables: seeds, streams and positions; the mask, if the layout has one; with a history, the
            recent tokens and, as positions, how many were generated; and for each phase its edits,
            if it has any, and its program.
    """
    keys, rest = tables[:3], iter(tables[3:])
    earlier = launcher.constant(_SOUND)
    mask = next(rest) if layout.has_mask else earlier
    past = [next(rest), next(rest)] if layout.has_history else []
    found = {}
    for number, needs in enumerate(layout.phases):
        if needs.edits:
            past = past or [launcher.constant(_NO_TOKENS), keys[2]]
            scores = _edit(launcher, [scores, next(rest), mask, *past, earlier])
        phase = _Surveyed(launcher, needs, scores, next(rest))
        if number < len(layout.phases) - 1:
            scores, found[f"statuses {number}"], earlier = phase.kept(earlier, keys)
    if "kept" in layout.results:
        found["kept"], found["statuses"], _ = phase.kept(earlier, keys)
    if "weights" in layout.results:
        found["weights"] = phase.weights()
    if "tokens" in layout.results:
        found["tokens"], found["statuses"], found["reports"] = phase.draw(earlier, keys)
    if "logprobs" in layout.results:
        found["logprobs"] = logprobs(launcher, found["reports"])
    return [found[name] for name in layout.results]


def logprobs(launcher: Launcher, reports: Array) -> Array:
    inputs, rows = [reports, launcher.constant(_NUMBERS)], len(reports)
    return launcher.launch(Variant(kernel.LOGPROB), inputs, [(rows,)], (1, rows))[0]


def _edit(launcher: Launcher, inputs: Sequence[Array]) -> Array:
    rows, width = shape = tuple(inputs[0].shape)
    variant = Variant(kernel.EDIT, constants(format_of(inputs[0])))
    return launcher.launch(variant, inputs, [shape], (-(-width >> TILE_BITS), rows))[0]


def recall_width(history: Array, window: int) -> int:
    """A power of two up to the window, so that a growing history seldom changes the shapes."""
    length: int = history.shape[1]
    return max(min(1 << (length - 1).bit_length(), window), PADDED_WIDTH)


def recall(launcher: Launcher, width: int, history: Array) -> Sequence[Array]:
    """The last `width` tokens of each history, newest first."""
    inputs, rows = [history, launcher.constant(_width_table(width))], len(history)
    return launcher.launch(Variant(kernel.RECALL), inputs, [(rows, width)], (1, rows))


@functools.lru_cache(maxsize=256)
def _width_table(width: int) -> Constant:
    return Constant([[width]])


def features(layout: Layout, format: str) -> Iterator[tuple[str, str]]:
    """Each kernel that `run` launches, and each further path through one, with its format."""
    for number, needs in enumerate(layout.phases):
        if number:
            yield "earlier flags", ""
        if needs.edits:
            yield "edit", format
            if layout.has_history:
                yield "edit by history", format
            format = "float32"
        names = ["survey", *["histogram"] * needs.histogram, *["cut"] * needs.cuts]
        if number < len(layout.phases) - 1:
            names += ["weigh", "xtc", "kept"] if needs.xtc else ["kept"]
        else:
            names += {"kept", "weights", "tokens", "logprobs"}.intersection(layout.results)
            if "tokens" in layout.results and not needs.greedy:
                names += ["weigh", "weighed tokens"]
        yield from ((name, format) for name in names)
        format = "float32"
