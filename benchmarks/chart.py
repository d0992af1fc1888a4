"""The README's chart: a line for each setting, and a dot on it for each sampler."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from benchmarks import machine, max_pass
from benchmarks.contestants import OURS
from benchmarks.report import microseconds
from benchmarks.timing import Timing

INK, FAINT = "#24292f", "#d8dee4"
MARKS = {  # shape, colour, size, and a shift off the line so that equal times both show
    OURS: ("o", "#0b5fd0", 9, 0),
    "llama.cpp": ("s", "#e08a00", 6.5, -0.1),
    "NumPy": ("D", "#11916b", 6, 0.1),
    "mlx-lm": ("^", "#b5509c", 7.5, -0.1),
    "transformers": ("v", "#6e7781", 7.5, 0.1),
}
STYLE = {
    "svg.fonttype": "none",  # text stays text, and the file small
    "svg.hashsalt": "",  # the same figures give the same file
    "font.size": 10,
    "text.color": INK,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
}


def draw(results: Mapping[str, Mapping[str, Timing]], caption: str, path: Path) -> None:
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(9, 4.2))
        axes = figure.add_axes((0.2, 0.14, 0.77, 0.69), xscale="log")
        lines = range(len(results))
        limits = [max_pass.limit(timings) for timings in results.values()]
        axes.plot(limits, lines, "|", color=INK, markersize=14, label="one max pass", zorder=4)
        for name, (marker, colour, size, shift) in MARKS.items():
            medians = [timings[name].median for timings in results.values()]
            label = f"mlx-lm ({machine.mlx_device()} back end)" if name == "mlx-lm" else name
            heights = [line + shift for line in lines]
            axes.plot(medians, heights, marker, color=colour, markersize=size, label=label)
        for line, timings in enumerate(results.values()):
            ours = timings[OURS].median
            axes.annotate(
                f"{microseconds(ours)} µs",
                (ours, line),
                xytext=(-3, 7),
                textcoords="offset points",
                color=MARKS[OURS][1],
                fontsize=9,
            )
        axes.set_yticks(lines, list(results))
        axes.set_ylim(len(results) - 0.5, -0.7)
        axes.set_xlim(left=min(limits) / 2)
        axes.xaxis.set_major_formatter(FuncFormatter(_duration))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.grid(color=FAINT, linewidth=0.7)
        axes.tick_params(length=0, pad=6)
        axes.spines[:].set_visible(False)
        figure.text(0.02, 0.94, "Median time to sample a token (log scale)", size=13, weight="bold")
        figure.legend(
            loc=(0.015, 0.845), ncols=6, frameon=False, handletextpad=0, columnspacing=1.2
        )
        figure.text(0.02, 0.025, caption, size=8.5)
        path.parent.mkdir(exist_ok=True)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _duration(seconds: float, _: object) -> str:
    return f"{seconds * 1e6:g} µs" if seconds < 0.999e-3 else f"{seconds * 1e3:g} ms"
