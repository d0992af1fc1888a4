"""mlx-lm's batch_generate, with a seed and a sampler's state for each prompt."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from mlx_lm.generate import BatchGenerator, BatchResponse

from tokensampler.backends.request import key_part
from tokensampler.engine.chain import Hook
from tokensampler.mlx_lm.pair import Pair, checked_processors
from tokensampler.sampler import Sampler
from tokensampler.sequence import SequenceSampler, require_sampler, sampler_for_row
from tokensampler.stages.settings import token_ids


def batch_generate(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[str | Sequence[int]],
    sampler: Sampler,
    *,
    seeds: Sequence[int] | None = None,
    max_tokens: int | Sequence[int] = 128,
    logits_processors: Iterable[Hook] | None = None,
    prompt_caches: Sequence[Any] | None = None,
    all_tokens: Sequence[Sequence[int]] | None = None,
    verbose: bool = False,
    return_prompt_caches: bool = False,
    return_token_ids: bool = False,
    return_logprobs: bool = False,
    **kwargs: Any,
) -> Any:
    """Generate for many prompts at once. The other arguments and the result are mlx-lm's.

    Args:
        prompts: each a text or a list of token ids.
        sampler: a setting with one value for each row has one for each prompt.
        seeds: one for each prompt, which then gets the tokens that it would get alone. Without
            them, the sampler's one seed gives prompt i stream i.
        logits_processors: run before the sampler's chain, for each prompt by itself.
        all_tokens: the ids that each of `prompt_caches` holds, for penalties and hooks to see.
        kwargs: for mlx-lm's BatchGenerator.
    """
    if isinstance(prompts, str):
        raise TypeError(f"prompts must be a list of prompts, but is the one text {prompts!r}")
    ids = [_encode(tokenizer, prompt) for prompt in prompts]
    _check_vocabulary(model, ids)
    before = (
        [[] for _ in ids] if all_tokens is None else [_ids("all_tokens", t) for t in all_tokens]
    )
    if len(before) != len(ids):
        raise ValueError(f"all_tokens must be for {len(ids)} prompts, but is for {len(before)}")
    processors = checked_processors(logits_processors)
    pairs = [
        Pair(sequence, before[row] + ids[row], processors)
        for row, sequence in enumerate(_sequences(sampler, seeds, len(ids)))
    ]
    limits = [max_tokens] * len(ids) if np.ndim(max_tokens) == 0 else max_tokens

    stops = [[token] for token in tokenizer.eos_token_ids]
    generator = BatchGenerator(model, stop_tokens=stops, **kwargs)
    with contextlib.closing(generator), generator.stats() as stats:
        uids = generator.insert(
            ids,
            limits,
            caches=prompt_caches,
            all_tokens=before,
            samplers=pairs,
            logits_processors=[[pair.process] for pair in pairs],
        )
        tokens: dict[int, list[int]] = {uid: [] for uid in uids}
        logprobs: dict[int, list[float]] = {uid: [] for uid in uids}
        caches = dict.fromkeys(uids)
        while responses := generator.next_generated():
            for response in responses:
                if return_prompt_caches:
                    caches[response.uid] = response.prompt_cache  # None until the last
                if response.finish_reason != "stop":
                    tokens[response.uid].append(response.token)
                    if return_logprobs:
                        logprobs[response.uid].append(response.logprobs[response.token].item())
    if verbose:
        print(f"Prompt: {stats.prompt_tokens} tokens, {stats.prompt_tps:.1f} a second")
        print(f"Generation: {stats.generation_tokens} tokens, {stats.generation_tps:.1f} a second")
    return BatchResponse(
        texts=[tokenizer.decode(row) for row in tokens.values()],
        stats=stats,
        caches=list(caches.values()) if return_prompt_caches else None,
        token_ids=list(tokens.values()) if return_token_ids else None,
        logprobs=list(logprobs.values()) if return_logprobs else None,
    )


def _ids(name: str, ids: Any) -> list[int]:
    return list(token_ids(name, ids))


def _encode(tokenizer: Any, prompt: Any) -> list[int]:
    """As mlx_lm.generate encodes it: a text that has the start token does not get a second."""
    if isinstance(prompt, str):
        started = tokenizer.bos_token is not None and prompt.startswith(tokenizer.bos_token)
        prompt = tokenizer.encode(prompt, add_special_tokens=not started)
    return _ids("each of prompts", prompt)


def _check_vocabulary(model: Any, prompts: list[list[int]]) -> None:
    """MLX does not check indices, so an id beyond the embedding could crash the process."""
    size = getattr(getattr(model, "args", None), "vocab_size", None)
    highest = max((max(ids, default=0) for ids in prompts), default=0)
    if size and highest >= size:
        raise ValueError(f"prompts must hold ids below the model's {size}, but hold {highest}")


def _sequences(sampler: Sampler, seeds: Any, rows: int) -> list[SequenceSampler]:
    require_sampler(sampler)
    samplers = [sampler_for_row(sampler, row, rows) for row in range(rows)]
    if seeds is None and not isinstance(sampler.seed, list):
        return [SequenceSampler(each, stream=row) for row, each in enumerate(samplers)]
    given = key_part("seed", sampler.seed if seeds is None else seeds)
    if given.shape != (rows,):
        raise ValueError(
            f"seeds must hold one seed for each of the {rows} prompts, but is {given.tolist()}"
        )
    return [SequenceSampler(each, seed=seed) for each, seed in zip(samplers, given, strict=True)]
