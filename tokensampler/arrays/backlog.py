"""Statuses that a GPU has yet to compute, kept until reading them waits for nothing."""

import threading
from collections import deque
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokensampler.arrays.base import Array, Framework, MlxArray, Tensor
from tokensampler.arrays.tracing import is_scheduled

MOST_CALLS = 256  # that wait in a backlog; the oldest are dropped
_LONGEST_ROUND = 32  # calls; after so many, a loop that makes fewer calls a step is not drafting

Label = TypeVar("Label")


class Backlog(Protocol[Label]):
    def exchange(
        self, token: Array, status: Array, label: Label, receipt: Array = None
    ) -> tuple[Array, Sequence[tuple[NDArray[Any], Label]]]:
        """Takes a call's status, which is not traced, and its receipt if it has one.

        Gives the token to use in place of this one, and the earlier statuses that have turned out
        not to be 0, each with its label.
        """


class MlxBacklog(threading.local, Generic[Label]):
    """Only the thread that made a lazy array can evaluate it.

    A generation loop builds step n + 1, with any number of calls, while step n runs. So the
    statuses of step n are free to read once step n + 1 has been scheduled. One that nobody has
    evaluated by then is dropped, never forced.

    A loop with a draft model schedules each drafted token alone, and waits only for the step that
    verifies them all. So after a step of several calls, reading is put off until the next such.

    Asking whether a status is scheduled would walk the caller's whole graph. So a token depends on
    its status and on a receipt, whose own graph is one operation that takes no dispatch.
    """

    def __init__(self, mx: ModuleType) -> None:
        self._mx, self._zero = mx, mx.array(0)
        self.running: list[tuple[MlxArray, MlxArray, Label]] = []
        self._width = 0  # the calls of the first step in `running`
        self.building: deque[tuple[MlxArray, MlxArray, Label]] = deque(maxlen=MOST_CALLS)
        # Which end of `building` to ask about. Its first and its last call take turns.
        self._end = 0

    def exchange(
        self, token: Array, status: Array, label: Label, receipt: Array = None
    ) -> tuple[Array, Sequence[tuple[NDArray[Any], Label]]]:
        mx, building, faults = self._mx, self.building, []
        if building and is_scheduled(building[self._end][0]):
            finished = []
            if len(building) >= self._width or len(self.running) >= _LONGEST_ROUND:
                finished, self.running, self._width = self.running, [], len(building)
            self.running += building
            building.clear()
            for its_receipt, earlier, its_label in finished:
                if len(finished) == 1 or is_scheduled(its_receipt):
                    try:
                        mx.eval(earlier)
                    except Exception:  # that evaluation failed, and its caller has had the error
                        continue
                    if any(bytes(memoryview(earlier))):
                        faults.append((np.asarray(earlier), its_label))
        else:
            self._end = ~self._end
        if receipt is None:
            receipt = mx.stop_gradient(self._zero)
            token = mx.depends(token, (status, receipt))
        building.append((receipt, status, label))
        return token, faults


class CudaBacklog(threading.local, Generic[Label]):
    """Each status is copied to pinned memory, and an event tells when it has arrived."""

    def __init__(self, torch: ModuleType) -> None:
        self._torch = torch
        self.waiting: deque[tuple[Any, Tensor, Label]] = deque(maxlen=MOST_CALLS)

    def exchange(
        self, token: Array, status: Array, label: Label, receipt: Array = None
    ) -> tuple[Array, Sequence[tuple[NDArray[Any], Label]]]:
        torch, faults = self._torch, []
        while self.waiting and self.waiting[0][0].query():
            _, earlier, its_label = self.waiting.popleft()
            if earlier.any():
                faults.append((earlier.numpy(), its_label))
        copy = torch.empty(status.shape, dtype=status.dtype, device="cpu", pin_memory=True)
        copy.copy_(status, non_blocking=True)
        arrived = torch.cuda.Event()
        arrived.record(torch.cuda.current_stream(status.device))
        self.waiting.append((arrived, copy, label))
        return token, faults


class GpuFramework(Framework, Protocol):
    """A framework in whose arrays a GPU back end gives its results."""

    def is_traced(self, array: Array) -> bool:
        """Whether a transformation or a CUDA graph is recording what is done to the array."""

    def has_values(self, array: Array) -> bool:
        """Whether the array can be read back."""

    def backlog(self) -> Backlog[Any]: ...
