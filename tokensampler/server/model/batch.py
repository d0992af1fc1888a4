"""Requests that generate together, in mlx-lm's BatchGenerator."""

import collections
import copy
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
from mlx_lm.generate import BatchGenerator, GenerationBatch, PromptProcessingBatch
from mlx_lm.models.cache import make_prompt_cache

from tokensampler.mlx_lm.bridge import Bridge
from tokensampler.server.errors import ApiError
from tokensampler.server.model.cache import Layers, PromptCache, fill
from tokensampler.server.model.choice import ChoiceLane
from tokensampler.server.model.models import Loaded
from tokensampler.server.model.task import Task

_STEPS_BETWEEN = 17  # of the batch, between two parts of long prompts, each of which costs far more
_EMPTY_STEP = 0.005  # seconds that such a step waits for a request that is being prepared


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


class _LongPrompt(NamedTuple):
    task: Task
    layers: Layers
    parts: Iterator[bool]  # `next` reads one part


class Batched:
    """A prompt is read once, for its first choice. The others join with copies of that cache.

    A request always has one choice in the batch. More of them join only while a quarter of its
    places stay free, so that the next request need not wait for them to end.

    A prompt of more than one part is read outside the batch, and joins it once it has been read.
    Inside, each step of a newcomer's own prompt would wait for one of those parts.
    """

    def __init__(self, model: Loaded, cache: PromptCache) -> None:
        self._model, self._cache = model, cache
        self._rows: dict[int, _Member] = {}
        self._unstarted: dict[Task, collections.deque[_Unstarted]] = {}
        self._reading: set[int] = set()  # the rows whose prompts are yet to be read
        self._long: list[_LongPrompt] = []
        self._pause = 0  # how many more steps the batch gets before the next long prompt's part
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

    def step(self, *, expects_more: bool = False) -> None:
        """Write a token of each choice and read short prompts, or read a part of a long one."""
        self._remove([uid for uid, row in self._rows.items() if row.task.is_over])
        self._long = [long for long in self._long if not long.task.is_over]
        self._fill()
        if self._long and not (self._pause and (self._rows or expects_more)):
            long, self._pause = self._long.pop(0), _STEPS_BETWEEN
            if next(long.parts, False):  # the first few take turns, and the others wait for them
                self._long.insert(self._generator.prefill_batch_size - 1, long)
            return
        self._pause = max(self._pause - 1, 0)
        if not self._rows:
            time.sleep(_EMPTY_STEP)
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
        self._long.clear()  # their `parts` refer to this batch, so they would outlive it
        self._generator.close()

    def _fill(self) -> None:
        """Start the choices that there is room for, first of the request that has the fewest."""
        self._unstarted = {task: left for task, left in self._unstarted.items() if not task.is_over}
        if not (wanting := [task for task, left in self._unstarted.items() if left]):
            return
        held = collections.Counter(row.task for row in self._rows.values())
        held.update(long.task for long in self._long)
        most_rows = 3 * self._generator.completion_batch_size // 4
        most_reading = max(3 * self._generator.prefill_batch_size // 4, 1)
        while wanting:
            task = min(wanting, key=held.__getitem__)
            reading = len(self._reading) + len(self._long)
            if held[task] and (held.total() >= most_rows or reading >= most_reading):
                break
            self._start(task, self._unstarted[task].popleft())
            held[task] += 1
            if not self._unstarted[task]:
                wanting.remove(task)
        apart = sum(layer.nbytes for long in self._long for layer in long.layers)
        self._cache.make_room(self._generator.prompt_cache_nbytes + apart)

    def _start(self, task: Task, choice: _Unstarted) -> None:
        index, sample, layers = choice
        ids = task.prompts[index].ids
        cached = len(ids) - 1
        if sample == 0:
            layers, cached = self._cache.fetch(self._model.key, ids)
            task.cached_tokens += cached
        if len(ids) - 1 - cached > self._generator.prefill_step_size:
            layers = layers or make_prompt_cache(self._model.provider.model)
            parts = self._read_long(task, index, layers, cached)
            self._long.append(_LongPrompt(task, layers, parts))
        else:
            self._insert(task, _Unstarted(index, sample, layers), cached)

    def _read_long(self, task: Task, index: int, layers: Layers, cached: int) -> Iterator[bool]:
        """In the parts that the batch would read, with the same copies for the prompt cache."""
        prompt, model = task.prompts[index], self._model
        last = len(prompt.ids) - 1
        for start, end, kind in prompt.segments_after(cached):
            span = range(start, min(end, last))
            for done in fill(layers, model.provider.model, prompt.ids, span, model.flags):
                task.report_progress(done - cached, len(prompt.ids) - cached)
                if done < last:
                    yield True
            if span:
                self._cache.keep(model.key, prompt.ids[: span.stop], copy.deepcopy(layers), kind)
        uid = self._insert(task, _Unstarted(index, 0, layers), last)
        # It keeps its turn until the batch has room, or any number of read prompts could pile up.
        while uid in self._reading:
            yield True

    def _insert(self, task: Task, choice: _Unstarted, cached: int) -> int:
        index, sample, layers = choice
        prompt = task.prompts[index]
        if cached == len(prompt.ids) - 1:
            if sample == 0:
                self._branch(task, index, layers)
            layers = copy.deepcopy(layers)
        segments = prompt.segments_after(cached)
        lane = task.start(self._bridge, index, sample)
        uid: int = self._generator.insert_segments(
            [[prompt.ids[start:end] for start, end, _ in segments]],
            caches=[layers],
            all_tokens=[prompt.ids[:cached]],
            logits_processors=[[lane.process_in_batch]],
        )[0]
        self._rows[uid] = _Member(task, index, lane, [kind for *_, kind in segments])
        self._reading.add(uid)
        return uid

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
