"""What was asked for each prompt, spread over the rows of a batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

import tokensampler as ts
from tokensampler.hf.hooks import with_batch_axis
from tokensampler.typing import Constraint, Ids, Key


class Sample(NamedTuple):
    """One row of a batch."""

    sampler: ts.Sampler  # with this row's settings
    prompt: list[int]  # without padding
    generated: tuple[int, ...]  # what an earlier run wrote after the prompt
    seed: int
    stream: int
    grammar: Constraint | None

    def start(self, fewest: int, ends: tuple[int, ...]) -> ts.Generation:
        """With `fewest` new tokens before one of `ends`, where the grammar allows that many."""
        sampler, held_back = with_batch_axis(self.sampler), ends + end_tokens(self.grammar)
        if fewest and held_back:
            first = ts.MinTokens(len(self.generated) + fewest, held_back)
            sampler = sampler.replace(stages=[first, *sampler.stages])
        return sampler.start(
            self.prompt,
            seed=self.seed,
            stream=self.stream,
            generated=self.generated or None,
            grammar=self.grammar,
        )


class Requests:
    """The arguments of one `hf.generate`, or of each call to a processor.

    Each is one for all rows, or a list with one for each prompt or for each returned row.
    """

    def __init__(
        self,
        sampler: ts.Sampler | Sequence[ts.Sampler],
        seeds: Key | None = None,
        stream: Key | None = None,
        generated: Ids | None = None,
        by_prompt: bool = False,
        grammar: Constraint | Sequence[Constraint | None] | None = None,
    ) -> None:
        given = sampler if isinstance(sampler, list | tuple) else [sampler]
        self.samplers = [each for each in given if isinstance(each, ts.Sampler)]
        if not given or len(self.samplers) < len(given):
            raise TypeError(
                "sampler must be a tokensampler.Sampler, or a list with one for each prompt, "
                f"but is {sampler!r:.60}"
            )
        if not isinstance(by_prompt, bool):
            raise TypeError(f"by_prompt must be True or False, but is {by_prompt!r}")
        self.by_prompt = by_prompt
        self.shared = sampler if isinstance(sampler, ts.Sampler) else None
        self._values: dict[str, Any] = {
            "sampler": self.shared or self.samplers,
            "seeds": self.shared.seed if seeds is None and self.shared else _seeds(seeds),
            "stream": _streams(stream),
            "generated": _generated(generated),
            "grammar": _plain(grammar),
        }
        self.resumes = bool(self._values["generated"])
        grammars = grammar if isinstance(grammar, list | tuple) else [grammar]
        self.has_grammar = any(each is not None for each in grammars)
        # A pipeline makes several batches of the prompts, and the lists run on through them.
        self.in_batches = False
        self.prompts_done = 0
        self.reports: set[str] = set()  # which of "details", "logprobs" and "kept" are returned
        self.across_ranks: torch.Tensor | None = None  # on the ranks that must share a fresh seed

    def fresh_seed(self, scores: torch.Tensor) -> int:
        return ts.fresh_seed(scores if self.across_ranks is None else self.across_ranks)

    @property
    def takes_seed_for_each_loop(self) -> bool:
        unseeded = self._values["seeds"] is None and all(s.seed is None for s in self.samplers)
        # Details report one seed for a row, so then all its loops must follow from that one.
        return unseeded and not self.reports

    def samples(
        self,
        histories: list[list[int]],
        sources: list[list[int]] | None,
        copies: int,
        scores: torch.Tensor,
    ) -> list[Sample]:
        """For rows that hold `copies` of each prompt in turn.

        Args:
            histories: the ids that each row starts from.
            sources: the ids that an encoder read for each row. None if the histories are all.
            scores: those of the first step.
        """
        count = len(histories)
        if self.shared:
            samplers, _ = split(self.shared, count, copies)
        else:
            samplers = [each.split(1)[0] for each in self.each("sampler", count, copies)]
        generated = self.each("generated", count, copies)
        prompts = list(map(_before, histories, generated))
        seeds, streams = self._keys(samplers, copies)
        if self.by_prompt:
            keys = map(_key_by_prompt, samplers, sources or prompts, generated, seeds, streams)
            seeds, streams = map(list, zip(*keys, strict=True))
        fresh = self.fresh_seed(scores) if None in seeds else 0
        seeds = [fresh if seed is None else seed for seed in seeds]
        grammars = self.each("grammar", count, copies)
        return list(map(Sample, samplers, prompts, generated, seeds, streams, grammars))

    def each(self, name: str, rows: int, copies: int) -> list[Any]:
        """Each row's value of an argument."""
        values = self._of_this_batch(name, rows, copies)
        return [values[row * len(values) // rows] for row in range(rows)]

    def check_all_used(self) -> None:
        for name, values in self._values.items():
            if isinstance(values, list) and len(values) != self.prompts_done:
                raise ValueError(
                    f"{name} must have one for each of the {self.prompts_done} prompts, "
                    f"but has {len(values)}"
                )

    def _keys(self, samplers: list[ts.Sampler], copies: int) -> tuple[list[Any], list[Any]]:
        """Each row's seed and stream, or None. Rows that share a seed count their streams up."""
        count, values = len(samplers), self._values
        seeds, owner = self.each("seeds", count, copies), "seeds"
        if values["seeds"] is None and not self.shared:
            seeds, owner = [sampler.seed for sampler in samplers], "sampler"
        streams = self.each("stream", count, copies)
        if isinstance(values["stream"], list):
            places = self._places("stream", count, copies)
        elif self.by_prompt:
            if values["stream"] is None:
                return seeds, streams  # the sampler counts how often it has seen each prompt
            places = [row % copies for row in range(count)]
        else:
            first = self.prompts_done * copies  # one seed for all rows holds in earlier batches too
            has_own = [isinstance(values[owner], list) and seed is not None for seed in seeds]
            places = self._places(owner, count, copies)
            places = [places[row] if has_own[row] else first + row for row in range(count)]
        return seeds, [(stream or 0) + place for stream, place in zip(streams, places, strict=True)]

    def _places(self, name: str, rows: int, copies: int) -> list[int]:
        """Each row's place among the consecutive rows that share its value of an argument."""
        sharing = rows // len(self._of_this_batch(name, rows, copies))
        return [row % sharing for row in range(rows)]

    def _of_this_batch(self, name: str, rows: int, copies: int) -> list[Any]:
        values = self._values[name]
        if not isinstance(values, list):
            return [values]
        prompts, done = rows // copies, self.prompts_done
        if self.in_batches:
            if done + prompts > len(values):
                raise ValueError(
                    f"{name} must have one for each prompt, but has only {len(values)}"
                )
            return values[done : done + prompts]
        if len(values) not in (prompts, rows):
            raise ValueError(
                f"{name} must have one for each of the {prompts} prompts, but has {len(values)}"
            )
        return values


def _seeds(seeds: Key | None) -> Key | None:
    try:
        return ts.Sampler(seed=seeds).seed
    except (TypeError, ValueError) as error:
        raise type(error)(f"seeds: {error}") from None


def _streams(stream: Key | None) -> int | list[int] | None:
    if isinstance(given := _plain(stream), list):
        return [_started(stream=each).stream for each in given]
    return None if given is None else _started(stream=given).stream


def _generated(generated: Ids | None) -> tuple[int, ...] | list[tuple[int, ...]]:
    """A tuple of ids for all rows, or a list of them."""
    given = _plain(generated)
    if isinstance(given, list) and given and isinstance(_plain(given[0]), list | None):
        return [tuple(_started(generated=each).tokens) for each in given]
    return tuple(_started(generated=given).tokens)


def _started(**arguments: Any) -> ts.Generation:
    """Have `start` check these, before the model runs."""
    return ts.Sampler().start(**arguments)


def end_tokens(grammar: Constraint | None) -> tuple[int, ...]:
    return getattr(grammar, "end_tokens", ())


def _plain(value: object) -> object:
    """An array or a sequence as a list."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple | range) else value


def _before(history: list[int], generated: tuple[int, ...]) -> list[int]:
    cut = max(len(history) - len(generated), 0)
    if tuple(history[cut:]) != generated:
        raise ValueError(
            "to resume, the input ids must be the prompt followed by generated=, but they end in "
            f"{history[-5:]} and generated in {list(generated[-5:])}"
        )
    return history[:cut]


def _key_by_prompt(
    sampler: ts.Sampler, prompt: list[int], generated: Ids, seed: int | None, stream: int | None
) -> tuple[int | None, int]:
    if not prompt:
        raise ValueError(
            "by_prompt=True needs the token ids of each prompt, but the model was given only "
            "embeddings, images or audio: pass a seed for each prompt instead"
        )
    counter = sampler.replace(stages=[])  # it shares the count of prompts, and starts no control
    started = counter.start(prompt, seed=seed, stream=stream, generated=generated, by_prompt=True)
    return started.seed, started.stream


def split(sampler: ts.Sampler, rows: int, copies: int) -> tuple[list[ts.Sampler], tuple[int, ...]]:
    """A sampler for each row, from settings that are for each row or else for each prompt."""
    if isinstance(sampler.seed, list):
        # `split` would want a seed for each row, but the seeds may be for each prompt.
        sampler = sampler.replace(seed=None)
    try:
        return sampler.split(rows), (rows,)
    except ValueError:
        if copies == 1:
            raise
    prompts = rows // copies
    return [each for each in sampler.split(prompts) for _ in range(copies)], (prompts, copies)
