"""The call that a generation loop makes again and again, with all but its key worked out once."""

import math
import threading
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokensampler.arrays import Array, dtype_name, framework_of
from tokensampler.arrays.tracing import is_traced, mlx
from tokensampler.backends.base import Gpu, LazyHistory
from tokensampler.backends.gpu import sequence, tables
from tokensampler.backends.gpu.kernel import FORMATS, PADDED_WIDTH
from tokensampler.backends.gpu.launcher import Function, Launcher
from tokensampler.backends.gpu.program import program_for
from tokensampler.backends.gpu.sequence import Schedule
from tokensampler.backends.metal import device
from tokensampler.backends.metal.launcher import LAUNCHER, MOST_GRAPHS
from tokensampler.backends.request import Request
from tokensampler.plan import VOCABULARY_LIMIT, Outcome, Plan, Want


class _Ready(NamedTuple):
    graph: Function
    programs: list[Array]
    keys: Array  # stand-ins if no key can change the token, and otherwise None
    builds: list[None]  # gets an entry whenever MLX does not repeat a graph, but has it built


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.ready: dict[object, _Ready | None] = {}


class Replay:
    """For one plan, or a plan for each row. It takes no mask and no lazy key.

    Where it gives None, the call has to go the whole way, and nothing has happened.
    """

    def __init__(self, gpu: Gpu, plans: tuple[Plan, ...], asked: bool) -> None:
        self._gpu, self._plans, self._asked = gpu, plans, asked
        self._mx, self._framework = mlx(), framework_of(mlx().array(0))
        self._program = program_for(plans)
        self._thread = _OfThread()

    def draw(
        self,
        scores: Array,
        seed: object,
        stream: object,
        position: object,
        past: LazyHistory | None,
    ) -> Outcome | None:
        number = 0 if stream is None else stream
        if type(number) is not int or type(position) is not int or number >> 32 or position >> 64:
            return None
        if seed is not None and (type(seed) is not int or seed >> 64):
            return None
        if past is not None:
            return None if seed is None else self._draw_after(past, scores, seed, number, position)
        ready = None if self._program.counts else self._find(scores, stream is None)
        if ready is None:
            return None
        if ready.keys is not None:
            outcome = _replayed(ready, scores, ready.keys)
            # An unseeded call moves the generator even so, which later seeds depend on.
            return None if outcome and seed is None and self._take_seed() is None else outcome
        if seed is None and (is_traced(scores) or (seed := self._take_seed()) is None):
            return None
        return _replayed(ready, scores, self._mx.array(_words(seed, number, position)))

    def draw_rows(
        self, scores: Array, seeds: Sequence[int], streams: Sequence[int], positions: Sequence[int]
    ) -> Outcome | None:
        ready = self._find(scores, False)
        if ready is None:
            return None
        words = array("Q")
        for key in zip(seeds, streams, positions, strict=True):
            words += _words(*key)
        return _replayed(ready, scores, self._mx.array(words))

    def _draw_after(self, past: LazyHistory, scores: Array, *key: int) -> Outcome | None:
        if not self._find(scores, False, PADDED_WIDTH):  # then the ids are not wanted on the GPU
            return None
        ids = LAUNCHER.widened(tables.flat(past.on_device(self._framework, scores)), -1)
        width = sequence.recall_width(ids.shape[1], self._program.window)
        ready = self._find(scores, False, width)
        if ready is None or is_traced(scores, ids):
            return None
        words = self._mx.array(_words(*key))
        return _replayed(ready, scores, words, *sequence.recall(LAUNCHER, width, ids))

    def _take_seed(self) -> int | None:
        try:
            return self._framework.fresh_seed()
        except ValueError:  # the generator's state is traced
            return None

    def _find(self, scores: Array, numbered: bool, width: int = 0) -> _Ready | None:
        """`width` is that of the recalled history, or 0 without one."""
        if not (self._asked or self._mx.default_device() == device.find()):
            return None
        known, key = self._thread.ready, (scores.shape, scores.dtype, numbered, width)
        try:
            return known[key]
        except KeyError:
            if len(known) >= MOST_GRAPHS:
                known.clear()
            return known.setdefault(key, self._prepare(scores, numbered, width))

    def _prepare(self, scores: Array, numbered: bool, width: int) -> _Ready | None:
        program, shape = self._program, scores.shape
        if not (shape and scores.size and shape[-1] < VOCABULARY_LIMIT):
            return None
        if dtype_name(scores) not in FORMATS or program.shape not in ((), shape[:-1]):
            return None
        request = Request(scores, self._framework)
        if program.lacking or program.most_limits or bool(program.window) != bool(width):
            return None
        if self._gpu.declines(self._plans, request, Want(), self._asked):
            return None
        schedule = program.schedule(False, ("tokens", "statuses"))
        programs = [LAUNCHER.constant(table) for table in program.tables(schedule, width, False)]
        how = schedule, numbered and program.is_random
        graph = LAUNCHER.graph(_draw, how, shape, (width,), *(table.shape for table in programs))
        keys = None if program.is_random else LAUNCHER.upload(np.zeros(PADDED_WIDTH, np.uint64))
        return _Ready(graph, programs, keys, LAUNCHER.graphs.builds)


def _words(seed: int, stream: int, position: int) -> "array[int]":
    """One row of a table of keys."""
    return array("Q", (seed, stream, position, 0, 0, 0, 0, 0))


def _replayed(ready: _Ready, scores: Array, words: Array, *recent: Array) -> Outcome | None:
    graph, programs, _, builds = ready
    token, status, receipt = graph(scores, words, *recent, *programs)
    if builds:  # as it always does for traced scores
        builds.clear()
        if is_traced(scores):
            return None
    return Outcome(token, status, receipt=receipt)


def _draw(
    launcher: Launcher, how: tuple[Schedule, bool], scores: Array, words: Array, *others: Array
) -> list[Array]:
    """The token, the status, and the table of keys, which serves as a receipt."""
    (schedule, numbered), rows = how, scores.shape[:-1]
    streams = keys = words.reshape(-1, PADDED_WIDTH)
    if numbered and math.prod(rows) > 1:
        numbers = np.arange(math.prod(rows), dtype=np.uint64)
        streams = launcher.upload(numbers[:, None].repeat(PADDED_WIDTH, axis=1))
    table = launcher.widened(tables.flat(scores), -np.inf)
    if schedule.has_edits:  # the position is also the number of tokens generated
        nothing = launcher.constant(sequence.NO_TOKENS)
        recent, *rest = others if schedule.has_history else (nothing, *others)
        others = launcher.constant(sequence.NO_MASK), recent, keys, nothing, *rest
    token, status = sequence.run(launcher, schedule, table, keys, streams, keys, *others)
    if len(rows) != 1:
        status = status.reshape(rows)
        token = mlx().depends(token.reshape(rows), status)
    return [token, status, keys]
