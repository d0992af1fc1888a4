"""One request's draws, for any loop that knows its position and may go back to an earlier one."""

import dataclasses
from typing import Any

from tokensampler.arrays import Array, framework_of
from tokensampler.backends.request import key_part
from tokensampler.results.draw import Draw
from tokensampler.sampler import Sampler
from tokensampler.stages.base import Stage
from tokensampler.typing import Hook


def require_sampler(sampler: object) -> None:
    if not isinstance(sampler, Sampler):
        raise TypeError(f"sampler must be a tokensampler.Sampler, but is {sampler!r:.60}")


def for_request(hook: Any) -> Any:
    """The hook, or a fresh one to serve a single request if it keeps state between calls."""
    return hook._for_request() if hasattr(hook, "_for_request") else hook


def sampler_for_row(sampler: Sampler, row: int, rows: int) -> Sampler:
    """The sampler with each per-row setting narrowed to one row. The seed stays as it is."""

    def narrowed(name: str, setting: Any) -> Any:
        if not isinstance(setting, tuple):
            return setting
        if len(setting) not in (1, rows):
            raise ValueError(f"{name} has settings for {len(setting)} rows, but there are {rows}")
        return setting[row % len(setting)]

    def narrowed_stage(stage: Stage | Hook) -> Stage | Hook:
        if not isinstance(stage, Stage):
            return stage
        names = [field.name for field in dataclasses.fields(stage) if "rule" in field.metadata]
        settings = {name: narrowed(repr(stage), getattr(stage, name)) for name in names}
        return dataclasses.replace(stage, **settings) if settings else stage

    stages = tuple(map(narrowed_stage, sampler.stages))
    vocab_size = narrowed("vocab_size", sampler._chain.vocab_size)
    return sampler.replace(stages=stages, vocab_size=vocab_size)


class SequenceSampler:
    """A sampler at work on one request: one seed, its own hooks, and its memory by position.

    The request may be a batch whose rows move in step. `seed` replaces the sampler's; if neither
    is given, the first draw takes one from the global generator of the scores' framework.
    """

    def __init__(self, sampler: Sampler, *, seed: Any = None, stream: Any = None) -> None:
        require_sampler(sampler)
        stages = tuple(map(for_request, sampler.stages))
        renewed = any(new is not old for new, old in zip(stages, sampler.stages, strict=True))
        self.sampler = sampler.replace(stages=stages) if renewed else sampler
        self.seed = sampler.seed if seed is None else key_part("seed", seed).tolist()
        self.stream = None if stream is None else key_part("stream", stream).tolist()
        self.reads_history = bool(sampler._chain.reads_history or sampler._chain.hooks)
        self._states: dict[int, Any] = {}

    def arguments(self, scores: Array, position: int) -> dict[str, Any]:
        """The keywords that make `draw`, `probs` or `explain` of `self.sampler` this request's."""
        if self.seed is None:
            self.seed = framework_of(scores).fresh_seed()
        state = self._states.get(position)
        return {"position": position, "seed": self.seed, "stream": self.stream, "state": state}

    def remember(self, position: int, state: Any) -> None:
        """Keep the state that the draw at `position` left, in place of any earlier attempt's."""
        if state is not None:
            self._states[position + 1] = state

    def draw(self, scores: Array, position: int, **others: Any) -> Draw[Any]:
        """Draw at a position: 0, or any up to one past the last. `others` go to `Sampler.draw`."""
        draw = self.sampler.draw(scores, **self.arguments(scores, position), **others)
        self.remember(position, draw.state)
        return draw
