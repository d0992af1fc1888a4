"""The user's own logits processors, which run before the sampler's chain."""

from collections.abc import Iterable

import mlx.core as mx

from tokensampler import Hook
from tokensampler.extras import call_processor


def for_request(processors: object) -> list[Hook]:
    """The list of processors, with a fresh one in place of each that offers one."""
    if processors is None:
        return []
    given = list(processors) if isinstance(processors, Iterable) else None
    if given is None or not all(map(callable, given)):
        raise TypeError(
            "logits_processors must be a list of callables (tokens, scores) -> scores, "
            f"but is {processors!r}"
        )
    return [each.for_request() if hasattr(each, "for_request") else each for each in given]


def run(processors: Iterable[Hook], tokens: mx.array, scores: mx.array) -> mx.array:
    rows = scores.shape[:-1]
    for processor in processors:
        scores = call_processor(processor, tokens, scores)
    if not isinstance(scores, mx.array) or scores.shape[:-1] != rows:
        raise TypeError(
            "logits_processors must return MLX scores [1, V], but returned "
            f"{type(scores).__name__}{getattr(scores, 'shape', '')}"
        )
    return scores


class EndingInOurs(list[Hook]):
    """What is added goes before our processor: after it, it would have no effect on the draw."""

    def append(self, processor: Hook) -> None:
        self.insert(-1, processor)

    def extend(self, processors: Iterable[Hook]) -> None:
        self[-1:-1] = processors

    def __add__(self, processors: list[Hook]) -> "EndingInOurs":  # type: ignore[override]
        return EndingInOurs([*self[:-1], *processors, self[-1]])

    def __iadd__(self, processors: Iterable[Hook]) -> "EndingInOurs":  # type: ignore[override]
        self.extend(processors)
        return self
