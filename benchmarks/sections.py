"""The questions that the benchmark answers, and the modules that answer each."""

import importlib
import sys
import traceback
from typing import NamedTuple

from benchmarks.options import Options


class Section(NamedTuple):
    title: str
    parts: list[str]  # modules, each with a `main(options)` that prints its method and its table


SECTIONS = {
    "loop": Section("In a loop", ["transformers_loop", "mlx_lm_loop"]),
    "peers": Section("Against the peers", ["against_peers", "categorical", "rounding"]),
    "limit": Section("Against the limit", ["against_limit"]),
    "everything": Section("With everything on", ["reasoning", "tool_grammars", "tool_calls"]),
    "gpu": Section("On a GPU's host", ["metal_host"]),
    "training": Section("In training", ["training"]),
    "server": Section("As a server", ["drop_in", "load", "strain"]),
}


def run(section: Section, options: Options) -> None:
    """The whole of a process, which exits with 1 if a part fails. The other parts still run."""
    import torch

    import tokensampler as ts

    ts.set_num_threads(1)
    has_failed = False
    for part in section.parts:
        torch.set_num_threads(1)  # a part that times nothing may take more
        try:
            importlib.import_module(f"benchmarks.{part}").main(options)
        except Exception:
            traceback.print_exc()
            has_failed = True
    sys.exit(has_failed)
