"""`tokensampler check`: what a bug report needs, and whether the back ends agree."""

import argparse
import contextlib
import importlib.metadata
import itertools
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from tokensampler import __version__, backends, reference
from tokensampler.arrays import Array, to_numpy
from tokensampler.backends.metal import device, parity, search, selfcheck
from tokensampler.backends.metal.launch import FORMATS
from tokensampler.cli.errors import CommandError
from tokensampler.sampler import Sampler
from tokensampler.terminal import escape_controls

PACKAGES = ("numpy", "mlx", "mlx-lm", "torch", "transformers")
VOCAB_SIZE = 151_936
SETTINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0.0},
    "T=0.8": {"temperature": 0.8},
    "T=0.7, k=50, p=0.9": {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
    "min_p=0.05": {"temperature": 1.0, "min_p": 0.05},
    "p=0.95": {"temperature": 1.0, "top_p": 0.95},
}
SECONDS_EACH = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        metavar="NAME",
        help="also check the sampler on the scores of this model, by name or folder",
    )


def run(args: argparse.Namespace) -> int:
    mx = _mlx()
    _print_section("Versions", list(_versions(mx)))
    scores = np.random.default_rng(0).gumbel(-12, 0.8, (1, VOCAB_SIZE)).astype(np.float32)
    scores = scores if mx is None else mx.array(scores)

    problems = {name: list(_problems(name, scores)) for name in _backends()}
    verdicts = [[name, "FAILED" if found else "passed"] for name, found in problems.items()]
    if "metal" not in problems:
        verdicts.append(["metal", f"not available: {device.why_missing()}"])
    _print_section("Parity with the reference (tokens, mass, cuts and weights)", verdicts)
    for name, found in problems.items():
        for line in "\n".join(dict.fromkeys(found)).splitlines():
            print(f"  {name}: {escape_controls(line)}")

    sound = [name for name, found in problems.items() if not found]
    kind = "NumPy" if mx is None else "MLX"
    title = f"Median microseconds a token ({VOCAB_SIZE:,} synthetic float32 scores, {kind})"
    _print_section(title, list(_times(sound, scores, mx)))
    passed = len(sound) == len(problems)
    if args.model is not None:
        passed = _check_model(args.model) and passed
    print("\nAll checks passed." if passed else "\nSome checks FAILED.")
    return 0 if passed else 1


def _mlx() -> Any:
    with contextlib.suppress(ImportError):
        return device.mlx()
    return None


def _backends() -> list[str]:
    return ["cpu", "metal"] if device.available() else ["cpu"]


def _versions(mx: Any) -> Iterator[list[str]]:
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


def _problems(name: str, scores: Array) -> Iterator[str]:
    backend = backends.METAL if name == "metal" else backends.CPU
    formats = [x for x in FORMATS if x != "bfloat16" or not isinstance(scores, np.ndarray)]
    checks: list[tuple[Any, ...]] = [
        (parity.compare, part, format, backend, reference.run)
        for part, format in itertools.product(parity.CASES, formats)
    ]
    if name == "metal":
        checks += [(search.check, word_type) for word_type in search.WORD_TYPES]
    checks.append((_compare_samplers, name, scores))
    return filter(None, itertools.starmap(selfcheck.attempt, checks))


def _compare_samplers(name: str, scores: Array) -> str | None:
    """The calls that are timed, which on Metal are the lazy ones."""
    for label, settings in SETTINGS.items():
        ours, right = (Sampler(**settings, seed=0, backend=x) for x in (name, "reference"))
        if any(to_numpy(ours(scores)) != to_numpy(right(scores)) for _ in range(3)):
            return f"wrong token for {label}"
    return None


def _times(names: list[str], scores: Array, mx: Any) -> Iterator[list[str]]:
    makers: dict[str, Callable[..., Any]] = {
        name: partial(Sampler, seed=0, backend=name) for name in names
    }
    with contextlib.suppress(ImportError):
        stock = importlib.import_module("mlx_lm.sample_utils").make_sampler
        makers["mlx-lm"] = lambda temperature, **others: stock(temperature, **others)
    wait = (lambda token: None) if mx is None else mx.eval
    yield ["", *makers]
    for label, settings in SETTINGS.items():
        seconds = [_median_seconds(make(**settings), scores, wait) for make in makers.values()]
        yield [label, *(f"{1e6 * x:,.0f}" for x in seconds)]


def _median_seconds(sampler: Any, scores: Array, wait: Callable[[Array], None]) -> float:
    wait(sampler(scores))  # compiles
    times: list[float] = []
    while len(times) < 3 or sum(times) < SECONDS_EACH:
        start = time.perf_counter()
        wait(sampler(scores))
        times.append(time.perf_counter() - start)
    return statistics.median(times)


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
