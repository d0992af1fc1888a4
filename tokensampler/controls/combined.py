"""All the controls of one request, and the one rule for when they disagree.

Constraints always hold: the caller's mask, the grammar, and a user's own controls. Ours give way
at a step where they would leave no token, and a forced token goes before the banned phrases.
"""

import copy
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from tokensampler.controls import bitmasks
from tokensampler.controls.base import Control
from tokensampler.controls.bitmasks import Words
from tokensampler.controls.loops import WIDTH, RepetitionLimit
from tokensampler.controls.markers import Markers
from tokensampler.controls.phases import Phases
from tokensampler.controls.phrases import BannedPhrases
from tokensampler.controls.search import START
from tokensampler.controls.thinking import Ending, Thinking, is_inside_character
from tokensampler.typing import Constraint, Matcher

_ControlT = TypeVar("_ControlT", bound=Control)


class _Ruling(NamedTuple):
    """What the budget and the limits on loops make of the text so far."""

    ending: Ending | None = None  # of the thought that is open
    end_tokens: tuple[int, ...] = ()  # if the answer ends in a loop
    looped: tuple[str, ...] = ()
    holds_until: float = 0  # the text's length at which to judge again, even with no marker or loop


class Controls:
    """Its state follows from the prompt and the ids alone, so `append` can make it again.

    Attributes:
        is_binding: whether there is a grammar or a user's control, which can refuse a token.
    """

    def __init__(
        self,
        stages: Sequence[Control | Constraint],
        grammar: Constraint | None,
        prompt: Sequence[int],
    ) -> None:
        self._grammar = None if grammar is None else grammar.matcher(list(prompt))
        self._sources = [stage for stage in stages if not isinstance(stage, Control)]
        self._own = [source.matcher(list(prompt)) for source in self._sources]
        self.is_binding = grammar is not None or bool(self._own)

        thinking = next(iter(_of_kind(Thinking, stages)), None)
        both = [*stages, *(thinking.sampler.stages if thinking and thinking.sampler else ())]
        # The thought's own sampler adds to each list. Its additions hold only in the thought.
        self._limits = _of_kind(RepetitionLimit, stages), _of_kind(RepetitionLimit, both)
        self._signs_of_loops = [limit._first_search() for limit in self._limits[1]]
        self._searches = [
            (each._search, [START], each not in stages)  # with its state at each position
            for each in _of_kind(BannedPhrases, both)
        ]
        self._budget = math.inf if not thinking or thinking.budget is None else thinking.budget
        self._message = thinking._message if thinking else ()
        markers = _markers_of(grammar, self._grammar)
        if thinking and markers and thinking._markers.call_message:
            # A grammar waits for the answer's message, so no call's message ends the thought.
            markers = dataclasses.replace(thinking._markers, call_message=())
        elif thinking:
            markers = thinking._markers

        self._phases = None if markers is None else Phases(markers, prompt)
        self._prompt_length, self._length = len(prompt), 0
        self._text = bytearray()  # the generated ids, in which loops are searched for
        self._ruling = self._judge(_Ruling(), None)
        # For a rewind: each earlier ruling, with the text's length when it was replaced.
        self._earlier: list[tuple[int, _Ruling]] = []

    @property
    def phase(self) -> str:
        return self._phases.phase if self._phases else "answer"

    @property
    def thought(self) -> tuple[int, int]:
        """[start, stop) of the thought with its markers, in prompt + generated, or (0, 0)."""
        return self._phases.thought if self._phases else (0, 0)

    @property
    def finished(self) -> bool:
        """Whether the text of the grammar, or of a user's control, is complete."""
        return any(matcher.finished for matcher in self._matchers())

    @property
    def looped(self) -> tuple[str, ...]:
        """The phases in which a RepetitionLimit has ended a loop."""
        return self._ruling.looped

    def allowed(self, mask: Words | None, size: int) -> tuple[Words | None, int | None]:
        """The bitmask for a row of `size` ids under the caller's, and the token that is forced."""
        ruling = self._ruling
        is_forcing = self._own or ruling.ending or ruling.end_tokens
        if self._grammar is not None:
            words = self._grammar.mask()
            if mask is not None or is_forcing or self._searches:
                words = bitmasks.both(mask, bitmasks.checked(words, size, "the grammar"))
            mask = words
        if is_forcing:
            mask, token = self._forced(mask, size)
            if token is not None:
                return mask, token
        for search, states, is_for_thought in self._searches:
            if not is_for_thought or self.phase == "thinking":
                words = search.mask(states[-1], size)
                if mask is not None and words is not None:
                    words = bitmasks.unless_empty(bitmasks.both(mask, words))
                mask = mask if words is None else words
        return mask, None

    def append(self, ids: list[int]) -> None:
        """Move past these ids. If a constraint raises, nothing has moved."""
        if self._own:
            _append_to_all(self._matchers(), ids)
        elif self._grammar is not None:
            self._grammar.append(ids)
        for token in ids:
            self._length += 1
            is_news = self._phases is not None and self._phases.take(token)
            if self._signs_of_loops:
                text = self._text
                # `find` compares the last byte first, and an id's lowest byte varies most.
                text += token.to_bytes(WIDTH, "big")
                for end, start, stop in self._signs_of_loops:
                    is_news = is_news or text.find(text[end], start, stop) >= 0
            for search, states, _ in self._searches:
                states.append(search.after(states[-1], token))
            if is_news or self._length >= self._ruling.holds_until:
                self._earlier.append((self._length, self._ruling))
                self._ruling = self._judge(self._ruling, token)

    def rewind(self, count: int) -> None:
        if not 0 <= count <= self._length:
            raise ValueError(f"count must be from 0 to {self._length}, but is {count}")
        for follower in self._matchers():
            follower.rewind(count)
        if self._phases:
            self._phases.rewind(count)
        self._length -= count
        del self._text[WIDTH * self._length :]
        for _, states, _ in self._searches:
            del states[self._length + 1 :]
        while self._earlier and self._earlier[-1][0] > self._length:
            _, self._ruling = self._earlier.pop()

    def copy(self) -> "Controls":
        other = copy.copy(self)
        other._grammar = None if self._grammar is None else self._grammar.copy()
        other._own = [matcher.copy() for matcher in self._own]
        other._phases = self._phases and self._phases.copy()
        other._text, other._earlier = self._text.copy(), self._earlier.copy()
        other._searches = [(search, states.copy(), x) for search, states, x in self._searches]
        return other

    def _matchers(self) -> list[Matcher]:
        return self._own if self._grammar is None else [self._grammar, *self._own]

    def _forced(self, mask: Words | None, size: int) -> tuple[Words | None, int | None]:
        """What the users' controls leave of the mask, and the first wanted token that it allows."""
        wanted: list[int] = []
        for source, matcher in zip(self._sources, self._own, strict=True):
            words = bitmasks.checked(matcher.mask(), size, source)
            mask, only = bitmasks.both(mask, words), bitmasks.only_token(words, size)
            wanted += [] if only is None else [only]
        if self._ruling.ending and self._phases:
            wanted += self._ruling.ending.tokens(self._phases, self._message)
        wanted += self._ruling.end_tokens
        return mask, next((token for token in wanted if bitmasks.allows(mask, token, size)), None)

    def _judge(self, last: _Ruling, token: int | None) -> _Ruling:
        """The ruling after the newest token."""
        phases, start, holds_until = self._phases, 0, math.inf
        ending, end_tokens, looped, _ = last
        if phases:
            place = phases.place
            start = WIDTH * (place.since - self._prompt_length)
            if ending and place.since > ending.due:  # its thought is over
                looped, ending = _with("thinking", looped) if ending.is_loop else looped, None
        if end_tokens:
            # A batch pads a finished text with end tokens. That repeats, but counts as no loop.
            before = int.from_bytes(self._text[-2 * WIDTH : -WIDTH], "big")
            if token in end_tokens and before not in end_tokens:
                looped = _with("answer", looped)
            end_tokens = ()
        if phases and place.part == "thinking":
            holds_until = place.since - self._prompt_length + self._budget
            is_spent = self._length >= holds_until
            if not ending and (is_spent or self._loop(self._limits[1], start)):
                ending = Ending(len(phases.ids), is_loop=not is_spent)
            ending = ending and ending.at(phases)
        elif not (phases and is_inside_character(place)):
            end_tokens = self._loop(self._limits[0], start)
        return _Ruling(ending, end_tokens, looped, 0 if ending or end_tokens else holds_until)

    def _loop(self, limits: list[RepetitionLimit], start: int) -> tuple[int, ...]:
        """The end tokens of the first limit that is reached."""
        for limit in limits:
            if limit._is_reached(self._text, start):
                return tuple(limit.end_tokens)
        return ()


def _of_kind(kind: type[_ControlT], stages: Sequence[object]) -> list[_ControlT]:
    return [stage for stage in stages if isinstance(stage, kind)]


def _markers_of(grammar: Constraint | None, matcher: Matcher | None) -> Markers | None:
    """Those of a grammar that lets the model think first."""
    if isinstance(phases := getattr(matcher, "phases", None), Phases):
        return phases.markers
    ids = getattr(grammar, "thinking", None)
    return Markers(tuple(ids[0]), tuple(ids[1])) if isinstance(ids, tuple) else None


def _append_to_all(matchers: list[Matcher], ids: list[int]) -> None:
    for number, matcher in enumerate(matchers):
        try:
            matcher.append(list(ids))
        except BaseException:
            for moved in matchers[:number]:
                moved.rewind(len(ids))
            raise


def _with(phase: str, looped: tuple[str, ...]) -> tuple[str, ...]:
    return looped if phase in looped else (*looped, phase)
