"""What torch.compile needs before torch_ops.py is loaded: a number for each living sampler."""

import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_numbers = itertools.count()
BY_HANDLE: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def new_handle(sampler: object) -> int:
    handle = next(_numbers)
    BY_HANDLE[handle] = sampler
    return handle


def is_compiling() -> bool:
    """Whether torch.compile is tracing the caller."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def eagerly(function: Callable[..., T], /, *arguments: object, **keywords: object) -> T:
    """Under torch.compile: the call as it is outside, between two graphs."""
    result: T = sys.modules["torch"].compiler.disable(function)(*arguments, **keywords)
    return result
