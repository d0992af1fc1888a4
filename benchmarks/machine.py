"""What the figures were measured on, and what holds for all of them."""

import os
import platform
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

from benchmarks import llama_cpp, report
from benchmarks.options import Options

PACKAGES = "tokensampler", "numpy", "torch", "transformers", "trl", "mlx", "mlx-lm", "llguidance"


def processor() -> str:
    if sys.platform == "darwin":
        command = ["sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.check_output(command, text=True).strip()
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def mlx_device() -> str:
    import mlx.core as mx

    return "GPU" if mx.default_device() == mx.gpu else "CPU"


def describe(command: str, options: Options) -> None:
    versions = {name: each.version for name in PACKAGES for each in distributions(name=name)}
    if llama_cpp.available():
        versions["llama.cpp"] = llama_cpp.version()
    report.paragraph(
        f"This page is the output of `{command}`, which `make bench` sets up and runs. "
        "[Speed](speed.md) explains what a call costs, and the misses."
    )
    report.paragraph(
        f"{processor()}, {os.cpu_count()} cores, {platform.system()}, Python "
        f"{platform.python_version()}, {', '.join(map(' '.join, versions.items()))}."
    )
    report.paragraph(
        "Contestants take turns in one run, and a time is a median unless it is called a mean. "
        "Trust the ratios more than the times, though on a shared machine even they move by a "
        "fifth from run to run. A target stands in brackets beside its figure. Calls are made from "
        "Python, and torch and tokensampler get one thread. Real rows are float32 scores from "
        "xlm-roberta-base (250,002 ids) and SmolLM2-135M (49,152), written and read once before "
        "each call, so that they are in the cache as far as they fit."
    )
    if options.quick:
        report.paragraph("**This was a quick run: its figures mean nothing.**")
