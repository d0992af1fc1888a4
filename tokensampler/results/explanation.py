"""The result of Sampler.explain, and how it looks in a terminal and in a notebook."""

import html
import unicodedata
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokensampler.plan import Status

BAR_WIDTH = 12
NAME_WIDTH = 60
TEXT_WIDTH = 24


class StageReport(NamedTuple):
    name: str
    tokens: int  # how many are left
    mass: float  # the probability that those had before the chain
    entropy: float  # in bits, of what a draw at this point would sample


class Candidate(NamedTuple):
    token: int
    text: str | None  # as the tokenizer gave it, not escaped
    before: float
    after: float


class _Bar(NamedTuple):
    probability: float


class _Table(NamedTuple):
    alignments: str  # "<" or ">" for each column
    rows: list[list[str | _Bar]]  # headings first


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """One draw, stage by stage. `str` is safe for a terminal, and a notebook shows tables.

    Attributes:
        token: the pick, which is `draw`'s.
        status: what was wrong with the row, if anything.
        stages: (name, tokens, mass, entropy) of the scores, and after the mask and each stage.
        candidates: (token, text, before, after) of the pick and the best before and after.
        state: `draw`'s state, for a chain with memory.
    """

    token: int
    status: Status
    stages: tuple[StageReport, ...]
    candidates: tuple[Candidate, ...]
    state: NDArray[np.float64] | None = None

    def __repr__(self) -> str:
        return "\n\n".join([*map(_as_text, self._tables()), self._verdict()])

    def _repr_html_(self) -> str:
        # The classes keep a notebook from typesetting the text between two "$" tokens as TeX.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"{''.join(map(_as_html, self._tables()))}<p>{_code(self._verdict())}</p></div>"
        )

    def _tables(self) -> tuple[_Table, _Table]:
        stages = _Table("<>>>", [["stage", "tokens", "mass", "entropy"]])
        for name, tokens, mass, entropy in self.stages:
            shown = _shorten(repr(name)[1:-1], NAME_WIDTH)
            stages.rows.append([shown, f"{tokens:,}", _percent(mass), f"{entropy:.2f} bits"])
        candidates = _Table("<><><><", [["", "id", "", "before", "", "after", ""]])
        for token, text, before, after in self.candidates:
            label = [">" if token == self.token else "", str(token), _quote(text)]
            candidates.rows.append(
                [*label, _percent(before), _Bar(before), _percent(after), _Bar(after)]
            )
        return stages, candidates

    def _verdict(self) -> str:
        pick = next(c for c in self.candidates if c.token == self.token)
        label = f"{pick.token} {_quote(pick.text)}".rstrip()
        faults = " and ".join(str(flag.name) for flag in Status if flag & self.status)
        note = f" (the row is flagged {faults})" if faults else ""
        return f"picked {label} with probability {_percent(pick.after)}{note}"


def _quote(text: str | None) -> str:
    """Python's quoting shows spaces, and spells out every character that cannot be seen."""
    return "" if text is None else _shorten(repr(text), TEXT_WIDTH)


def _shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def _percent(share: float) -> str:
    return "0" if share == 0 else "<0.01%" if share < 0.00005 else f"{share:.2%}"


def _columns(text: str) -> int:
    """How many terminal columns the text takes."""
    spacing = [c for c in text if unicodedata.category(c) not in ("Mn", "Me")]
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)


def _as_text(table: _Table) -> str:
    rows = [
        [c if isinstance(c, str) else "#" * round(c.probability * BAR_WIDTH) for c in row]
        for row in table.rows
    ]
    widths = [max(map(_columns, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = []
        for cell, width, alignment in zip(row, widths, table.alignments, strict=True):
            padding = " " * (width - _columns(cell))
            if width:
                cells.append(cell + padding if alignment == "<" else padding + cell)
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def _code(text: str) -> str:
    return f'<code style="white-space:pre;background:none">{html.escape(text)}</code>'


def _html_bar(bar: _Bar) -> str:
    return f'<div style="width:{bar.probability * 10:.2f}em;height:0.8em;background:#4c8bd0"></div>'


def _as_html(table: _Table) -> str:
    lines = []
    for number, row in enumerate(table.rows):
        tag, cells = "td" if number else "th", []
        for cell, alignment in zip(row, table.alignments, strict=True):
            side = "left" if alignment == "<" else "right"
            content = _code(cell) if isinstance(cell, str) else _html_bar(cell)
            cells.append(f'<{tag} style="text-align:{side}">{content}</{tag}>')
        lines.append(f"<tr>{''.join(cells)}</tr>")
    return f"<table>{''.join(lines)}</table>"
