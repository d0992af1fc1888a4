"""An end to texts that repeat themselves."""

from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass

import numpy as np

from tokensampler.controls.base import Control, one_number
from tokensampler.stages.settings import Rule, token_ids

WIDTH = 4  # the bytes of an id in the text that is searched
_MOST = 4096  # a step searches up to count * longest ids, so both need a limit
_COPIES = Rule(f"a whole number from 2 to {_MOST:,}", lambda x: 2 <= x <= _MOST, integer=True)
_TOKENS = Rule(f"a whole number from 1 to {_MOST:,}", lambda x: 1 <= x <= _MOST, integer=True)


@dataclass(frozen=True, repr=False)
class RepetitionLimit(Control):
    """End a phase that ends in `count` copies of a pattern of `shortest` to `longest` tokens.

    A thought is ended as at its budget. An answer gets the first of `end_tokens` that is allowed.
    `Generation.looped` says which it was.
    """

    count: int
    end_tokens: Collection[int]
    _: KW_ONLY
    shortest: int = 1
    longest: int = 256

    def __post_init__(self) -> None:
        for name, rule in ("count", _COPIES), ("shortest", _TOKENS), ("longest", _TOKENS):
            self._set(name, one_number(rule, f"RepetitionLimit's {name}", getattr(self, name)))
        if self.shortest > self.longest:
            raise ValueError(
                f"RepetitionLimit's shortest must be at most its longest, {self.longest}, "
                f"but is {self.shortest}"
            )
        given = self.end_tokens
        listed = [given] if isinstance(given, int | np.integer) else given
        ids = token_ids("RepetitionLimit's end_tokens", listed)
        if not ids:
            raise ValueError("RepetitionLimit's end_tokens must hold a token id, but is empty")
        in_order = sorted(ids) if isinstance(given, set | frozenset) else dict.fromkeys(ids)
        self._set("end_tokens", tuple(in_order))

    def _first_search(self) -> tuple[slice, int, int]:
        """An end of the text, and the bounds within which it occurs again if there is a loop."""
        length = WIDTH * (self.count - 1) * self.shortest
        return slice(-length, None), -length - WIDTH * self.longest, -WIDTH * self.shortest

    def _is_reached(self, text: bytearray, start: int) -> bool:
        """Whether the text from byte `start` on ends in a loop.

        A loop with a period of p or more has its last (count - 1) * p ids at that distance before
        them too. So the nearest such distance is either p, or the next period worth trying.
        """
        period, longest = WIDTH * self.shortest, WIDTH * self.longest
        while period <= longest and start + self.count * period <= len(text):
            length = (self.count - 1) * period
            # `find` takes linear time on the text reversed, where `rfind` can take quadratic.
            backward = text[max(len(text) - length - longest, start) :][::-1]
            distance = backward.find(backward[:length], period)
            if distance in (-1, period):
                return distance == period
            period = -(-distance // WIDTH) * WIDTH  # a match of bytes may start inside an id
        return False
