"""`tokensampler check`: what a bug report needs, and whether the back ends agree."""

import argparse
import contextlib
import importlib.metadata
import itertools
import platform
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from tokensampler import __version__, backends, reference
from tokensampler.arrays import Array, to_numpy
from tokensampler.backends.cuda import backend as cuda
from tokensampler.backends.cuda.launcher import torch
from tokensampler.backends.gpu import parity, selfcheck
from tokensampler.backends.gpu.kernel import FORMATS
from tokensampler.backends.metal import device, search
from tokensampler.cli import timing
from tokensampler.cli.errors import CommandError
from tokensampler.extras import model_source
from tokensampler.sampler import Sampler
from tokensampler.terminal import escape_controls

PACKAGES = ("numpy", "mlx", "mlx-lm", "torch", "transformers")
VOCAB_SIZE = 151_936


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        metavar="NAME",
        help="also check the sampler on the scores of this model, by name or folder",
    )


def run(args: argparse.Namespace) -> int:
    mx = _if_installed("mlx.core")
    _print_section("Versions", list(_versions(mx)))
    row = np.random.default_rng(0).gumbel(-12, 0.8, (1, VOCAB_SIZE)).astype(np.float32)
    scores = {"cpu": row if mx is None else mx.array(row)}
    if device.available():
        scores["metal"] = scores["cpu"]
    if backends.CUDA.available():
        scores["cuda"] = torch().from_numpy(row).cuda()

    problems = {name: list(_problems(name, scores[name])) for name in scores}
    verdicts = [[name, "FAILED" if found else "passed"] for name, found in problems.items()]
    for name, why_missing in ("metal", device.why_missing), ("cuda", cuda.why_missing):
        if name not in problems:
            verdicts.append([name, f"not available: {why_missing()}"])
    _print_section("Parity with the reference (tokens, mass, cuts and weights)", verdicts)
    for name, found in problems.items():
        for line in "\n".join(dict.fromkeys(found)).splitlines():
            print(f"  {name}: {escape_controls(line)}")

    sound = {name: scores[name] for name, found in problems.items() if not found}
    has_mlx_lm = mx is not None and _if_installed("mlx_lm")
    peer = {"mlx-lm": scores["cpu"]} if has_mlx_lm else {}
    kind = "NumPy" if mx is None else "MLX"
    title = f"Median microseconds a token ({VOCAB_SIZE:,} synthetic float32 scores, {kind})"
    _print_section(title, list(timing.call_times(sound | peer)))
    passed = len(sound) == len(problems)
    if args.model is not None:
        passed = _check_model(args.model) and passed
    if mx is not None and has_mlx_lm:
        _print_loop(mx, args.model, [name for name in ("metal", "cpu") if name in sound])
    print("\nAll checks passed." if passed else "\nSome checks FAILED.")
    return 0 if passed else 1


def _if_installed(module: str) -> ModuleType | None:
    with contextlib.suppress(ImportError):
        return importlib.import_module(module)
    return None


def _print_loop(mx: ModuleType, name: str | None, names: list[str]) -> None:
    model = None
    if name is not None and "metal" in names:  # on a CPU, a real model would take minutes
        with contextlib.suppress(OSError, ValueError):  # mlx-lm runs no masked model
            model, _ = importlib.import_module("mlx_lm").load(model_source(name))
    if model is None:
        name = f"a random Llama of {timing.LAYERS} layers and {VOCAB_SIZE:,} ids"
        model = timing.random_llama(mx, VOCAB_SIZE)
    title = f"Median tokens a second in mlx-lm's loop ({name})"
    _print_section(escape_controls(title), list(timing.loop_rates(mx, model, names)))
    if timing.has_grammars():
        print("  In the last row, mlx-lm's own sampler runs with no schema and no budget.")
    else:
        print("  No loop with a schema was timed, since llguidance is not installed.")


def _versions(mx: ModuleType | None) -> Iterator[list[str]]:
    yield ["tokensampler", __version__]
    yield ["Python", platform.python_version()]
    for package in PACKAGES:
        try:
            yield [package, importlib.metadata.version(package)]
        except importlib.metadata.PackageNotFoundError:
            yield [package, "not installed"]
    yield ["system", platform.platform()]
    if mx is None:
        yield ["device", platform.processor() or platform.machine()]
    else:
        found = mx.device_info(device.find()) if device.available() else mx.device_info()
        yield ["device", f"{found.get('device_name')} ({found.get('architecture')})"]
    if backends.CUDA.available():
        yield ["CUDA device", f"{torch().cuda.get_device_name()} (CUDA {torch().version.cuda})"]


def _problems(name: str, scores: Array) -> Iterator[str]:
    backend = backends.GPUS.get(name, backends.CPU)
    checks: list[tuple[Any, ...]] = [
        (parity.compare, backend, schedule, format, reference.run)
        for schedule, format in itertools.product(parity.SCHEDULES.values(), FORMATS)
    ]
    if name == "metal":
        checks += [(search.check, word_type) for word_type in search.WORD_TYPES]
    checks.append((_compare_samplers, name, scores))
    return filter(None, itertools.starmap(selfcheck.attempt, checks))


def _compare_samplers(name: str, scores: Array) -> str | None:
    """The calls that are timed, which on a GPU are the lazy ones."""
    for label, settings in timing.SETTINGS.items():
        ours, right = (Sampler(**settings, seed=0, backend=x) for x in (name, "reference"))
        if any(to_numpy(ours(scores)) != to_numpy(right(scores)) for _ in range(3)):
            return f"wrong token for {label}"
    return None


def _check_model(name: str) -> bool:
    from tokensampler.testing.models import check_model

    try:
        report = check_model(name)
    except (ImportError, OSError, ValueError) as error:
        raise CommandError(str(error)) from error
    print(f"\n{report}")
    return report.passed


def _print_section(title: str, rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{title}")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print(escape_controls(f"  {'   '.join(cells)}".rstrip()), flush=True)
