"""The layers' caches: filling them with a prompt, and keeping them for later requests."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import mlx.core as mx
from mlx_lm.generate import maybe_quantize_kv_cache
from mlx_lm.models.cache import LRUPromptCache, can_trim_prompt_cache

from tokensampler.server.model.models import ModelKey

Layers: TypeAlias = list[Any]  # a cache for each layer of the model, then of the draft model


def fill(
    layers: Layers,
    model: Callable[..., object],
    ids: list[int],
    span: range,
    flags: argparse.Namespace,
    embeddings: mx.array | None = None,
) -> Iterator[int]:
    """Read a span of the ids in the parts that mlx-lm's loops use, and yield where each ends."""
    for start in span[:: flags.prefill_step_size]:
        end = min(start + flags.prefill_step_size, span.stop)
        inputs = {} if embeddings is None else {"input_embeddings": embeddings[None, start:end]}
        model(mx.array(ids[start:end])[None], cache=layers, **inputs)
        maybe_quantize_kv_cache(
            layers, flags.quantized_kv_start, flags.kv_group_size, flags.kv_bits
        )
        mx.eval([layer.state for layer in layers])
        mx.clear_cache()
        yield end


class PromptCache:
    """mlx-lm's prompt cache, mended so that a hit gives the scores that a miss would."""

    def __init__(self, most_entries: int, most_bytes: int | None) -> None:
        self._cache = LRUPromptCache(most_entries)
        self._most_bytes = most_bytes

    def fetch(self, model: ModelKey, ids: list[int]) -> tuple[Layers | None, int]:
        """A copy of the layers for the longest start of the ids, and how many ids they hold."""
        layers, rest = self._cache.fetch_nearest_cache(model, ids)
        if rest:
            return layers, len(ids) - len(rest)
        # The model needs a token to run on.
        layers, rest = self._cache.fetch_nearest_cache(model, ids[:-1])
        return layers, len(ids) - 1 - len(rest)

    def keep(
        self, model: ModelKey, ids: list[int], layers: Layers, kind: str = "assistant"
    ) -> None:
        if model.draft is not None:
            # Drafting leaves each layer a few tokens short of the text or past it, and a later
            # hit trims by the length of the key. So cut all to what every layer holds.
            if not all(hasattr(c, "offset") for c in layers) or not can_trim_prompt_cache(layers):
                return
            ids = ids[: min(layer.offset for layer in layers)]
            for layer in layers:
                layer.trim(layer.offset - len(ids))
        if ids:
            # Until they are evaluated, layers taken from a batch hold on to all of its rows.
            mx.async_eval([layer.state for layer in layers])
            self._cache.insert_cache(model, list(ids), layers, cache_type=kind)

    def make_room(self, bytes_in_use: int) -> None:
        if self._most_bytes is not None:
            self._cache.trim_to(n_bytes=self._most_bytes - bytes_in_use)
