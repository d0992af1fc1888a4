"""What the figures were measured on, and how."""

import os
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import tokensampler as ts
from benchmarks import llama_cpp, max_pass, report
from benchmarks.options import Options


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


def describe(options: Options) -> None:
    packages = "numpy", "torch", "transformers", "mlx", "mlx-lm"
    versions = [f"{package} {version(package)}" for package in packages]
    if "llama.cpp" in options.peers:
        versions.append(f"llama.cpp {llama_cpp.version()}")
    report.paragraph(
        f"{processor()}, {os.cpu_count()} cores, {platform.system()}. "
        f"Python {platform.python_version()}, tokensampler {ts.__version__} (CPU back end), "
        f"{', '.join(versions)}. MLX's figures are of its {mlx_device()} back end."
    )
    report.paragraph(
        "Every call is made from Python, on one thread unless a table says otherwise. Contestants "
        "take turns on the same rows. Before each call the scores are written and read once, so "
        "they are in the cache as far as they fit, for every contestant and the max pass alike. "
        "One max pass is the faster of NumPy's `max` and a native loop of "
        f"{max_pass.vector_bits()}-bit vectors. llama.cpp's time includes filling its candidate "
        "array, natively. mlx-lm's leaves out the log-softmax that its loop runs first."
    )
    if options.quick:
        report.paragraph("**A quick run on short rows: its figures mean nothing.**")
