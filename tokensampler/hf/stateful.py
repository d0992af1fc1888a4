"""A processor that may keep state between calls: fresh for each request, and never rewound."""

import collections
import contextlib
import io
import pickle
import types
from collections.abc import Callable
from typing import TypeAlias, TypeVar

import numpy as np
import torch

from tokensampler.hf.histories import Histories, Trail

T = TypeVar("T")
Processor: TypeAlias = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

# Of transformers' own processors, only these depend on their earlier calls.
_STATEFUL = (
    "DiaEOSDelayPatternLogitsProcessor",
    "SynthIDTextWatermarkLogitsProcessor",
    "UnbatchedClassifierFreeGuidanceLogitsProcessor",
    "WhisperNoSpeechDetection",
)
_REQUESTS_REMEMBERED = 256
_PICKLE_ERRORS = (pickle.PickleError, AttributeError, RuntimeError, TypeError, ValueError)


def may_keep_state(processor: Processor) -> bool:
    kind = type(processor)
    if kind.__module__ == "transformers.generation.logits_process":
        return kind.__name__ in _STATEFUL
    return kind is not types.FunctionType


class Template:
    """Makes copies of a processor as it was when wrapped. They share its models and tokenizers."""

    def __init__(self, processor: Processor) -> None:
        self.name = type(processor).__name__
        self._shared: dict[int, object] = {}
        self._frozen = self.freeze(processor, self._shared)
        self._unused = [processor]

    def make(self) -> Processor:
        shared = self._shared

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, key: int) -> object:
                return shared[key]

        if self._frozen is not None:
            with contextlib.suppress(*_PICKLE_ERRORS):
                copy: Processor = Unpickler(io.BytesIO(self._frozen)).load()
                return copy
        try:
            return self._unused.pop()
        except IndexError:
            raise ValueError(
                f"{self.name} cannot be copied, so it serves only one request: wrap a new one for "
                "each, or pass stateless=True to wrap if it keeps nothing between calls"
            ) from None

    @staticmethod
    def freeze(processor: Processor, shared: dict[int, object]) -> bytes | None:
        """The state as bytes, or None if some of it is out of Python's reach."""

        class Pickler(pickle.Pickler):
            def persistent_id(self, part: object) -> int | None:
                is_code = isinstance(part, type | types.FunctionType | types.ModuleType)
                is_tokenizer = hasattr(part, "encode") and hasattr(part, "decode")
                is_model = isinstance(part, torch.nn.Module) and part is not processor
                if not (is_code or is_tokenizer or is_model):
                    return None
                shared[id(part)] = part
                return id(part)

        frozen = io.BytesIO()
        try:
            Pickler(frozen).dump(processor)
        except _PICKLE_ERRORS:
            return None
        return frozen.getvalue()


class Guarded:
    """Runs a copy of the processor. If a call has changed it, only the next step may follow.

    Unless it is for `one_request`, ids that start another request get a new copy.
    """

    def __init__(self, template: Template, one_request: bool) -> None:
        self._template, self._one_request = template, one_request
        self._trail: Trail | None = None
        self._left: collections.deque[int] = collections.deque(maxlen=_REQUESTS_REMEMBERED)

    def processor_for(self, ids: Histories | None) -> Processor:
        trail = self._trail
        if ids is None:  # nothing tells requests apart, so only a processor without state may go on
            ids = np.empty((0, 0), np.int64)
            if trail and self._has_changed():
                raise TypeError(f"{self._template.name} keeps state between calls")
        if trail is None:
            self._start(ids)
        elif trail.is_next_step(ids):
            trail.last = ids
        elif self._has_changed():
            self._refuse_if_rewound(ids, trail)
            self._left.append(hash(trail.last.tobytes()))
            self._start(ids)
        else:
            self._trail = Trail(ids)
        return self._processor

    def _start(self, ids: Histories) -> None:
        self._processor = self._template.make()
        self._trail, self._untouched = Trail(ids), Template.freeze(self._processor, {})

    def _has_changed(self) -> bool:
        return self._untouched is None or self._untouched != Template.freeze(self._processor, {})

    def _refuse_if_rewound(self, ids: Histories, trail: Trail) -> None:
        advice = "If what it keeps is only a cache, pass stateless=True to wrap"
        if self._one_request or trail.leads_to(ids):
            raise ValueError(
                f"{self._template.name} keeps state between calls and cannot rewind, but after "
                f"{trail.last.shape[1]} tokens it was given {ids.shape[1]} that are not the next "
                f"step: run it without a draft or assistant model. {advice}"
            )
        if hash(ids[:, :-1].tobytes()) in self._left:
            raise ValueError(
                f"{self._template.name} keeps state between calls, but several requests share it "
                f"at once: wrap it for each, or pass it through generation_kwargs. {advice}"
            )


def for_request(hook: T) -> T:
    """The hook, or a fresh one to serve a single request if it keeps state between calls."""
    fresh: T = hook.for_request() if hasattr(hook, "for_request") else hook
    return fresh
