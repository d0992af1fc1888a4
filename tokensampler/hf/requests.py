"""What was asked for each prompt, spread over the rows of a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

import tokensampler as ts
from tokensampler.typing import Key

T = TypeVar("T")


@dataclass(frozen=True)
class Row:
    sampler: ts.Sampler  # with this row's settings
    prompt: list[int]  # without padding
    seed: int
    stream: int


@dataclass(frozen=True)
class Batch:
    rows: list[Row]
    sampler: ts.Sampler | None  # the one that serves all rows, if one does
    shape: tuple[int, ...]  # of the rows, such that its settings line up with the first axis


class Requests:
    """The samplers and seeds of one `hf.generate`, or of each call to a processor.

    Each is one for all rows, or a list with one for each prompt or for each returned row.
    """

    def __init__(self, sampler: ts.Sampler | Sequence[ts.Sampler], seeds: Key | None = None):
        listed = isinstance(sampler, list | tuple)
        given = sampler if isinstance(sampler, list | tuple) else [sampler]
        self.samplers = [each for each in given if isinstance(each, ts.Sampler)]
        if not given or len(self.samplers) < len(given):
            raise TypeError(
                "sampler must be a tokensampler.Sampler, or a list with one for each prompt, "
                f"but is {sampler!r:.60}"
            )
        self._shared = None if listed else self.samplers[0]
        try:
            self._seeds: Any = ts.Sampler(seed=seeds).seed
        except (TypeError, ValueError) as error:
            raise type(error)(f"seeds: {error}") from None
        if seeds is None and self._shared:
            self._seeds = self._shared.seed
        self._lists = {"sampler": self.samplers if listed else None, "seeds": self._seeds}
        # A pipeline makes several batches of the prompts, and the lists run on through them.
        self.in_batches = False
        self.prompts_done = 0

    def batch(self, prompts: list[list[int]], copies: int, scores: torch.Tensor) -> Batch:
        """For rows that hold `copies` of each prompt in turn, and their first scores."""
        count = len(prompts)
        shape: tuple[int, ...] = (count,)
        if self._shared:
            samplers, shape = _split(self._shared, count, copies)
        else:
            samplers = self._spread("sampler", self.samplers, count, copies)[0]
            samplers = [each.split(1)[0] for each in samplers]
        keys = self._keys(samplers, copies)
        fresh = ts.fresh_seed(scores) if any(seed is None for seed, _ in keys) else 0
        rows = [
            Row(sampler, prompt, fresh if seed is None else seed, stream)
            for sampler, prompt, (seed, stream) in zip(samplers, prompts, keys, strict=True)
        ]
        return Batch(rows, self._shared, shape)

    def check_all_used(self) -> None:
        for name, values in self._lists.items():
            if isinstance(values, list) and len(values) != self.prompts_done:
                raise ValueError(
                    f"{name} must have one for each of the {self.prompts_done} prompts, "
                    f"but has {len(values)}"
                )

    def _keys(self, samplers: list[ts.Sampler], copies: int) -> list[tuple[int | None, int]]:
        """One seed gives each row a stream. With a seed for each prompt, its copies are streams."""
        count, first = len(samplers), self.prompts_done * copies
        if isinstance(self._seeds, list):
            seeds, places = self._spread("seeds", self._seeds, count, copies)
        elif self._shared or self._seeds is not None:
            return [(self._seeds, first + row) for row in range(count)]
        else:
            seeds = [sampler.seed for sampler in samplers]
            places = self._spread("sampler", self.samplers, count, copies)[1]
        return [
            (seed, first + row if seed is None else place)
            for row, (seed, place) in enumerate(zip(seeds, places, strict=True))
        ]

    def _spread(
        self, name: str, values: list[T], rows: int, copies: int
    ) -> tuple[list[T], list[int]]:
        """Each row's value, and its place among the rows that share that value."""
        prompts = rows // copies
        if self.in_batches:
            if self.prompts_done + prompts > len(values):
                raise ValueError(
                    f"{name} must have one for each prompt, but has only {len(values)}"
                )
            values = values[self.prompts_done : self.prompts_done + prompts]
        if len(values) not in (prompts, rows):
            raise ValueError(
                f"{name} must have one for each of the {prompts} prompts, but has {len(values)}"
            )
        share = rows // len(values)
        return [values[row // share] for row in range(rows)], [row % share for row in range(rows)]


def _split(sampler: ts.Sampler, rows: int, copies: int) -> tuple[list[ts.Sampler], tuple[int, ...]]:
    """A sampler for each row, from settings that are for each row or else for each prompt."""
    if isinstance(sampler.seed, list):
        sampler = sampler.replace(seed=None)  # the seeds need not be counted as the settings are
    try:
        return sampler.split(rows), (rows,)
    except ValueError:
        if copies == 1:
            raise
    prompts = rows // copies
    return [each for each in sampler.split(prompts) for _ in range(copies)], (prompts, copies)
