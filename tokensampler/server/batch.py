"""Requests that generate together, in mlx-lm's BatchGenerator."""

import copy
import sys
from dataclasses import dataclass

import mlx.core as mx
from mlx_lm.generate import BatchGenerator, GenerationBatch, PromptProcessingBatch

from tokensampler.mlx_lm.bridge import Bridge
from tokensampler.server.cache import Layers, PromptCache
from tokensampler.server.choice import ChoiceLane
from tokensampler.server.errors import ApiError
from tokensampler.server.models import Loaded
from tokensampler.server.task import Task


@dataclass(slots=True)
class _Member:
    task: Task
    prompt_index: int
    choice: ChoiceLane
    segment_kinds: list[str]  # of the prompt's segments that are still to be read


class Batched:
    """A prompt is read once, for its first choice. The others join with copies of that cache."""

    def __init__(self, model: Loaded, cache: PromptCache) -> None:
        self._model, self._cache = model, cache
        self._rows: dict[int, _Member] = {}
        self._bridge = Bridge()
        self._generator = BatchGenerator(
            model.provider.model,
            max_tokens=sys.maxsize,  # each choice decides when it ends
            sampler=self._bridge,
            completion_batch_size=model.flags.decode_concurrency,
            prefill_batch_size=model.flags.prompt_concurrency,
            prefill_step_size=model.flags.prefill_step_size,
            stream=mx.default_stream(mx.default_device()),  # where the ranks exchange orders too
        )

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, task: Task) -> None:
        for index, prompt in enumerate(task.prompts):
            layers, cached = self._cache.fetch(self._model.key, prompt.ids)
            task.cached_tokens += cached
            if cached == len(prompt.ids) - 1:
                self._branch(task, index, range(task.n), layers)
                continue
            segments, kinds, end = [], [], 0
            for segment, kind in zip(prompt.segments, prompt.segment_kinds, strict=True):
                start, end = max(end, cached), end + len(segment)
                if start < end:
                    segments.append(prompt.ids[start:end])
                    kinds.append(kind)
            row = _Member(task, index, task.start(self._bridge, index, 0), kinds)
            self._insert(row, segments, layers, prompt.ids[:cached])
        self._cache.make_room(self._generator.prompt_cache_nbytes)

    def step(self) -> None:
        """Write a token of each choice, and read a part of some prompts."""
        self._remove([uid for uid, row in self._rows.items() if row.task.is_over])
        if not self._rows:
            return
        read, generated = self._generator.next()
        for response in read:
            self._follow_prompt(response)
        finished = [response.uid for response in generated if self._write(response)]
        if finished:
            for layers, ids in self._generator.extract_cache(finished).values():
                self._cache.keep(self._model.key, ids, layers)
            self._remove(finished)

    def close(self) -> None:
        self._generator.close()

    def _insert(
        self, row: _Member, segments: list[list[int]], layers: Layers | None, cached: list[int]
    ) -> None:
        processors = [row.choice.process_in_batch]
        (uid,) = self._generator.insert_segments(
            [segments],
            caches=[layers],
            all_tokens=[cached],
            logits_processors=[processors],
        )
        self._rows[uid] = row

    def _branch(self, task: Task, index: int, samples: range, layers: Layers | None) -> None:
        """Start these choices from layers that hold all of the prompt but its last token."""
        ids = task.prompts[index].ids
        for sample in samples:
            row = _Member(task, index, task.start(self._bridge, index, sample), [])
            self._insert(row, [ids[-1:]], copy.deepcopy(layers), ids[:-1])

    def _follow_prompt(self, response: PromptProcessingBatch.Response) -> None:
        if response.end_of_prompt:
            return
        row, (done, total) = self._rows[response.uid], response.progress
        row.task.report_progress(done, total)
        if response.end_of_segment:
            layers, ids = self._generator.extract_cache([response.uid])[response.uid]
            if done == total - 1:
                self._branch(row.task, row.prompt_index, range(1, row.task.n), layers)
            self._cache.keep(self._model.key, ids, layers, row.segment_kinds.pop(0))

    def _write(self, response: GenerationBatch.Response) -> bool:
        row = self._rows[response.uid]
        try:
            return not row.task.is_over and row.task.write(row.choice, response.token)
        except ApiError as error:
            row.task.fail(error)
            return False

    def _remove(self, uids: list[int]) -> None:
        if uids:
            self._generator.remove(uids)
        for uid in uids:
            del self._rows[uid]
