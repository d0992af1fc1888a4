"""A reply's text, sorted into thought and answer as its tokens come."""

import itertools
from typing import Literal, TypeAlias

from tokensampler.controls.phases import Phases

Part: TypeAlias = Literal["thinking", "answer", "marker"]


class PartSorter:
    """The tracker of phases says where a marker counts. Anywhere else it stays text.

    The pieces that it returns, put together, are the text that it was given.
    """

    def __init__(self, phases: Phases | None, start: str, end: str) -> None:
        self.thought_tokens = 0  # without those of the markers
        self._phases, self._markers = phases, {"thinking": start, "answer": end}
        self._held: list[str] = []  # the texts of the tokens that may turn out to be a marker

    @property
    def part(self) -> Part:
        return "thinking" if self._phases and self._phases.phase == "thinking" else "answer"

    @property
    def is_answering(self) -> bool:
        """Whether the text is in its answer, and not in what may be a marker."""
        return not self._held and self.part == "answer"

    def add(self, token: int, text: str, is_end: bool = False) -> list[tuple[Part, str]]:
        """Take a token and the text that it adds, and return the text whose part is now known."""
        before = self.part
        if self._phases is None or is_end:
            return [*self.flush(), (before, text)]
        self._phases.append([token])
        self._held.append(text)
        if self.part == before:
            return [] if self._phases.place.held else self.flush()
        head, marker, rest = "".join(self._held).partition(self._markers[self.part])
        if before == "thinking" and not marker and self._phases.place.call:
            head, rest = "", head  # a call's own message has ended the thought
        elif before == "thinking":
            ends = itertools.accumulate(map(len, self._held[:-1]))
            self.thought_tokens += sum(end <= len(head) for end in ends)
        self._held = []
        return [(before, head), ("marker", marker), (self.part, rest)]

    def flush(self) -> list[tuple[Part, str]]:
        held, self._held = self._held, []
        self.thought_tokens += len(held) if self.part == "thinking" else 0
        return [(self.part, "".join(held))]
