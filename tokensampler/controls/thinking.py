"""A reasoning model's thought: its budget, its own sampler, and how it is brought to an end."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from tokensampler.controls.base import Control, NoTokenizer, one_number
from tokensampler.controls.markers import Marker, Markers, check_text, markers_of
from tokensampler.controls.phases import Phases, Place
from tokensampler.stages.settings import LENGTH, token_ids
from tokensampler.typing import Tokenizer

if TYPE_CHECKING:
    from tokensampler.sampler import Sampler

LONGEST_MESSAGE = 4096  # characters
CALL_GRACE = 512  # tokens that an open tool call may take once the thought is due to end
CHARACTER_GRACE = 16  # tokens in a row that may each end inside a character


@dataclass(frozen=True, init=False, repr=False)
class Thinking(Control):
    """Tell a model's thought from its answer, end it at a budget, and sample it in its own way.

    Args:
        tokenizer: the model's, from transformers or from `mlx_lm.load`.
        budget: after this many tokens of thought, let the current character and any open tool
            call finish, and then write `message` and the end marker. A call gets 512 more tokens.
        sampler: its chain draws the thought, and the outer sampler's only the answer.
        markers: the thought's (start, end), as texts or lists of ids. By default, the tokenizer's.
    """

    _keyword = "thinking"
    budget: int | None
    message: str
    sampler: "Sampler | None"
    markers: tuple[Marker, Marker] | None
    _markers: Markers
    _message: tuple[int, ...]

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        budget: int | None = None,
        message: str = "",
        sampler: "Sampler | None" = None,
        markers: tuple[Marker, Marker] | None = None,
    ) -> None:
        if budget is not None:
            budget = one_number(LENGTH, "Thinking's budget", budget)
        _check_message(message)
        _check_sampler(sampler)
        found = markers_of(tokenizer, markers, "Thinking's markers")
        if not found.start:
            raise ValueError(
                "Thinking found no markers of a thought in this tokenizer, such as <think> and "
                "</think>: name them with markers=(start, end)"
            )
        if markers is not None:
            start, end = markers
            markers = (
                start if isinstance(start, str) else found.start,
                end if isinstance(end, str) else found.end,
            )
        ids = tokenizer.encode(message, add_special_tokens=False) if message else ()
        vars(self).update(budget=budget, message=message, sampler=sampler, markers=markers)
        vars(self).update(_markers=found, _message=token_ids("Thinking's message", ids))

    def __repr__(self) -> str:
        given = (f"{name}={x!r}" for name, x in self._arguments().items() if x not in (None, ""))
        return f"Thinking({', '.join(given)})"

    @classmethod
    def from_data(
        cls, data: Mapping[str, Any], tokenizer: Tokenizer | None, **more: Any
    ) -> "Thinking":
        if tokenizer is None and data.get("markers") is None:
            data = {**data, "markers": (0, 1)}
        return cls(NoTokenizer() if tokenizer is None else tokenizer, **data, **more)

    def with_sampler(self, sampler: "Sampler | None") -> "Thinking":
        """The same, with this sampler for the thought."""
        _check_sampler(sampler)
        other = copy.copy(self)
        other._set("sampler", sampler)
        return other


class Ending(NamedTuple):
    """A thought that has to end. Its indices are into `Phases.ids`.

    Attributes:
        due: where the budget ran out, or the loop was found.
        cut: where the message starts, once nothing open has to be waited for.
    """

    due: int
    is_loop: bool
    cut: int | None = None

    def at(self, phases: Phases) -> "Ending":
        """This ending after the newest token."""
        length, place = len(phases.ids), phases.place
        if self.cut is not None or is_inside_character(place):
            return self
        return self if place.call and length < self.due + CALL_GRACE else self._replace(cut=length)

    def tokens(self, phases: Phases, message: Sequence[int]) -> tuple[int, ...]:
        """The token to write next, and the one to write if a constraint forbids that."""
        if self.cut is None:
            return ()
        ids, markers = phases.ids, phases.markers
        end, written = markers.end, len(ids) - self.cut
        lengths = range(min(len(end), len(ids) - phases.place.since + 1))
        begun = max(n for n in lengths if tuple(ids[len(ids) - n :]) == end[:n])
        # If the model has begun the end marker with a special token, the message would split it.
        is_over = begun > 0 and markers.spelling is not None and end[0] in markers.spelling.special
        if written < len(message) and ids[self.cut :] == list(message[:written]) and not is_over:
            return message[written], end[begun]
        return (end[begun],)


def is_inside_character(place: Place) -> bool:
    return 0 < place.split <= CHARACTER_GRACE


def _check_message(message: str) -> None:
    if not isinstance(message, str):
        raise TypeError(f"Thinking's message must be a text, but is {message!r:.60}")
    if len(message) > LONGEST_MESSAGE:
        raise ValueError(
            f"Thinking's message must be at most {LONGEST_MESSAGE:,} characters long, "
            f"but has {len(message):,}"
        )
    check_text("Thinking's message", message)


def _check_sampler(sampler: "Sampler | None") -> None:
    if sampler is None:
        return
    if isinstance(sampler, type) or not hasattr(sampler, "stages"):
        raise TypeError(f"Thinking's sampler must be a Sampler, but is {sampler!r:.60}")
    for stage in sampler.stages:
        if isinstance(stage, Thinking):
            raise ValueError(f"Thinking's sampler must have no thinking, but has {stage}")
        if not isinstance(stage, Control) and hasattr(stage, "matcher") and not callable(stage):
            raise ValueError(
                f"a control of your own follows the whole text, so {stage!r:.60} must be a stage "
                "of the outer sampler, and not of Thinking's sampler"
            )
