"""Markdown for the results."""

import sys
import textwrap
from collections.abc import Iterable, Sequence

NOT_RUN = "-"


def heading(text: str, level: int = 2) -> None:
    print(f"{'#' * level} {text}\n", flush=True)


def paragraph(text: str) -> None:
    print(textwrap.fill(text, 100, break_on_hyphens=False), end="\n\n", flush=True)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], labels: int = 1) -> None:
    """Columns after the first `labels` align right."""
    lines = [header, ["---"] * labels + ["--:"] * (len(header) - labels), *rows]
    print(*(f"| {' | '.join(map(str, cells))} |" for cells in lines), sep="\n", end="\n\n")
    sys.stdout.flush()


def number(value: float) -> str:
    """Up to three significant digits, or all those before the point."""
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


def microseconds(seconds: float) -> str:
    return number(seconds * 1e6)


def milliseconds(seconds: float) -> str:
    return number(seconds * 1e3)


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def at_most(value: float, target: float | None) -> str:
    if target is None:
        return number(value)
    return f"{number(value)} (≤ {target:g}: {verdict(value <= target)})"


def at_least(value: float, target: float) -> str:
    return f"{number(value)} (≥ {target:g}: {verdict(value >= target)})"
