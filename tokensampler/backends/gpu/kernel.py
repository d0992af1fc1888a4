"""The kernels' buffers and text. A launcher adds a prelude and a signature, and compiles them."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).parent / "kernels"
THREADS = 256  # in a group, as in place.h
PADDED_WIDTH = 8  # as in place.h. MLX moves an input of fewer elements to another address space
FORMATS = ("float32", "float16", "bfloat16")  # of scores, as in scores.h

BUFFER_TYPES = {
    name: kind
    for kind, names in {
        "uint8": "statuses",
        "uint32": "program edits mask widths lane_keys new_lane_keys earlier flags",
        "uint64": "seeds streams positions generated numbers summaries new_summaries histograms "
        "cuts ceilings tile_masses tile_lasts reports weights",
        "int64": "history recent forced",
        "float32": "edited kept logprobs",
    }.items()
    for name in names.split()
}
"""Scores are in one of FORMATS, and tokens are of the type that the framework's loops want."""

_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)


class Kernel(NamedTuple):
    """kernels/NAME.inc holds `#include` lines and the body of a kernel.

    The body knows each buffer by its name, the shape of an input `x` as `x_shape`, its own thread
    as `place`, and the namespace `tokensampler` as `ts`.

    Attributes:
        inputs, outputs: the names of the buffers, separated by spaces.
    """

    name: str
    inputs: str
    outputs: str


class Variant(NamedTuple):
    """What is compiled: a kernel, and constants for its namespace."""

    kernel: Kernel
    constants: tuple[tuple[str, int], ...] = ()

    @property
    def name(self) -> str:
        values = (str(value) for _, value in self.constants)
        return "_".join(["tokensampler", self.kernel.name, *values])

    def text(self, prelude: Path) -> tuple[str, str]:
        """All that goes before the kernel, and its body."""
        headers, body = _split(f"{self.kernel.name}.inc", set())
        lines = "".join(f"TS_CONSTANT u32 {name} = {value};\n" for name, value in self.constants)
        constants = f"namespace tokensampler {{\n{lines}}}\n"
        return _code(prelude) + constants + headers, body


@functools.cache
def _code(path: Path) -> str:
    """A file without comments and indentation, since MLX hashes the text at every dispatch."""
    lines = path.read_text(encoding="utf-8").splitlines()
    return "".join(f"{code}\n" for line in lines if (code := line.partition("//")[0].strip()))


def _split(file: str, seen: set[str]) -> tuple[str, str]:
    """The code of all that a file includes, each header once, and then its own."""
    text = _code(SOURCES / file)
    included: list[str] = []
    for name in _INCLUDE.findall(text):
        if name not in seen:
            seen.add(name)
            included += _split(name, seen)
    return "".join(included), _INCLUDE.sub("", text)


_KEYS = "seeds streams positions"
_SURVEYED = "scores program lane_keys summaries"
RECALL = Kernel("recall", "history widths", "recent")
EDIT = Kernel(
    "edit",
    "scores program edits generated mask recent forced earlier",
    "edited lane_keys summaries",
)
SURVEY = Kernel("survey", "scores program", "lane_keys summaries")
HISTOGRAM = Kernel("histogram", _SURVEYED, "histograms")
CUT = Kernel("cut", f"{_SURVEYED} histograms", "cuts")
WEIGH = Kernel("weigh", f"{_SURVEYED} cuts", "tile_masses tile_lasts")
XTC = Kernel("xtc", f"{_SURVEYED} cuts tile_masses numbers {_KEYS}", "ceilings")
KEPT = Kernel(
    "kept", f"{_SURVEYED} cuts ceilings earlier", "kept new_lane_keys new_summaries statuses flags"
)
WEIGHTS = Kernel("weights", f"{_SURVEYED} cuts", "weights")
DRAW = Kernel(
    "draw", f"{_SURVEYED} cuts tile_masses tile_lasts earlier {_KEYS}", "tokens statuses reports"
)
LOGPROB = Kernel("logprob", "reports numbers", "logprobs")
