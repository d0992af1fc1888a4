"""Markdown for the results."""

import textwrap
from collections.abc import Iterable, Sequence

NOT_RUN = "-"


def heading(text: str, level: int = 2) -> None:
    print(f"{'#' * level} {text}\n", flush=True)


def paragraph(text: str) -> None:
    print(textwrap.fill(text, 100, break_on_hyphens=False), end="\n\n", flush=True)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], labels: int = 1) -> None:
    """Print each row as soon as it is ready. Columns after the first `labels` align right."""
    _line(header)
    _line(["---"] * labels + ["--:"] * (len(header) - labels))
    for row in rows:
        _line(row)
    print(flush=True)


def _line(cells: Sequence[object]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def number(value: float) -> str:
    """Three significant digits, or all those before the point."""
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


def microseconds(seconds: float) -> str:
    return number(seconds * 1e6)


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def at_most(value: float, target: float) -> str:
    return f"{number(value)} (≤ {target:g}: {verdict(value <= target)})"


def at_least(value: float, target: float) -> str:
    return f"{number(value)} (≥ {target:g}: {verdict(value >= target)})"
