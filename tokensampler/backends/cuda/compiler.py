"""The kernels as CUDA source, and NVRTC. Neither needs a GPU or a driver."""

import functools
import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tokensampler.backends.gpu.kernel import BUFFER_TYPES, FORMATS, THREADS, Variant

PRELUDE = Path(__file__).with_name("prelude.h")
OPTIONS = ("--std=c++14", "--fmad=false")  # a fused multiply-add would change the weights

_TYPES = {
    "uint8": "ts::u8",
    "uint32": "ts::u32",
    "uint64": "ts::u64",
    "int64": "ts::i64",
    "float32": "float",
    "float16": "ts::u16",
    "bfloat16": "ts::u16",
}


@functools.cache
def shaped_inputs(variant: Variant) -> tuple[int, ...]:
    """The indices of the inputs whose shapes the kernel reads."""
    body, names = variant.text(PRELUDE)[1], variant.kernel.inputs.split()
    return tuple(index for index, name in enumerate(names) if f"{name}_shape" in body)


def source(variant: Variant) -> str:
    """A kernel takes its inputs, its outputs, and then the rows and width of each shaped input.

    Rows go along the grid's x, since its y ends at 65,535.
    """
    header, body = variant.text(PRELUDE)
    scores = FORMATS[dict(variant.constants).get("FORMAT", 0)]
    types = BUFFER_TYPES | {"scores": scores, "tokens": "int64"}
    inputs, outputs = variant.kernel.inputs.split(), variant.kernel.outputs.split()
    shaped = [inputs[index] for index in shaped_inputs(variant)]
    parameters = [
        *(f"const {_TYPES[types[name]]}* {name}" for name in inputs),
        *(f"{_TYPES[types[name]]}* {name}" for name in outputs),
        *(f"ts::i64 {name}_{axis}" for name in shaped for axis in ("rows", "width")),
    ]
    lines = [
        "namespace ts = tokensampler;",
        f'extern "C" __global__ void __launch_bounds__({THREADS})',
        f"{variant.name}({', '.join(parameters)}) {{",
        "const ts::Place place = {threadIdx.x, blockIdx.y, blockIdx.x, gridDim.x};",
        *(f"const int {x}_shape[] = {{int({x}_rows), int({x}_width)}};" for x in shaped),
    ]
    return header + "\n".join(lines) + f"\n{body}}}\n"


def nvrtc() -> Any:
    return importlib.import_module("cuda.bindings.nvrtc")


def _checked(result: tuple[Any, ...]) -> Any:
    """The bindings return a status and then the values."""
    if result[0]:
        raise RuntimeError(f"NVRTC failed with {result[0].name}")
    return result[-1]


class Built(NamedTuple):
    cubin: bytes  # machine code, which a driver older than NVRTC can load
    ptx: bytes  # what it was assembled from


def build(text: str, options: Sequence[str]) -> Built:
    api = nvrtc()
    program = _checked(api.nvrtcCreateProgram(text.encode(), b"tokensampler.cu", 0, [], []))

    def fetch(what: str) -> bytes:
        buffer = bytearray(_checked(getattr(api, f"nvrtcGet{what}Size")(program)))
        _checked(getattr(api, f"nvrtcGet{what}")(program, buffer))
        return bytes(buffer)

    try:
        (status,) = api.nvrtcCompileProgram(program, len(options), [x.encode() for x in options])
        if status:
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise RuntimeError(f"NVRTC failed with {status.name}: {log}")
        return Built(fetch("CUBIN"), fetch("PTX"))
    finally:
        api.nvrtcDestroyProgram(program)


def options_for(capability: tuple[int, int]) -> tuple[str, ...]:
    return (*OPTIONS, "--gpu-architecture=sm_{}{}".format(*capability))
