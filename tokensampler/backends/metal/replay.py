"""The step that a loop takes again and again, with all but its tables worked out once."""

import math
import threading
from array import array
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from tokensampler.arrays import Array, MlxArray, dtype_name
from tokensampler.arrays.tracing import is_traced, mlx
from tokensampler.backends.base import Gpu
from tokensampler.backends.gpu import sequence, tables
from tokensampler.backends.gpu.kernel import FORMATS, PADDED_WIDTH
from tokensampler.backends.gpu.launcher import Function, Launcher
from tokensampler.backends.gpu.program import program_for
from tokensampler.backends.gpu.sequence import Schedule
from tokensampler.backends.metal import device
from tokensampler.backends.metal.launcher import LAUNCHER, MOST_GRAPHS
from tokensampler.backends.request import Request
from tokensampler.plan import Outcome, Plan, Want


class _Ready(NamedTuple):
    graph: Function
    programs: list[Array]
    builds: list[None]  # gets an entry whenever MLX does not repeat a graph, but has it built


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.ready: dict[object, _Ready | None] = {}


class _Form(NamedTuple):
    """All that a graph depends on, besides the plans and the scores."""

    numbered: bool  # the rows get the streams 0, 1, 2 and so on
    logprob: bool
    has_mask: bool
    recent_width: int


class MetalReplay:
    """A `Replay` of compiled graphs, for one plan or for a plan for each row."""

    def __init__(self, gpu: Gpu, plans: tuple[Plan, ...], asked: bool) -> None:
        self._gpu, self._plans, self._asked = gpu, plans, asked
        self._mx, self._program, self._thread = mlx(), program_for(plans), _OfThread()
        self._no_mask = LAUNCHER.constant(sequence.NO_MASK)
        self._no_tokens = LAUNCHER.constant(sequence.NO_TOKENS)
        self._any_key = LAUNCHER.upload(np.zeros(PADDED_WIDTH, np.uint64))  # for a greedy draw
        self._has_edits = any(phase.needs.edits for phase in self._program.phases)

    def draw(self, scores: Array, requests: Sequence[Request], logprob: bool) -> Outcome | None:
        if not (self._asked or self._mx.default_device() == device.find()):
            return None
        first, words = requests[0], _key_words(requests)
        if words is None or self._program.lacking:
            return None
        is_bare = not self._has_edits and len(requests) == 1 and first.mask is None
        past = () if is_bare else self._past(scores, requests)
        if past is None:
            return None
        has_mask = bool(past) and past[0] is not self._no_mask
        form = first.stream is None, logprob, has_mask, past[1].shape[1] if past else 0
        key = scores.shape, scores.dtype, form
        ready = self._thread.ready.get(key) or self._find(key, scores, first, _Form(*form))
        if ready is None:
            return None
        if first.seed is None:  # even a greedy call moves the generator, as on the CPU
            if is_traced(scores, *past):
                return None
            try:
                words[0] = first.framework.fresh_seed()
            except ValueError:  # the generator's state is traced
                return None
        keys = self._any_key if is_bare and not self._program.is_random else self._mx.array(words)
        receipt, token, status, *rest = ready.graph(scores, keys, *past, *ready.programs)
        # MLX builds the graph anew for traced inputs, so only after a build can they be traced.
        if ready.builds:
            ready.builds.clear()
            if is_traced(scores, *past):
                return None
        return Outcome(token, status, logprob=rest[0] if logprob else None, receipt=receipt)

    def _past(self, scores: Array, requests: Sequence[Request]) -> tuple[Array, ...] | None:
        """The tables of masks, recent tokens and forced ids, if the kernels read any of them."""
        program, masks = self._program, [request.mask for request in requests]
        mask, recent, forced = self._no_mask, self._no_tokens, self._no_tokens
        if given := [words for words in masks if words is not None]:
            if not all([type(words) is np.ndarray and words.ndim == 1 for words in given]):
                return None
            mask = tables.masks_table(LAUNCHER, masks, scores.shape[-1])
        elif not self._has_edits:
            return ()
        if program.window or program.most_limits:
            if len(program.windows) != len(requests):  # one request has settings for each row
                return None
            each = [request.history_as_it_is() for request in requests]
            if program.window and len(each) == 1 and LAUNCHER.holds(each[0]):
                ids = LAUNCHER.widened(cast(MlxArray, each[0]).reshape(1, -1), -1)  # int64 already
                recent = tables.recalled(LAUNCHER, ids, program.window)
            elif program.window:
                recent = tables.recent_table(LAUNCHER, each, program.windows)
            if program.most_limits:
                forced = tables.forced_table(LAUNCHER, each, program.limits, scores.shape[-1])
        return mask, recent, forced

    def _find(self, key: object, scores: Array, first: Request, form: _Form) -> _Ready | None:
        known = self._thread.ready
        if key not in known:
            if len(known) >= MOST_GRAPHS:
                known.clear()
            known[key] = self._prepare(scores, first, form)
        return known[key]

    def _prepare(self, scores: Array, first: Request, form: _Form) -> _Ready | None:
        program, shape = self._program, scores.shape
        if not scores.size or dtype_name(scores) not in FORMATS:
            return None
        request = Request(scores, first.framework, mask=self._no_mask if form.has_mask else None)
        want = Want(mass=form.logprob, logprob=form.logprob)
        if program.shape not in ((), shape[:-1]):
            return None
        if self._gpu.declines(self._plans, request, want, self._asked):
            return None
        results = ("tokens", "statuses", *["logprobs"] * form.logprob)
        schedule = program.schedule(form.has_mask, results)
        programs = list(map(LAUNCHER.constant, program.tables(schedule, form.recent_width, False)))
        how = schedule, form.numbered and program.is_random
        shapes = shape, (form.recent_width,), *(table.shape for table in programs)
        return _Ready(LAUNCHER.graph(_draw, how, *shapes), programs, LAUNCHER.graphs.builds)


def _key_words(requests: Sequence[Request]) -> "array[int] | None":
    """The rows of a table of keys, as integers.h reads them, if all are integers in range."""
    words = array("Q")
    for request in requests:
        seed, stream, position = request.seed, request.stream, request.position
        seed, stream = 0 if seed is None else seed, 0 if stream is None else stream
        generated = position if request.generated is None else request.generated
        if not type(seed) is type(stream) is type(position) is type(generated) is int:
            return None
        if (seed | position | generated) >> 64 or stream >> 32:
            return None
        words.fromlist([seed, stream, position, generated, 0, 0, 0, 0])
    return words


def _draw(
    launcher: Launcher, how: tuple[Schedule, bool], scores: Array, words: Array, *others: Array
) -> list[Array]:
    """The table of keys, which serves as a receipt, and then the schedule's results."""
    (schedule, numbered), rows = how, scores.shape[:-1]
    streams = keys = words.reshape(-1, PADDED_WIDTH)
    if numbered and math.prod(rows) > 1:
        numbers = np.arange(math.prod(rows), dtype=np.uint64)
        streams = launcher.upload(numbers[:, None].repeat(PADDED_WIDTH, axis=1))
    table = launcher.widened(tables.flat(scores), -np.inf)
    counts = [keys] if schedule.has_edits else []
    found = sequence.run(launcher, schedule, table, keys, streams, keys, *counts, *others)
    if len(rows) != 1:
        token, status, *logprob = (result.reshape(rows) for result in found)
        found = [mlx().depends(token, status), status, *logprob]
    return [keys, *found]
