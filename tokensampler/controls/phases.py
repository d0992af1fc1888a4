"""Where a text stands: before its thought, in it or in the answer, and whether it can be cut.

Markers are searched for in a text of symbols. A token's symbols are its bytes, as Latin-1, unless
it is matched by its id: then it has one symbol of its own, above U+00FF.
"""

import bisect
import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tokensampler.controls.markers import Markers

_SPACE = " \t\n\r"
_UNKNOWN = "\uffff"  # the symbol of a token without bytes
_STRING_PART = re.compile(r'\\.?|"', re.DOTALL)


class Place(NamedTuple):
    """The state after a token. Its indices count the prompt's ids too.

    Attributes:
        part: "opening" while a thought may still start, "thinking" or "answer".
        since: where the text of this phase starts: after its marker, and not in the prompt.
        thought: [start, stop) of the thought with its markers. The stop is 0 while it is open.
        held: the last symbols, if they may be the beginning of a marker.
        held_since: in the opening, the token in which they begin.
        call: "" outside a tool call. In one it is "new" before its first symbol, and then "text"
            or, for a JSON object, "json", "string" or "escape".
        missing: how many bytes the last character lacks.
        split: how many tokens in a row have ended inside a character.
    """

    part: str
    since: int
    thought: tuple[int, int] = (0, 0)
    held: str = ""
    held_since: int = 0
    call: str = ""
    missing: int = 0
    split: int = 0


class Phases:
    """Follows the tokens of one request. `ids` are the prompt's and those appended."""

    def __init__(self, markers: Markers, prompt: Sequence[int] = ()) -> None:
        self.markers, self.ids = markers, list(prompt)
        self._reader = _shared_reader(markers)
        self.place = self._reader.after_prompt(self.ids)
        self._earlier: list[Place] = []
        self._quiet: Place | None = None  # a place that only a notable token can change

    @property
    def phase(self) -> str:
        return "thinking" if self.place.part == "thinking" else "answer"

    @property
    def thought(self) -> tuple[int, int]:
        """[start, stop) of the thought so far in `ids`, with its markers, or (0, 0)."""
        start, stop = self.place.thought
        return start, len(self.ids) if self.place.part == "thinking" else stop

    def append(self, ids: Iterable[int]) -> None:
        for token in ids:
            self.take(token)

    def take(self, token: int) -> bool:
        """Append one token, and say whether the place may have changed."""
        self._earlier.append(self.place)
        self.ids.append(token)
        if self.place is self._quiet and token not in self._reader.notable:
            return False
        self.place = place = self._reader.after(self.place, token, len(self.ids) - 1)
        if not (place.held or place.call or place.split or place.part == "opening"):
            self._quiet = place
        return True

    def rewind(self, count: int) -> None:
        if not 0 <= count <= len(self._earlier):
            raise ValueError(f"count must be from 0 to {len(self._earlier)}, but is {count}")
        if count:
            self.place = self._earlier[-count]
            del self._earlier[-count:], self.ids[-count:]

    def copy(self) -> "Phases":
        other = Phases.__new__(Phases)
        vars(other).update(vars(self), ids=self.ids.copy(), _earlier=self._earlier.copy())
        return other

    def __reduce__(self) -> tuple[type["Phases"], tuple[Markers, list[int]], list[int]]:
        """Only the ids are stored, so that a later release is free to track them otherwise."""
        start = len(self.ids) - len(self._earlier)
        return Phases, (self.markers, self.ids[:start]), self.ids[start:]

    __setstate__ = append


class _Reader:
    """The markers as symbols, and the rules that lead from one place to the next."""

    def __init__(self, markers: Markers) -> None:
        self._spelling = spelling = markers.spelling
        self._tokens = spelling.tokens if spelling else ()
        self._header = markers.header.decode("latin-1")
        calls = markers.call_start, markers.call_end, markers.call_message
        each = markers.start, markers.end, *calls
        self._own: dict[int, str] = {}
        for ids, is_text in zip(each, [markers.are_texts] * 2 + [True] * 3, strict=True):
            text = self._text(ids)
            if len(ids) == 1 or not is_text or _UNKNOWN in text or not text.strip(_SPACE):
                self._own |= {token: chr(256 + i) for i, token in enumerate([*self._own, *ids])}
        # Encoding a marker may have put a space before it.
        self._start, self._end, self._call_start, self._call_end, self._call_message = (
            self._text(ids).lstrip(_SPACE) for ids in each
        )
        # gpt-oss may name its answer's type before the end's last token: "final <|constrain|>json".
        has_types = spelling is not None and spelling.tag("<|constrain|>") is not None
        is_header = spelling is not None and markers.end[-1:] == (spelling.tag("<|message|>"),)
        last = self._text(markers.end[-1:])
        self._before_type = self._end.removesuffix(last) if has_types and is_header else ""
        self._turn_ends = spelling.special.difference(*each) if spelling else frozenset()
        # The tokens that can begin a marker after the opening, or that leave a character open.
        firsts = self._end[:1] + self._call_start[:1] + self._call_message[:1]
        initials = firsts.encode("latin-1", "ignore")
        self.notable = frozenset(self._own) | {
            token
            for token, spelled in enumerate(self._tokens)
            if spelled.translate(None, initials) != spelled
            or (not spelled.isascii() and _missing(0, spelled))
        }

    def after_prompt(self, prompt: list[int]) -> Place:
        """A thought is open from the first start that no end and no other turn follows."""
        size = len(prompt)
        opening = Place("opening" if self._start else "answer", size)
        turn = next((i + 1 for i in reversed(range(size)) if prompt[i] in self._turn_ends), 0)
        texts = list(map(self._symbols, prompt[turn:])) if self._start else []
        text = "".join(texts)
        rest = text
        for closer in filter(None, [self._end, self._call_message, self._header]):
            rest = rest.rpartition(closer)[2]
        if texts and self._start in rest:
            offset = text.index(self._start, len(text) - len(rest))
        elif self._spelling and (held := marker_beginning(rest, [self._start])):
            offset = len(text) - len(held)
        else:
            return opening
        stops = list(itertools.accumulate(map(len, texts)))
        first = bisect.bisect_right(stops, offset)
        place = self._read(opening, text[offset : stops[first]], turn + first)
        for index in range(turn + first + 1, size):
            place = self.after(place, prompt[index], index)
        # Markers without a spelling are a grammar's. It takes an end marker only if the reply
        # writes all of it, so a part that ends the prompt is not held.
        return place._replace(since=size, held=place.held if self._spelling else "")

    def after(self, place: Place, token: int, index: int) -> Place:
        missing = _missing(place.missing, self._spelling[token]) if self._spelling else 0
        if missing or place.split:
            place = place._replace(missing=missing, split=missing and place.split + 1)
        return self._read(place, self._symbols(token), index)

    def _symbols(self, token: int) -> str:
        spelled = self._tokens[token] if 0 <= token < len(self._tokens) else b""
        return self._own.get(token) or spelled.decode("latin-1") or _UNKNOWN

    def _text(self, ids: Iterable[int]) -> str:
        return "".join(map(self._symbols, ids))

    def _read(self, place: Place, new: str, index: int) -> Place:
        """The place after these symbols of the token at `index`."""
        if place.part == "opening":
            return self._read_opening(place, new, index)
        text = place.held + new
        ends = [self._end, self._call_message] if place.part == "thinking" else []
        is_at_type = ends and place.held and place.held == self._before_type
        if is_at_type and not self._end.startswith(text[: len(self._end)]):
            return place
        watched = [m for m in (*ends, self._call_end if place.call else self._call_start) if m]
        found = [(text.index(marker) + len(marker), marker) for marker in watched if marker in text]
        stop, marker = min(found, key=lambda each: each[0], default=(len(text), None))
        call = place.call and _in_call(place.call, text[len(place.held) : stop])
        if marker is None:
            return place._replace(held=marker_beginning(text, watched), call=call)
        if marker in ends:  # even in a call, which may be only a mention of one
            thought = place.thought[0], index + 1
            place = place._replace(part="opening", since=index + 1, thought=thought)
            call = "" if marker == self._end else "new"
        elif call not in ("string", "escape"):  # in a JSON string, a call's end is text
            call = "" if call else "new"
        return self._read(place._replace(held="", call=call), text[stop:], index)

    def _read_opening(self, place: Place, new: str, index: int) -> Place:
        text = (place.held + new).lstrip(_SPACE)
        first = place.held_since if place.held else index
        if text.startswith(self._start):
            # A thought that follows another at once counts as part of it.
            thought = place.thought[0] if place.thought[1] else first, 0
            place = place._replace(part="thinking", since=index + 1, thought=thought, held="")
            return self._read(place, text[len(self._start) :], index)
        if self._start.startswith(text):
            return place._replace(held=text, held_since=first)
        if place.held and place.held_since < place.since:  # the prompt's last symbols were text
            return self._read_opening(place._replace(held=""), new, index)
        return self._read(place._replace(part="answer", held=""), text, index)


_shared_reader = functools.lru_cache(maxsize=8)(_Reader)


def marker_beginning(text: str, markers: Sequence[str]) -> str:
    """The longest end of the text that one of the markers starts with."""
    longest = ""
    for marker in markers:
        start = text.find(marker[:1], -len(marker))
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[:1], start + 1)
        if 0 <= start < len(text) - len(longest):
            longest = text[start:]
    return longest


def _in_call(call: str, text: str) -> str:
    """A place's `call` after more of the call's text."""
    if call == "new" and text.strip(_SPACE):
        call = "json" if text.lstrip(_SPACE)[0] == "{" else "text"
    if call in ("new", "text") or not text:
        return call
    if call == "escape":
        call, text = "string", text[1:]
    for part in _STRING_PART.findall(text):
        if part == '"':
            call = "json" if call == "string" else "string"
        elif part == "\\" and call == "string":
            call = "escape"
    return call


def _missing(missing: int, spelled: bytes) -> int:
    """How many bytes of UTF-8 the last character lacks, if it lacked `missing` before these."""
    for byte in spelled[-4:]:
        if 0x80 <= byte < 0xC0:
            missing = max(missing - 1, 0)
        else:
            missing = (byte >= 0xC2) + (byte >= 0xE0) + (byte >= 0xF0) if byte <= 0xF4 else 0
    return missing
