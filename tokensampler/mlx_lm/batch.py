"""mlx-lm's batch_generate, with a seed and a sampler's state for each prompt."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import mlx.nn as nn
import numpy as np
from mlx_lm.generate import BatchGenerator, BatchResponse
from mlx_lm.tokenizer_utils import TokenizerWrapper

from tokensampler import Hook, Sampler
from tokensampler.mlx_lm import processors
from tokensampler.mlx_lm.pair import require_sampler
from tokensampler.mlx_lm.rows import Rows
from tokensampler.typing import Ids


def batch_generate(
    model: nn.Module,
    tokenizer: TokenizerWrapper,
    prompts: Sequence[str | Ids],
    sampler: Sampler | Sequence[Sampler],
    *,
    seeds: Sequence[int] | None = None,
    max_tokens: int | Sequence[int] = 128,
    logits_processors: Iterable[Hook] | None = None,
    prompt_caches: Sequence[list[object]] | None = None,
    all_tokens: Sequence[Ids] | None = None,
    verbose: bool = False,
    return_prompt_caches: bool = False,
    return_token_ids: bool = False,
    return_logprobs: bool = False,
    **kwargs: Any,
) -> BatchResponse:
    """Generate for many prompts at once. The other arguments and the result are mlx-lm's.

    Args:
        prompts: each a text or a list of token ids.
        sampler: one for all prompts, whose per-row settings are then for the prompts, or a list
            with one for each.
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
    count = len(ids)
    if seeds is None and isinstance(sampler, Sampler) and isinstance(sampler.seed, list):
        seeds, sampler = sampler.seed, sampler.replace(seed=None)
    keys = [None] * count if seeds is None else _seeds(seeds, count)
    shares_seed = seeds is None and isinstance(sampler, Sampler)
    generations = [
        each.start(before[row] + ids[row], seed=keys[row], stream=row * shares_seed)
        for row, each in enumerate(_samplers(sampler, count))
    ]
    shared = processors.checked(logits_processors)
    rows = Rows(generations, [processors.for_request(shared) for _ in ids])
    limits = [max_tokens] * len(ids) if np.ndim(max_tokens) == 0 else max_tokens

    stops = [[token] for token in tokenizer.eos_token_ids]
    generator = BatchGenerator(model, stop_tokens=stops, **kwargs)
    with contextlib.closing(generator), generator.stats() as stats:
        uids = generator.insert(
            ids,
            limits,
            caches=prompt_caches,
            all_tokens=before,
            samplers=[rows] * count,
            logits_processors=[[rows.processor(row)] for row in range(count)],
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


def _ids(name: str, ids: object) -> list[int]:
    given = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise TypeError(f"{name} must be a collection of token ids, but is {given!r:.60}")
    tokens = list(given)
    for token in tokens:
        if isinstance(token, bool) or not isinstance(token, int | np.integer):
            raise TypeError(f"{name} must hold integer token ids, but holds {token!r:.60}")
        if token < 0:
            raise ValueError(f"{name} must hold token ids of 0 or more, but holds {token}")
    return list(map(int, tokens))


def _encode(tokenizer: TokenizerWrapper, prompt: str | Ids) -> list[int]:
    """As mlx_lm.generate encodes it: a text that has the start token does not get a second."""
    if isinstance(prompt, str):
        started = tokenizer.bos_token is not None and prompt.startswith(tokenizer.bos_token)
        prompt = tokenizer.encode(prompt, add_special_tokens=not started)
    return _ids("each of prompts", prompt)


def _check_vocabulary(model: nn.Module, prompts: list[list[int]]) -> None:
    """MLX does not check indices, so an id beyond the embedding could crash the process."""
    size = getattr(getattr(model, "args", None), "vocab_size", None)
    highest = max((max(ids, default=0) for ids in prompts), default=0)
    if size and highest >= size:
        raise ValueError(f"prompts must hold ids below the model's {size}, but hold {highest}")


def _samplers(sampler: Sampler | Sequence[Sampler], rows: int) -> list[Sampler]:
    if not isinstance(sampler, list | tuple):
        return require_sampler(sampler).split(rows)
    if len(sampler) != rows:
        raise ValueError(f"there must be one sampler for each of the {rows} prompts, or just one")
    return [require_sampler(each) for each in sampler]


def _seeds(given: object, rows: int) -> list[int | None]:
    seeds = np.array(given.tolist() if hasattr(given, "tolist") else given, object)
    if seeds.shape != (rows,) or None in seeds:
        raise ValueError(
            f"seeds must hold one seed for each of the {rows} prompts, but is {seeds.tolist()}"
        )
    return list(seeds)
