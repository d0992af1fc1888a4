"""One sequence as it grows and is rewound: its ids, its controls and its stages' memory."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokensampler.arrays import Array, find_framework
from tokensampler.backends.text import LazyIds, Text
from tokensampler.controls.combined import Controls
from tokensampler.engine import masks
from tokensampler.engine.chain import Chain
from tokensampler.engine.invalid import Verdict, failure
from tokensampler.stages.settings import prompt_ids
from tokensampler.typing import Constraint


class Track:
    """The controls lag behind ids that are still lazy, and take them only when they are needed.

    Attributes:
        position: how many ids follow the prompt.
        is_bound: whether a grammar or a user's control may refuse an id.
        states: for the answer's chain and for the thought's, the memory at each position, as far
            as the last one that this chain drew.
        verdict: on the last id, if it is lazy and its row may have failed.
    """

    def __init__(self, prompt: Sequence[int], chain: Chain, grammar: Constraint | None) -> None:
        self.text, self.prompt_length, self.position = Text(prompt), len(prompt), 0
        self.controls: Controls | None = None
        if chain.controls or grammar is not None:
            self.controls = Controls(chain.controls, grammar, prompt)
        self.is_bound = self.controls is not None and self.controls.is_binding
        self.states: list[list[float | None]] = [[None], [None]]
        self.verdict: Verdict | None = None
        self._widest = chain.widest
        self._taken = 0  # how many of the ids after the prompt the controls have
        self._answer: Text | None = None  # the start of the text, less the ids in `_thought`
        self._thought = 0, 0

    def copy(self) -> "Track":
        other = Track.__new__(Track)
        vars(other).update(vars(self))
        other.text, other._answer = self.text.copy(), None
        other.controls = None if self.controls is None else self.controls.copy()
        other.states = [states.copy() for states in self.states]
        return other

    def ids(self, start: int = 0) -> list[int]:
        """Those from this position on, which waits for the lazy ones."""
        ids: list[int] = self.text.history().array(self.prompt_length + start).tolist()
        return ids

    def append(self, ids: list[int]) -> None:
        """Move past ids that are on the host, or raise and stay if a constraint refuses one."""
        if self.controls:
            self.catch_up()
            self.controls.append(ids)
            self._taken += len(ids)
        self.text.history().extend(ids)
        self.position += len(ids)

    def append_drawn(self, token: int, row: int) -> None:
        """The same for a token that was drawn in this row of a step."""
        text = self.text
        if self.controls is not None:
            if self._taken < self.position:
                self.catch_up()
            try:
                self.controls.append([token])
            except ValueError as error:
                raise failure(str(error), [row]) from error
            self._taken += 1
        (text.history() if text.pending else text.known).append(token)
        self.position += 1

    def append_lazy(self, ids: LazyIds, place: int) -> None:
        self.text.append_lazy(ids, place)
        self.position += 1

    def remember(self, chain: int, state: float) -> None:
        """Note a chain's memory after the last token, which it drew."""
        states = self.states[chain]
        states += states[-1:] * (self.position - len(states))
        states.append(state)

    def go_back_to(self, position: int) -> None:
        if position == self.position:
            return
        self.position, self.verdict, length = position, None, self.prompt_length + position
        self.text.truncate(length)
        for states in self.states:
            del states[position + 1 :]
        if self.controls and self._taken > position:
            self.controls.rewind(self._taken - position)
            self._taken = position
        if self._answer:
            start, stop = self._thought
            self._answer.truncate(max(length - (stop - start), min(start, length)))

    def follow(self, start: int, ids: Array) -> None:
        """Have these ids from this position on. Only those that are new are checked."""
        if framework := find_framework(ids):
            ids = framework.to_numpy(ids)
            ids = ids[0] if ids.shape[:-1] == (1,) else ids
            ids = ids.astype(np.int64, copy=False) if ids.dtype.kind in "iu" else ids
        history, first = self.text.history(), self.prompt_length + start
        same = history.agreeing(first, ids)
        new = list(prompt_ids(ids[same:] if same else ids, "ids") or ())
        more = history.agreeing(first + same, new)  # it cannot compare every form of ids unchecked
        start, new = start + same + more, new[more:]
        old, states = self.ids(start), [states[start + 1 :] for states in self.states]
        self.go_back_to(start)
        try:
            self.append(new)
        except BaseException:
            self.append(old)
            for own, lost in zip(self.states, states, strict=True):
                own += lost
            raise

    def settle(self) -> None:
        """Wait for the verdict, if there is one. A row that failed gives its token back."""
        if not (verdict := self.verdict):
            return
        error: Exception | None = verdict.error()
        self.verdict = None
        if error:
            self.go_back_to(self.position - 1)
        else:
            try:
                self.catch_up()
            except ValueError as refusal:
                error = failure(str(refusal), [verdict.row])
                error.__cause__ = refusal
            except Exception as other:
                error = other
        if error is not None:
            verdict.errors[verdict.row] = error

    def catch_up(self) -> None:
        """Read the lazy ids for the controls. Those that a constraint refuses are taken back."""
        if self._taken < self.position and self.controls:
            try:
                self.controls.append(self.ids(self._taken))
            except Exception:
                self.go_back_to(self._taken)
                raise
            self._taken = self.position

    def allowed(
        self, mask: Array, size: int, row: int
    ) -> tuple[NDArray[np.int32] | None, int | None]:
        """The mask under the controls, and the token that they force. An error names the row."""
        assert self.controls
        if self._taken < self.position:
            self.catch_up()
        words = None if mask is None else masks.on_host(mask, size)
        try:
            words, token = self.controls.allowed(
                words, size if size < self._widest else self._widest
            )
        except ValueError as error:
            raise failure(f"the grammar leaves no token to draw: {error}", [row]) from error
        if self.is_bound and words is not None:  # it may be just as a user's matcher gave it
            words = masks.on_host(words, size)
        return words, token

    @property
    def is_thinking(self) -> bool:
        self.catch_up()
        return self.controls is not None and self.controls.phase == "thinking"

    def answer(self) -> tuple[Text, int]:
        """The text with its thought left out, and how many generated ids that hides."""
        assert self.controls
        start, stop = thought = self.controls.thought
        if start == stop:
            return self.text, 0
        if self._answer is None:
            self._answer = Text(())
        elif thought != self._thought:
            self._answer.truncate(min(start, self._thought[0]))
        self._thought, whole, answer = thought, self.text.history(), self._answer.known
        if len(answer) < start:
            answer.extend(whole.array(len(answer))[: start - len(answer)].tolist())
        answer.extend(whole.array(len(answer) + stop - start).tolist())
        return self._answer, max(stop - max(start, self.prompt_length), 0)
