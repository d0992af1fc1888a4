"""Tells when a loop would leave a GPU idle, with no GPU and no clock.

A GPU works through one queue in order, and each mx.eval or mx.async_eval takes a turn in it. A read
waits until its array's turn is over. If a forward pass has been queued in a later turn, the GPU has
work while Python goes on. If not, the read is a stall: the GPU idles until Python queues more.

    with metal_device(), watched(model) as queue:
        ...  # generate
    assert queue.stalls() == []
"""

import contextlib
import ctypes
import functools
import sys
import traceback
from dataclasses import dataclass
from unittest import mock

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

from tests.emulator import build
from tests.emulator.metal_kernel import handles
from tokensampler.backends.gpu import selfcheck

_READS = ("item", "tolist", "__bool__", "__int__", "__float__", "__repr__", "__dlpack__")
_BUFFER_PROCS = 20  # the place of tp_as_buffer among the words of a PyTypeObject
_GET_BUFFER = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)


@dataclass(frozen=True)
class Wait:
    """A read of an array that the GPU may not have finished.

    Attributes:
        passes: how many forward passes had been built.
        stalls: whether no forward pass was queued behind the array.
        where: the innermost callers.
    """

    passes: int
    stalls: bool
    where: str


class Queue:
    def __init__(self):
        self._library = ctypes.PyDLL(build.mlx_library(mx, "queue.cpp"))
        self._passes, self._waits = [], []
        self._turn = self._finished = 0
        self.is_paused = False

    @property
    def passes(self):
        return len(self._passes)

    def forward(self, scores):
        """Marks the result of a forward pass, and returns it. `watched(model)` calls this."""
        self._passes.append(scores)
        return scores

    def waits(self, warm_up=2):
        """Those of the running loop: after `warm_up` passes, and before the last pass."""
        assert self.passes > warm_up + 1, f"{self.passes} forward passes are too few to tell"
        return [wait for wait in self._waits if warm_up < wait.passes < self.passes]

    def stalls(self, warm_up=2):
        return [wait for wait in self.waits(warm_up) if wait.stalls]

    def enqueue(self, arrays):
        self._turn += 1
        self._library.enqueue(ctypes.c_int64(self._turn), *handles(arrays))

    def wait_for(self, arrays):
        """None stands for all that has been queued."""
        turn = self._turn if arrays is None else self._library.last_turn(*handles(arrays))
        if turn > self._finished and not self.is_paused:
            self._finished = turn
            stalls = self._library.last_turn(*handles(self._passes)) <= turn
            frames = [x for x in traceback.extract_stack(limit=9) if x.filename != __file__]
            where = " < ".join(f"{x.name}:{x.lineno}" for x in reversed(frames))
            self._waits.append(Wait(self.passes, stalls, where))

    def close(self):
        self._library.forget()


def _arrays_in(values):
    return [x for _, x in tree_flatten(values) if isinstance(x, mx.array)]


@contextlib.contextmanager
def _buffer_reads(before):
    """np.asarray and memoryview call a slot of the C type, which has no name in Python."""
    procs = (ctypes.c_void_p * (_BUFFER_PROCS + 1)).from_address(id(mx.array))[_BUFFER_PROCS]
    slot = ctypes.c_void_p.from_address(procs)
    original = slot.value

    @_GET_BUFFER
    def get_buffer(array, view, flags):
        before(array)
        return _GET_BUFFER(original)(array, view, flags)

    slot.value = ctypes.cast(get_buffer, ctypes.c_void_p).value
    try:
        yield
    finally:
        slot.value = original


@contextlib.contextmanager
def watched(*models):
    """Yields a `Queue` that sees every evaluation and read, on any thread, and these models' calls.

    The kernels' self-check waits once in a process, and is left out.
    """
    if sys.platform != "linux":
        pytest.skip("the emulator runs on Linux")
    queue = Queue()

    def evaluating(function, waits):
        def replacement(*values, **options):
            arrays = _arrays_in(values)
            queue.enqueue(arrays)
            result = function(*values, **options)
            if waits:
                queue.wait_for(arrays)
            return result

        return replacement

    def synchronize(*stream, function=mx.synchronize):
        queue.wait_for(None)
        function(*stream)

    def attempt(*arguments, function=selfcheck.attempt):
        with mock.patch.object(queue, "is_paused", True):
            return function(*arguments)

    def marking(forward):
        @functools.wraps(forward)
        def call(model, *inputs, **options):
            scores = forward(model, *inputs, **options)
            return queue.forward(scores) if any(model is x for x in models) else scores

        return call

    replacements = [
        (mx, "eval", evaluating(mx.eval, waits=True)),
        (mx, "async_eval", evaluating(mx.async_eval, waits=False)),
        (mx, "synchronize", synchronize),
        (selfcheck, "attempt", attempt),
        *((mx.array, name, evaluating(getattr(mx.array, name), waits=True)) for name in _READS),
        *((kind, "__call__", marking(kind.__call__)) for kind in set(map(type, models))),
    ]
    with contextlib.ExitStack() as stack:
        stack.callback(queue.close)
        stack.enter_context(_buffer_reads(evaluating(lambda array: None, waits=True)))
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        yield queue
