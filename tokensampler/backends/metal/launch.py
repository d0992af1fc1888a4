"""The dispatches. Each function takes tables, and gives lazy arrays that lead with the rows.

    [recall, edit,]  survey  [histogram] [cut]  weigh, draw  |  kept  |  weights

`survey` reads each row once. `histogram` reads it again, and so does `weigh` if nothing is cut.
Otherwise only the lanes are read whose best score survives.
"""

from collections.abc import Sequence
from typing import Any

from tokensampler.arrays import Array, dtype_name
from tokensampler.backends.metal.device import mlx
from tokensampler.backends.metal.kernel import FEWEST_ELEMENTS, THREADS, Kernel
from tokensampler.backends.metal.program import Phase
from tokensampler.backends.metal.tables import word_table

TILE_BITS = 12  # from 8 to 12; no result depends on it
FORMATS = ("float32", "float16", "bfloat16")  # as in scores.h

_SURVEYED = "scores program lane_keys tile_tops"
RECALL = Kernel("recall", "history widths", "recent")
EDIT = Kernel("edit", "scores program mask recent", "edited")
SURVEY = Kernel("survey", "scores program", "lane_keys tile_tops tile_nans")
HISTOGRAM = Kernel("histogram", _SURVEYED, "histograms")
CUT = Kernel("cut", f"{_SURVEYED} histograms", "cuts")
WEIGH = Kernel("weigh", f"{_SURVEYED} cuts", "tile_masses tile_lasts")
DRAW = Kernel(
    "draw",
    f"{_SURVEYED} cuts tile_nans tile_masses tile_lasts seeds streams positions",
    "tokens statuses reports",
)
KEPT = Kernel("kept", f"{_SURVEYED} cuts tile_nans", "kept statuses")
WEIGHTS = Kernel("weights", f"{_SURVEYED} cuts", "weights")


def format_of(scores: Array) -> str:
    """The format in which scores of any framework reach the kernels."""
    name = dtype_name(scores)
    return name if name in FORMATS else "float32"


class _Grid:
    """Launches kernels over one table of scores."""

    def __init__(self, scores: Array) -> None:
        self.rows, self.width = scores.shape
        self.tiles = -(-self.width >> TILE_BITS)
        self.constants = {"FORMAT": FORMATS.index(format_of(scores)), "TILE_BITS": TILE_BITS}

    def for_tiles(self, kernel: Kernel, inputs: Sequence[Array], *outputs: Any) -> list[Array]:
        return kernel(inputs, outputs, (self.tiles, self.rows), **self.constants)

    def for_rows(self, kernel: Kernel, inputs: Sequence[Array], *outputs: Any) -> list[Array]:
        return kernel(inputs, outputs, (1, self.rows), **self.constants)

    def per_tile(self, dtype: Any, count: int = 1) -> tuple[tuple[int], Any]:
        return (max(self.rows * self.tiles * count, FEWEST_ELEMENTS),), dtype


def _survey_and_cut(grid: _Grid, phase: Phase, *given: Array) -> tuple[list[Array], Array]:
    """The inputs that the last kernels start with, and which tiles hold NaN."""
    mx = mlx()
    lanes = min(grid.width, THREADS)
    outputs = grid.per_tile(mx.uint32, lanes), grid.per_tile(mx.uint64), grid.per_tile(mx.uint32)
    lane_keys, tile_tops, tile_nans = grid.for_tiles(SURVEY, given, *outputs)
    surveyed = [*given, lane_keys, tile_tops]
    histograms = cuts = tile_tops  # stand-ins of the right type, which the programs never read
    if phase.has_histogram and grid.width > THREADS:
        (histograms,) = grid.for_tiles(HISTOGRAM, surveyed, grid.per_tile(mx.uint64, THREADS))
    if phase.has_cuts:
        output = (max(grid.rows, FEWEST_ELEMENTS),), mx.uint64
        (cuts,) = grid.for_rows(CUT, [*surveyed, histograms], output)
    return [*surveyed, cuts], tile_nans


def draw(phase: Phase, scores: Array, program: Array, *keys: Array) -> list[Array]:
    """Tokens, statuses, and reports [rows, 3] of mass, weight and the last survivor."""
    mx, grid = mlx(), _Grid(scores)
    inputs, tile_nans = _survey_and_cut(grid, phase, scores, program)
    weighed = [inputs[-1]] * 2  # stand-ins
    if not phase.greedy:
        weighed = grid.for_tiles(WEIGH, inputs, grid.per_tile(mx.uint64), grid.per_tile(mx.uint64))
    outputs = ((grid.rows,), mx.uint32), ((grid.rows,), mx.uint8), ((grid.rows, 3), mx.uint64)
    return grid.for_rows(DRAW, [*inputs, tile_nans, *weighed, *keys], *outputs)


def kept(phase: Phase, scores: Array, program: Array) -> list[Array]:
    """float32 scores with -inf where cut, and statuses."""
    mx, grid = mlx(), _Grid(scores)
    inputs, tile_nans = _survey_and_cut(grid, phase, scores, program)
    outputs = (scores.shape, mx.float32), ((grid.rows,), mx.uint8)
    return grid.for_tiles(KEPT, [*inputs, tile_nans], *outputs)


def weights(phase: Phase, scores: Array, program: Array) -> list[Array]:
    grid = _Grid(scores)
    inputs, _ = _survey_and_cut(grid, phase, scores, program)
    return grid.for_tiles(WEIGHTS, inputs, (scores.shape, mlx().uint64))


def edit(window: int, scores: Array, program: Array, mask: Array, history: Array) -> list[Array]:
    """float32 scores after the edits, which look at the last `window` tokens."""
    mx, recent = mlx(), history
    if window:
        width = max(min(window, history.shape[1]), FEWEST_ELEMENTS)
        output = (len(history), width), mx.int64
        (recent,) = RECALL([history, word_table([[width]])], [output], (1, len(history)))
    inputs = [scores, program, mask, recent]
    return _Grid(scores).for_tiles(EDIT, inputs, (scores.shape, mx.float32))
