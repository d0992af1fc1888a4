"""mlx-lm's BatchGenerator, the same before and after it was rewritten in mlx-lm 0.31."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.generate import BatchGenerator, BatchStats

_IS_REWRITTEN = hasattr(BatchGenerator, "next_generated")


class Generator:
    """`step()` gives a response for each prompt in progress, and none once all have ended."""

    def __init__(
        self,
        model: nn.Module,
        sampler: Callable[[mx.array], mx.array],
        end_tokens: Collection[int],
        options: Mapping[str, object],
    ) -> None:
        stops = [[token] for token in end_tokens] if _IS_REWRITTEN else set(end_tokens)
        self._inner = BatchGenerator(model, stop_tokens=stops, sampler=sampler, **options)
        self.step = self._inner.next_generated if _IS_REWRITTEN else self._inner.next

    def insert(
        self,
        prompts: list[list[int]],
        limits: list[int],
        *,
        caches: Sequence[list[object]] | None,
        all_tokens: list[list[int]],
        logits_processors: Sequence[Sequence[Callable[[mx.array, mx.array], mx.array]]],
    ) -> list[int]:
        cached = {"all_tokens": all_tokens} if _IS_REWRITTEN else {}
        uids: list[int] = self._inner.insert(
            prompts, limits, caches=caches, logits_processors=logits_processors, **cached
        )
        return uids

    @contextlib.contextmanager
    def running(self) -> Iterator[BatchStats]:
        """Yields the statistics, which are filled in at the end."""
        with contextlib.closing(self._inner):
            if _IS_REWRITTEN:
                with self._inner.stats() as stats:
                    yield stats
                return
            stats = BatchStats()
            yield stats
            with contextlib.suppress(ZeroDivisionError):  # no time was spent, so there is no rate
                vars(stats).update(vars(self._inner.stats()))
