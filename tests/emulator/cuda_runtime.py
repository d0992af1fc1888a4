"""The stand-in for torch's CUDA build. A tensor "on a GPU" is a CPU tensor with marked storage."""

import contextlib
import ctypes
import itertools
import types
import weakref

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tests.emulator.device import POISON

_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "equal"}
_HOST_ONLY = {"numpy", "__array__", "__dlpack__"}
_handles = itertools.count(0x7200_0000_0000)


def _index_of(tensor):
    return getattr(tensor.untyped_storage(), "emulated_gpu", None)


class Runtime(TorchFunctionMode):
    """Two GPUs. `functions` are those of torch.cuda that it replaces."""

    def __init__(self):
        super().__init__()
        self._storages = weakref.WeakValueDictionary()
        self._streams = {i: self.Stream(i, cuda_stream=0) for i in range(2)}
        self._graph, self._current = None, 0
        self._sync_is_an_error = False
        methods = "device current_stream stream Stream graph CUDAGraph set_sync_debug_mode"
        self.functions = {
            "is_available": lambda: True,
            "device_count": lambda: 2,
            "current_device": lambda: self._current,
            "get_device_capability": lambda device=None: (9, 0),
            "get_device_name": lambda device=None: "an emulated GPU",
            "is_current_stream_capturing": lambda: self._graph is not None,
            "synchronize": lambda device=None: self._wait(),
            "Event": lambda: types.SimpleNamespace(record=lambda _: None, query=lambda: True),
            **{name: getattr(self, name) for name in methods.split()},
        }

    def Stream(self, device=0, cuda_stream=None):
        handle = next(_handles) if cuda_stream is None else cuda_stream
        return types.SimpleNamespace(index=device, cuda_stream=handle, wait_stream=lambda _: None)

    def current_stream(self, device=0):
        return self._streams[getattr(device, "index", device)]

    @contextlib.contextmanager
    def stream(self, stream):
        before, self._streams[stream.index] = self._streams[stream.index], stream
        try:
            yield
        finally:
            self._streams[stream.index] = before

    @contextlib.contextmanager
    def device(self, index):
        before, self._current = self._current, index
        try:
            yield
        finally:
            self._current = before

    def CUDAGraph(self):
        work = []
        return types.SimpleNamespace(work=work, pool=[], replay=lambda: [run() for run in work])

    @contextlib.contextmanager
    def graph(self, graph):
        """Only launches are captured. torch's own operations run at once."""
        self._graph = graph
        try:
            with self.stream(self.Stream()):
                yield
        finally:
            self._graph = None

    def set_sync_debug_mode(self, mode):
        self._sync_is_an_error = mode == "error"

    def queue(self, work):
        return work() if self._graph is None else self._graph.work.append(work)

    def memory_at(self, address, index):
        """The bytes from an address to the end of its allocation, which must be on this GPU."""
        if address == 0:  # as of a tensor with no elements
            return np.zeros(0, "B")
        for storage in list(self._storages.values()):
            size = storage.data_ptr() + storage.nbytes() - address
            if 0 < size <= storage.nbytes() and storage.emulated_gpu == index:
                if self._graph is not None:
                    self._graph.pool.append(storage)
                return np.frombuffer((ctypes.c_uint8 * size).from_address(address), "B")
        raise RuntimeError(f"illegal address: {address:#x} is not on GPU {index}")

    def _wait(self):
        if self._sync_is_an_error or self._graph is not None:
            raise RuntimeError("called a synchronizing CUDA operation")

    def _placed(self, result, index):
        for tensor in tree_leaves(result) if index is not None else ():
            if isinstance(tensor, torch.Tensor):
                storage = tensor.untyped_storage()
                storage.emulated_gpu = index
                self._storages[id(storage)] = storage
        return result

    def _copy_between(self, source, target, non_blocking):
        """Only a copy to or from pinned memory is sure not to wait."""
        ends = _index_of(source), _index_of(target)
        host = source if ends[0] is None else target
        is_pinned = getattr(host.untyped_storage(), "emulated_pin", False)
        if ends.count(None) == 1 and not (non_blocking and is_pinned):
            self._wait()
        return target.copy_(source)

    def __torch_function__(self, function, kinds, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        places = {_index_of(x) for x in tensors if x.ndim or _index_of(x) is not None}
        index = next((place for place in places if place is not None), None)
        if name == "__get__" and index is not None:
            known = {"device": torch.device("cuda", index), "is_cuda": True, "is_cpu": False}
            if function.__self__.__name__ in known:
                return known[function.__self__.__name__]
        if name == "pin_memory" or kwargs.pop("pin_memory", False):
            result = args[0].clone() if name == "pin_memory" else function(*args, **kwargs)
            result.untyped_storage().emulated_pin = True
            return result
        if name == "copy_":
            return self._copy_between(args[1], args[0], kwargs.get("non_blocking"))

        target = kwargs.pop("device", None)
        if name in ("cpu", "cuda"):
            target, function, args = name, torch.Tensor.to, args[:1]
        elif name == "to" and len(args) > 1 and isinstance(args[1], str | torch.device):
            target, args = args[1], (args[0], *args[2:])
        if target is not None:
            target = torch.device(target)
            there = (target.index or 0) if target.type == "cuda" else None
            result = function(*args, **kwargs)
            if function is torch.Tensor.to and there != index:
                copy = self._placed(torch.empty_like(result), there)
                return self._copy_between(
                    self._placed(result, index), copy, kwargs.get("non_blocking")
                )
            if name == "empty" and there is not None:
                result.untyped_storage().fill_(POISON)
            if name in ("tensor", "as_tensor") and there is not None:
                self._wait()
                result = result.clone()
            return self._placed(result, there)

        if index is not None:
            if name in _HOST_ONLY:
                raise TypeError("can't convert a CUDA tensor to numpy")
            if len(places) > 1 and name != "__getitem__":
                raise RuntimeError(f"{name} expected all tensors to be on the same device")
            if name in _READS:
                self._wait()
        return self._placed(function(*args, **kwargs), index)
