"""A request that mlx-lm cannot batch: it has a draft model, images or a quantised cache."""

import contextlib
import copy
from collections.abc import Generator, Iterator
from typing import Any

import mlx.core as mx
from mlx_lm.generate import generate_step, speculative_generate_step
from mlx_lm.models.cache import make_prompt_cache

from tokensampler.mlx_lm.bridge import Bridge
from tokensampler.server.model.cache import Layers, PromptCache, fill
from tokensampler.server.model.choice import ChoiceLane
from tokensampler.server.model.models import Loaded
from tokensampler.server.model.task import Task


class Alone:
    """`steps` pauses after each call of the model, so that its caller can drop the request."""

    def __init__(self, task: Task, model: Loaded, cache: PromptCache) -> None:
        self._task, self._model, self._cache = task, model, cache
        self._target, self._draft = model.provider.model, model.provider.draft_model
        self._bridge = Bridge()

    def steps(self) -> Generator[None, None, None]:
        for index in range(len(self._task.prompts)):
            yield from self._serve_prompt(index)

    def _serve_prompt(self, index: int) -> Iterator[None]:
        task, prompt = self._task, self._task.prompts[index]
        key = prompt.images.cache_key if prompt.images else prompt.ids
        layers, cached = self._cache.fetch(self._model.key, key)
        task.cached_tokens += cached
        rest = prompt.ids[cached:]
        embeddings = None
        if prompt.images:
            seen = sum(start < cached for start in prompt.images.starts)
            if pixel_values := prompt.images.pixel_values[seen:]:
                embeddings = self._target.embed_inputs(mx.array(rest), pixel_values=pixel_values)

        if layers is None:
            layers = make_prompt_cache(self._target)
            layers += [] if self._draft is None else make_prompt_cache(self._draft)
        split = len(layers if self._draft is None else self._target.layers)
        target_layers, draft_layers = layers[:split], layers[split:]
        readers = [] if self._draft is None else [(draft_layers, self._draft)]
        for reader in [*readers, (target_layers, self._target)]:
            for done in fill(*reader, rest, range(len(rest) - 1), self._model.flags, embeddings):
                task.report_progress(done, len(rest))
                yield

        for sample in range(task.n):
            layers = target_layers + draft_layers
            if sample < task.n - 1:
                layers = copy.deepcopy(layers)
            choice, written = task.start(self._bridge, index, sample), []
            loop = self._loop(choice, layers, mx.array(rest[-1:]), embeddings)
            with contextlib.closing(loop):
                for token, *_ in loop:
                    written.append(token)
                    if task.write(choice, token):
                        break
                    yield
            if self._draft is not None and self._model.flags.kv_bits is not None:
                written = []  # the loop may have gone on in quantised layers that it keeps hidden
            self._cache.keep(self._model.key, key + written, layers)
            self._cache.make_room(0)
            yield

    def _loop(
        self, choice: ChoiceLane, layers: Layers, last: mx.array, embeddings: mx.array
    ) -> Any:
        """mlx-lm's generator of tokens, from the prompt's last."""
        quantising = "kv_bits", "kv_group_size", "quantized_kv_start"
        options = {name: getattr(self._model.flags, name) for name in quantising} | {
            "stream": mx.default_stream(mx.default_device()),
            "max_tokens": self._task.limit,
            "logits_processors": [choice.process],
            "sampler": self._bridge,
            "prompt_cache": layers,
        }
        if self._draft is None:
            options["input_embeddings"] = None if embeddings is None else embeddings[-1:]
            return generate_step(last, self._target, **options)
        count = self._task.body.num_draft_tokens
        count = self._model.flags.num_draft_tokens if count is None else count
        # With none, mlx-lm hides the position from a logits processor. The tokens are the same.
        options["num_draft_tokens"] = max(count, 1)
        return speculative_generate_step(last, self._target, self._draft, **options)
