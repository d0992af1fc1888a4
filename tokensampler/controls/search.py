"""Find the tokens that would complete one of some phrases.

A token does so if its text holds a phrase, or starts with the rest of one that the text so far has
begun. The first kind is found once. The second is a range of the sorted vocabulary.
"""

import bisect
import codecs
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokensampler.controls import bitmasks
from tokensampler.controls.markers import Markers
from tokensampler.controls.spelling import Spelling

NOT_TEXT = "\ufffd"  # what broken UTF-8 decodes to. No phrase holds it, so it also parts texts.
_CODE_BITS = 21
_LAST_CASED = 0x1E943  # no later character has another case
_HEAD = 3  # so many first characters of each phrase are kept in a set, which spares most searches
_CACHE_BYTES = 8 << 20  # for the masks of one list of phrases

# The longest end of the text that begins a phrase, the bytes of an unfinished character, and the
# last token if it was a marker's.
State: TypeAlias = tuple[str, bytes, int | None]
START: State = ("", b"", None)


class _Texts:
    """A vocabulary as phrases are compared with it."""

    def __init__(self, spelling: Spelling, ignore_case: bool, silent: frozenset[int]) -> None:
        self.fold: Callable[[str], str] = str.casefold if ignore_case else str
        self.spelling, self.silent = spelling, silent
        texts = [self.read(b"", token)[0] for token in range(len(spelling))]
        order = sorted(range(len(texts)), key=texts.__getitem__)
        self.sorted, self.ids = [texts[token] for token in order], np.array(order, np.intp)
        # The tokens that can finish a character, by their first one, two and three bytes.
        self.continuing: dict[bytes, list[int]] = defaultdict(list)
        for token, spelled in enumerate(spelling.tokens):
            if b"\x80" <= spelled < b"\xc0":
                for first in {spelled[:1], spelled[:2], spelled[:3]}:
                    self.continuing[first].append(token)

    def read(self, unfinished: bytes, token: int) -> tuple[str, bytes]:
        """The characters that this token completes, and the bytes of one that it leaves open."""
        data = unfinished if token in self.silent else unfinished + self.spelling[token]
        text, used = codecs.utf_8_decode(data, "replace", False)
        return self.fold(text), data[used:]


_shared_texts = functools.lru_cache(maxsize=4)(_Texts)


class Search:
    """Shared by all requests, each of which has only a `State`."""

    def __init__(self, phrases: Sequence[str], ignore_case: bool, markers: Markers) -> None:
        spelling = markers.spelling
        assert spelling is not None
        self.spelling = spelling
        each = markers.start, markers.end, markers.call_start, markers.call_end
        silent = spelling.special | {ids[0] for ids in each if len(ids) == 1}
        self._texts = texts = _shared_texts(spelling, ignore_case, silent)
        self._phrases = sorted(set(map(texts.fold, phrases)))
        self._heads = {phrase[: n + 1] for phrase in self._phrases for n in range(_HEAD)}
        # A marker can hold a plain word, as gpt-oss's holds "final". After the marker's special
        # token, that word is no part of the text, so no phrase bans it.
        self._in_markers = {
            pair for ids in each for pair in itertools.pairwise(ids) if pair[0] in silent
        }
        self._finishes = _finishes(set("".join(self._phrases)), ignore_case)
        whole = set(self._phrases)
        named = [i for i in silent if texts.fold(spelling[i].decode(errors="replace")) in whole]
        holding = texts.ids[_holding(texts.sorted, self._phrases)]
        self._always = np.concatenate([holding, np.array(named, np.intp)])
        self.after = functools.lru_cache(1 << 14)(self._after)
        self.mask = functools.lru_cache(_CACHE_BYTES // (len(spelling) // 8 + 1024))(self._mask)
        self._ranges_after = functools.lru_cache(1 << 12)(self._ranges)
        self._beginnings = functools.lru_cache(1 << 13)(self._find_beginnings)

    def _after(self, state: State, token: int) -> State:
        text, unfinished = self._texts.read(state[1], token)
        marker = token if token in self._texts.silent else None
        for begun in self._beginnings(state[0]):
            if (longer := begun + text)[:_HEAD] in self._heads and self._is_beginning(longer):
                return longer, unfinished, marker
        return next(iter(self._beginnings(text)), ""), unfinished, marker

    def _mask(self, state: State, size: int) -> bitmasks.Words | None:
        """Allow each of `size` ids that completes no phrase, or give None if there is none."""
        count = (size + 31) >> 5
        begun, unfinished, marker = state
        banned = [self._always]
        if unfinished:
            banned.append(np.array(list(self._finishing(begun, unfinished)), np.intp))
        else:
            ranges = itertools.chain(*map(self._ranges_after, self._beginnings(begun)))
            banned += [self._texts.ids[start:stop] for start, stop in ranges]
        words = ~bitmasks.of_ids(np.concatenate(banned), count)
        if free := [token for before, token in self._in_markers if before == marker]:
            words |= bitmasks.of_ids(free, count)
        words[-1] &= (1 << size % 32) - 1 if size % 32 else -1
        words.flags.writeable = False
        return bitmasks.unless_empty(words)

    def _find_beginnings(self, text: str) -> list[str]:
        """Each end of the text that a longer phrase starts with, the longest first."""
        ends = [text[i:] for i in range(len(text)) if text[i : i + _HEAD] in self._heads]
        return list(filter(self._is_beginning, ends))

    def _is_beginning(self, text: str) -> bool:
        place = bisect.bisect_right(self._phrases, text)
        return place < len(self._phrases) and self._phrases[place].startswith(text)

    def _ranges(self, begun: str) -> list[tuple[int, int]]:
        """Where the tokens that start with the rest of a phrase lie among the sorted texts."""
        start, stop = _starting_with(self._phrases, begun)
        rests = (phrase[len(begun) :] for phrase in self._phrases[start:stop] if phrase != begun)
        ranges = (_starting_with(self._texts.sorted, rest) for rest in rests)
        return [(start, stop) for start, stop in ranges if start < stop]

    def _finishing(self, begun: str, unfinished: bytes) -> Iterator[int]:
        """The tokens that complete a phrase of which the unfinished character is a part."""
        for rest in self._finishes.get(unfinished, ()):
            for token in self._texts.continuing.get(rest, ()):
                text = begun + self._texts.read(unfinished, token)[0]
                for stop in range(len(begun) + 1, len(text) + 1):
                    if any(self._is_phrase(text[start:stop]) for start in range(stop)):
                        yield token

    def _is_phrase(self, text: str) -> bool:
        place = bisect.bisect_left(self._phrases, text)
        return self._phrases[place : place + 1] == [text]


shared_search = functools.lru_cache(maxsize=8)(Search)  # a server is sent one list again and again


def _starting_with(texts: list[str], first: str) -> tuple[int, int]:
    """The range of the sorted texts that start so."""
    start = bisect.bisect_left(texts, first)
    if start == len(texts) or not texts[start].startswith(first):
        return start, start
    return start, bisect.bisect_right(texts, first, start, key=lambda text: text[: len(first)])


def _holding(texts: list[str], phrases: list[str]) -> NDArray[np.bool_]:
    """Which texts hold a phrase. From every character at once, it walks down the phrases' trie."""
    codes = np.frombuffer((NOT_TEXT.join(texts) + NOT_TEXT).encode("utf-32-le"), "<i4")
    stops = np.cumsum(np.fromiter(map(len, texts), np.intp, len(texts)) + 1)
    holds, whole = np.zeros(len(texts), bool), set(phrases)
    places = np.flatnonzero(np.isin(codes, [ord(phrase[0]) for phrase in phrases]))
    nodes, parents = np.zeros(len(places), np.int64), {"": 0}
    for depth in itertools.count(1):
        level = sorted({phrase[:depth] for phrase in phrases if len(phrase) >= depth})
        if not level or not places.size:
            break
        edges = np.array([parents[node[:-1]] << _CODE_BITS | ord(node[-1]) for node in level])
        wanted = nodes << _CODE_BITS | codes[places]
        nodes = np.searchsorted(edges[:-1], wanted)
        goes_on = edges[nodes] == wanted
        nodes, places = nodes[goes_on], places[goes_on] + 1
        is_whole = np.array([node in whole for node in level])
        holds[np.searchsorted(stops, places[is_whole[nodes]], side="right")] = True
        parents = {node: number for number, node in enumerate(level)}
    return holds


def _finishes(letters: set[str], ignore_case: bool) -> dict[bytes, list[bytes]]:
    """For the first bytes of each character that can be part of a phrase, its other bytes."""
    cased = _cased().items() if ignore_case else ()
    others = [letter for letter, folded in cased if not letters.isdisjoint(folded)]
    finishes = defaultdict(list)
    for data in map(str.encode, letters.union(others)):
        for cut in range(1, len(data)):
            finishes[data[:cut]].append(data[cut:])
    return finishes


@functools.cache
def _cased() -> dict[str, str]:
    letters = map(chr, range(0x80, _LAST_CASED + 1))
    return {letter: letter.casefold() for letter in letters if letter.casefold() != letter}
