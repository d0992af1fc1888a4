"""Prints what the emulator counts for a token: dispatches, bytes read and the critical path.

Run it on Linux, with clang: python -m tests.gpu.traffic
"""

from typing import NamedTuple

import numpy as np

from benchmarks.real_rows import SMOLLM, XLMR, real_rows
from tests.conformance.harness import Subject, on_host
from tests.emulator import emulated_device
from tokensampler import Sampler, backends

SETTINGS = {
    "greedy": {"temperature": 0.0},
    "T=0.8": {"temperature": 0.8},
    "min_p=0.05": {"min_p": 0.05},
    "k=50": {"top_k": 50},
    "T=0.7, k=50, p=0.9": {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
    "p=0.95": {"top_p": 0.95},
    "T=1.5, p=0.95": {"temperature": 1.5, "top_p": 0.95},
}
FLAT_WIDTH = 151_936


class Traffic(NamedTuple):
    """Each field has a number for each row."""

    dispatches: np.ndarray
    reads: np.ndarray  # bytes of scores read, over those of the row
    cut_loads: np.ndarray
    cut_barriers: np.ndarray
    loads: np.ndarray  # of all dispatches
    barriers: np.ndarray


def traffic(settings, rows):
    """The counts of a call on each row alone."""
    subject, counts = Subject("metal", on_host(backends.METAL)), []
    with emulated_device("count") as device:
        for row in rows:
            device.dispatches.clear()
            subject.run(Sampler(**settings).stages, row)
            every = device.dispatches
            cuts = [dispatch for dispatch in every if dispatch.kernel == "cut"]
            paths = [
                (sum(x.loads for x in some), sum(x.barriers for x in some))
                for some in (cuts, every)
            ]
            read = sum(dispatch.bytes_read["scores"] for dispatch in every)
            counts.append((len(every), read / row.nbytes, *paths[0], *paths[1]))
    return Traffic(*np.array(counts).T)


def flat_rows():
    normal = np.random.default_rng(0).standard_normal((2, FLAT_WIDTH), np.float32)
    return {"N(0, 1)": normal, "N(0, 0.01²)": normal / 100, "equal": normal[:1] * 0}


def main():
    cases = [(label, "xlm-roberta-base", real_rows(XLMR)) for label in SETTINGS]
    for name, rows in {"SmolLM2": real_rows(SMOLLM), **flat_rows()}.items():
        cases += [(label, name, rows) for label in ("T=0.7, k=50, p=0.9", "p=0.95")]
    print(
        "| Setting | Rows | Dispatches | Reads of the row | Loads in `cut` | Most "
        "| Barriers in `cut` | Loads in all | Barriers in all |\n|---|---|" + "--:|" * 7
    )
    for label, name, rows in cases:
        found = traffic(SETTINGS[label], rows)
        middle = Traffic(*map(np.median, found))
        counts = middle.cut_loads, found.cut_loads.max(), *middle[3:]
        print(
            f"| {label} | {name} | {middle.dispatches:.0f} | {middle.reads:.2f} | "
            + " | ".join(f"{count:.0f}" for count in counts)
            + " |",
            flush=True,
        )


if __name__ == "__main__":
    main()
