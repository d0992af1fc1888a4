"""Kernels from the source files in kernels/, and their launch through mx.fast.metal_kernel."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokensampler.arrays import Array
from tokensampler.backends.metal import device

SOURCES = Path(__file__).parent / "kernels"
THREADS = 256  # in a group; the same as in prelude.h
FEWEST_ELEMENTS = 8  # MLX moves a smaller input to another address space, as another variant

_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)


def _split(file: str, seen: set[str]) -> tuple[str, str]:
    """The text of all that a file includes, each header once, and then its own text."""
    text = (SOURCES / file).read_text(encoding="utf-8")
    included: list[str] = []
    for name in _INCLUDE.findall(text):
        if name not in seen:
            seen.add(name)
            included += _split(name, seen)
    return "".join(included), _INCLUDE.sub("", text)


@dataclass(frozen=True)
class Kernel:
    """kernels/NAME.metal holds `#include` lines and the body of a kernel. MLX writes the signature.

    Attributes:
        inputs, outputs: the names of the buffers, separated by spaces.
    """

    name: str
    inputs: str
    outputs: str

    def __call__(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[tuple[tuple[int, ...], Any]],
        groups: tuple[int, int],
        **constants: int,
    ) -> list[Array]:
        """Lazy results, of these shapes and dtypes, from x by y groups of THREADS threads.

        Each input has at least FEWEST_ELEMENTS. `constants` become `uint`s in the namespace
        `tokensampler`; each new value, like each new dtype, is a new variant to compile and check.
        """
        results: list[Array] = _variant(self, *constants.items())(
            inputs=inputs,
            output_shapes=[shape for shape, _ in outputs],
            output_dtypes=[dtype for _, dtype in outputs],
            grid=(groups[0] * THREADS, groups[1], 1),
            threadgroup=(THREADS, 1, 1),
            stream=device.find(),
        )
        return results


@functools.cache
def _variant(kernel: Kernel, *constants: tuple[str, int]) -> Any:
    header, body = _split(f"{kernel.name}.metal", set())
    lines = "".join(f"constant constexpr uint {name} = {value};\n" for name, value in constants)
    return device.mlx().fast.metal_kernel(
        name="_".join(["tokensampler", kernel.name, *(str(value) for _, value in constants)]),
        input_names=kernel.inputs.split(),
        output_names=kernel.outputs.split(),
        source=body,
        header=f"namespace tokensampler {{\n{lines}}}\n{header}",
    )
