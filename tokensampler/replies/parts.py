"""A reply's text, sorted into thought and answer as its tokens come."""

from typing import Literal, TypeAlias

from tokensampler.controls.phases import Phases

Part: TypeAlias = Literal["thinking", "answer", "marker"]


class PartSorter:
    """The tracker of phases says where a marker counts. Anywhere else it stays text.

    The pieces that it returns, put together, are the text that it was given.
    """

    def __init__(self, phases: Phases | None, start: str, end: str) -> None:
        self.thought_tokens = 0  # the markers' among them
        self._phases, self._markers = phases, {"thinking": start, "answer": end}
        self._held = ""  # it may turn out to be a marker
        self._prompt_size = len(phases.ids) if phases else 0

    @property
    def part(self) -> Part:
        return "thinking" if self._phases and self._phases.phase == "thinking" else "answer"

    def add(self, token: int, text: str) -> list[tuple[Part, str]]:
        """Take a token and the text that it adds, and return the text whose part is now known."""
        if self._phases is None:
            return [("answer", text)]
        before = self.part
        self._phases.append([token])
        start, stop = self._phases.thought
        self.thought_tokens = max(stop - max(start, self._prompt_size), 0)
        self._held += text
        if self.part == before:
            return [] if self._phases.place.held else self.flush()
        head, marker, rest = self._held.partition(self._markers[self.part])
        self._held = ""
        return [(before, head), ("marker", marker), (self.part, rest)]

    def flush(self) -> list[tuple[Part, str]]:
        held, self._held = self._held, ""
        return [(self.part, held)]
