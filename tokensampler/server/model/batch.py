"""Requests that generate together, in mlx-lm's BatchGenerator."""

import collections
import copy
import sys
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
from mlx_lm.generate import BatchGenerator, GenerationBatch, PromptProcessingBatch

from tokensampler.mlx_lm.bridge import Bridge
from tokensampler.server.errors import ApiError
from tokensampler.server.model.cache import Layers, PromptCache
from tokensampler.server.model.choice import ChoiceLane
from tokensampler.server.model.models import Loaded
from tokensampler.server.model.task import Task

_STEPS_BETWEEN = 16  # of writing, between two parts of a long prompt, each of which costs far more


@dataclass(slots=True)
class _Member:
    task: Task
    prompt_index: int
    choice: ChoiceLane
    segment_kinds: list[str]  # of the prompt's segments that are still to be read


class _Unstarted(NamedTuple):
    prompt_index: int
    sample: int  # 0 is the one for which the prompt is read
    layers: Layers | None = None  # for any other, all of the prompt but its last token


class Batched:
    """A prompt is read once, for its first choice. The others join with copies of that cache.

    A request always has one choice in the batch. More of them join only while a quarter of its
    places stay free, so that the next request need not wait for them to end.
    """

    def __init__(self, model: Loaded, cache: PromptCache) -> None:
        self._model, self._cache = model, cache
        self._rows: dict[int, _Member] = {}
        self._unstarted: dict[Task, collections.deque[_Unstarted]] = {}
        self._reading: set[int] = set()  # the rows whose prompts are yet to be read
        self._pause = 0  # how many more steps read no prompt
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

    def add(self, task: Task) -> None:
        self._unstarted[task] = collections.deque(
            _Unstarted(i, 0) for i in range(len(task.prompts))
        )

    def step(self) -> None:
        """Write a token of each choice, and read a part of some prompts."""
        self._remove([uid for uid, row in self._rows.items() if row.task.is_over])
        self._fill()
        if not self._rows:
            return
        places = self._generator.completion_batch_size
        if self._pause and len(self._rows) > len(self._reading):
            self._pause -= 1
            self._generator.completion_batch_size = 0  # mlx-lm reads no prompt for a full batch
        read, generated = self._generator.next()
        self._generator.completion_batch_size = places
        for response in read:
            self._follow_prompt(response)
        if read:  # a prompt that is nearly read is not kept waiting
            unread = [each for each in read if not each.end_of_prompt]
            is_long = unread and not any(each.end_of_segment for each in unread)
            self._pause = _STEPS_BETWEEN if is_long else 0
        finished = [response.uid for response in generated if self._write(response)]
        if finished:
            for layers, ids in self._generator.extract_cache(finished).values():
                self._cache.keep(self._model.key, ids, layers)
            self._remove(finished)

    def close(self) -> None:
        self._generator.close()

    def _fill(self) -> None:
        """Start the choices that there is room for, first of the request that has the fewest."""
        self._unstarted = {task: left for task, left in self._unstarted.items() if not task.is_over}
        if not (wanting := [task for task, left in self._unstarted.items() if left]):
            return
        held = collections.Counter(row.task for row in self._rows.values())
        most_rows = 3 * self._generator.completion_batch_size // 4
        most_reading = max(3 * self._generator.prefill_batch_size // 4, 1)
        while wanting:
            task = min(wanting, key=held.__getitem__)
            if held[task] and (len(self._rows) >= most_rows or len(self._reading) >= most_reading):
                break
            self._start(task, self._unstarted[task].popleft())
            held[task] += 1
            if not self._unstarted[task]:
                wanting.remove(task)
        self._cache.make_room(self._generator.prompt_cache_nbytes)

    def _start(self, task: Task, choice: _Unstarted) -> None:
        index, sample, layers = choice
        prompt = task.prompts[index]
        cached = len(prompt.ids) - 1
        if sample == 0:
            layers, cached = self._cache.fetch(self._model.key, prompt.ids)
            task.cached_tokens += cached
        segments, kinds, end = [], [], 0
        for segment, kind in zip(prompt.segments, prompt.segment_kinds, strict=True):
            start, end = max(end, cached), end + len(segment)
            if start < end:
                segments.append(prompt.ids[start:end])
                kinds.append(kind)
        if cached == len(prompt.ids) - 1:
            if sample == 0:
                self._branch(task, index, layers)
            layers = copy.deepcopy(layers)
        row = _Member(task, index, task.start(self._bridge, index, sample), kinds)
        self._insert(row, segments, layers, prompt.ids[:cached])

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
        self._reading.add(uid)
        self._pause = 0

    def _branch(self, task: Task, index: int, layers: Layers | None) -> None:
        """The prompt's other choices come before the next prompt, so that few layers are held."""
        others = [_Unstarted(index, sample, layers) for sample in range(1, task.n)]
        self._unstarted[task].extendleft(reversed(others))

    def _follow_prompt(self, response: PromptProcessingBatch.Response) -> None:
        if response.end_of_prompt:
            self._reading.discard(response.uid)
            return
        row, (done, total) = self._rows[response.uid], response.progress
        row.task.report_progress(done, total)
        if response.end_of_segment:
            layers, ids = self._generator.extract_cache([response.uid])[response.uid]
            if done == total - 1:
                self._branch(row.task, row.prompt_index, layers)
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
            self._reading.discard(uid)
