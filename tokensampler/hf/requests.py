"""What was asked for each prompt, spread over the rows of a batch."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

import tokensampler as ts
from tokensampler.typing import Constraint, Ids, Key

_WINDOW_STEP = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio, so that nearby seeds never meet


@dataclasses.dataclass(frozen=True)
class Row:
    sampler: ts.Sampler  # with this row's settings
    prompt: list[int]  # without padding
    generated: list[int]  # what an earlier run wrote after the prompt
    seed: int
    stream: int
    grammar: Constraint | None

    def start(self, sampler: ts.Sampler) -> ts.Generation:
        return sampler.start(
            self.prompt,
            seed=self.seed,
            stream=self.stream,
            generated=self.generated or None,
            grammar=self.grammar,
        )


@dataclasses.dataclass(frozen=True)
class Batch:
    rows: list[Row]
    sampler: ts.Sampler | None  # the one that can draw all rows as one, if there is one
    shape: tuple[int, ...]  # of the rows, such that its settings line up with the first axis
    unseeded: bool = False  # no row was given a seed

    def reseeded(self, seed: int, first_stream: int) -> "Batch":
        rows = [
            dataclasses.replace(row, seed=seed, stream=stream)
            for stream, row in enumerate(self.rows, first_stream)
        ]
        return dataclasses.replace(self, rows=rows)

    def window(self, number: int, chosen: list[int], prompts: list[list[int]]) -> "Batch":
        """Some of the rows in a later loop of the same call, with random words of its own."""
        rows, offset = [self.rows[index] for index in chosen], number * _WINDOW_STEP
        rows = [
            dataclasses.replace(row, prompt=prompt, generated=[], seed=(row.seed + offset) % 2**64)
            for row, prompt in zip(rows, prompts, strict=True)
        ]
        if chosen == list(range(len(self.rows))):
            return Batch(rows, self.sampler, self.shape)
        alike = all(row.sampler is rows[0].sampler for row in rows)
        return Batch(rows, rows[0].sampler if alike and self.sampler else None, (len(rows),))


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
        self._shared = sampler if isinstance(sampler, ts.Sampler) else None
        self._values: dict[str, Any] = {
            "sampler": self._shared or self.samplers,
            "seeds": self._shared.seed if seeds is None and self._shared else _seeds(seeds),
            "stream": _streams(stream),
            "generated": _generated(generated),
            "grammar": _grammars(grammar),
        }
        # A pipeline makes several batches of the prompts, and the lists run on through them.
        self.in_batches = False
        self.prompts_done = 0
        self.reports_seed = False  # then an unseeded call takes one seed for all its loops
        self.across_ranks: torch.Tensor | None = None  # on the ranks that must share that seed

    def fresh_seed(self, scores: torch.Tensor) -> int:
        return ts.fresh_seed(scores if self.across_ranks is None else self.across_ranks)

    def batch(
        self,
        histories: list[list[int]],
        sources: list[list[int]] | None,
        copies: int,
        scores: torch.Tensor,
    ) -> Batch:
        """For rows that hold `copies` of each prompt in turn.

        Args:
            histories: the ids that each row starts from.
            sources: the ids that an encoder read for each row. None if the histories are all.
            scores: those of the first step.
        """
        count = len(histories)
        shape: tuple[int, ...] = (count,)
        if self._shared:
            samplers, shape = _split(self._shared, count, copies)
        else:
            samplers = [each.split(1)[0] for each in self._spread("sampler", count, copies)]
        generated = self.generated(count, copies)
        prompts = list(map(_before, histories, generated))
        seeds, streams = self._keys(samplers, copies)
        if self.by_prompt:
            seeds, streams = _keys_by_prompt(
                samplers, sources or prompts, generated, seeds, streams
            )
        fresh = self.fresh_seed(scores) if None in seeds else 0
        rows = [
            Row(sampler, prompt, list(ids), fresh if seed is None else seed, stream or 0, grammar)
            for sampler, prompt, ids, seed, stream, grammar in zip(
                samplers,
                prompts,
                generated,
                seeds,
                streams,
                self.grammars(count, copies),
                strict=True,
            )
        ]
        return Batch(rows, None if self.has_grammar else self._shared, shape, set(seeds) == {None})

    @property
    def has_grammar(self) -> bool:
        given = self._values["grammar"]
        return any(each is not None for each in (given if isinstance(given, list) else [given]))

    def grammars(self, rows: int, copies: int) -> list[Constraint | None]:
        return self._spread("grammar", rows, copies)

    @property
    def resumes(self) -> bool:
        return bool(self._values["generated"])

    def generated(self, rows: int, copies: int) -> list[tuple[int, ...]]:
        return self._spread("generated", rows, copies)

    def check_all_used(self) -> None:
        for name, values in self._values.items():
            if isinstance(values, list) and len(values) != self.prompts_done:
                raise ValueError(
                    f"{name} must have one for each of the {self.prompts_done} prompts, "
                    f"but has {len(values)}"
                )

    def _keys(
        self, samplers: list[ts.Sampler], copies: int
    ) -> tuple[list[int | None], list[int | None]]:
        """Each row's seed and stream. Rows that share a seed count their streams up."""
        count, values = len(samplers), self._values
        seeds = self._spread("seeds", count, copies)
        if isinstance(values["seeds"], list):
            sharing = self._sharing("seeds", count, copies)
        elif values["seeds"] is None and not self._shared:
            seeds = [sampler.seed for sampler in samplers]
            sharing = self._sharing("sampler", count, copies)
        else:
            sharing = 0  # all rows do, in earlier batches too
        streams = self._spread("stream", count, copies)
        if isinstance(values["stream"], list):
            places = [row % self._sharing("stream", count, copies) for row in range(count)]
        elif self.by_prompt:
            if values["stream"] is None:
                return seeds, streams  # the sampler counts how often it has seen each prompt
            places = [row % copies for row in range(count)]
        else:
            first = self.prompts_done * copies
            places = [
                row % sharing if sharing and seed is not None else first + row
                for row, seed in enumerate(seeds)
            ]
        return seeds, [(stream or 0) + place for stream, place in zip(streams, places, strict=True)]

    def _spread(self, name: str, rows: int, copies: int) -> list[Any]:
        """Each row's value of an argument."""
        if not isinstance(self._values[name], list):
            return [self._values[name]] * rows
        values, sharing = self._of_this_batch(name, rows, copies), self._sharing(name, rows, copies)
        return [values[row // sharing] for row in range(rows)]

    def _sharing(self, name: str, rows: int, copies: int) -> int:
        """How many consecutive rows share each entry of a list."""
        return rows // len(self._of_this_batch(name, rows, copies))

    def _of_this_batch(self, name: str, rows: int, copies: int) -> list[Any]:
        values: list[Any] = self._values[name]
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
    def checked(value: Any) -> int:
        return ts.Sampler().start(stream=value).stream

    given = _plain(stream)
    if isinstance(given, list):
        return [checked(each) for each in given]
    return None if given is None else checked(given)


def _generated(generated: Ids | None) -> tuple[int, ...] | list[tuple[int, ...]]:
    """A tuple of ids for all rows, or a list of them."""

    def checked(ids: Any) -> tuple[int, ...]:
        return tuple(ts.Sampler().start(generated=ids).tokens)

    given = _plain(generated)
    if isinstance(given, list) and given and isinstance(_plain(given[0]), list | None):
        return [checked(each) for each in given]
    return checked(given)


def _grammars(grammar: object) -> object:
    given = _plain(grammar)
    for each in given if isinstance(given, list) else [given]:
        if each is not None and not hasattr(each, "matcher"):
            raise TypeError(
                "grammar must be a tokensampler.grammar.Grammar, or a list with one or None for "
                f"each prompt, but is {grammar!r:.60}"
            )
    return given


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


def _keys_by_prompt(
    samplers: list[ts.Sampler],
    prompts: list[list[int]],
    generated: list[tuple[int, ...]],
    seeds: list[int | None],
    streams: list[int | None],
) -> tuple[list[int | None], list[int | None]]:
    if not all(prompts):
        raise ValueError(
            "by_prompt=True needs the token ids of each prompt, but the model was given only "
            "embeddings, images or audio: pass a seed for each prompt instead"
        )
    rows = zip(samplers, prompts, generated, seeds, streams, strict=True)
    started = [
        sampler.start(prompt, seed=seed, stream=stream, generated=ids, by_prompt=True)
        for sampler, prompt, ids, seed, stream in rows
    ]
    return [each.seed for each in started], [each.stream for each in started]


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
