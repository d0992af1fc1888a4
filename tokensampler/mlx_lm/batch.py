"""mlx-lm's batch_generate, with a seed and a sampler's state for each prompt."""

import itertools
import reprlib
from collections.abc import Collection, Iterable, Sequence
from numbers import Real
from typing import Any, TypeVar

import mlx.nn as nn
import numpy as np
from mlx_lm.generate import BatchResponse
from mlx_lm.tokenizer_utils import TokenizerWrapper

from tokensampler import Hook, InvalidScoresError, Sampler
from tokensampler.mlx_lm.bridge import Bridge, Lane, on_host
from tokensampler.mlx_lm.generator import running
from tokensampler.mlx_lm.pair import require_sampler
from tokensampler.mlx_lm.processors import for_request
from tokensampler.settings import eos_tokens, token_ids
from tokensampler.typing import Constraint, Ids

_T = TypeVar("_T")
_Processors = Iterable[Hook] | Sequence[Iterable[Hook]]


def batch_generate(
    model: nn.Module,
    tokenizer: TokenizerWrapper,
    prompts: Sequence[str | Ids],
    sampler: Sampler | Sequence[Sampler],
    *,
    seeds: Sequence[int] | None = None,
    stream: int | Sequence[int] | None = None,
    generated: Sequence[Ids | None] | None = None,
    by_prompt: bool = False,
    grammar: Constraint | Sequence[Constraint | None] | None = None,
    max_tokens: int | Sequence[int] = 128,
    logits_processors: _Processors | None = None,
    prompt_caches: Sequence[list[object]] | None = None,
    all_tokens: Sequence[Ids] | None = None,
    verbose: bool = False,
    return_prompt_caches: bool = False,
    return_token_ids: bool = False,
    return_logprobs: bool = False,
    **kwargs: Any,
) -> BatchResponse:
    """Generate for many prompts at once. The other arguments and the result are mlx-lm's.

    The result also has `seeds` and `streams`, with which each text can be drawn again;
    `finish_reasons`: "stop" if the text ended, and "length" if max_tokens cut it short; and
    `looped`: for each text, the phases that a `RepetitionLimit` ended.

    Args:
        prompts: each a text or a list of token ids.
        sampler: one for all prompts, whose per-row settings are then for the prompts, or a list
            with one for each.
        seeds: one for each prompt, which then gets the tokens that it would get alone. Without
            them, the sampler's one seed gives prompt i stream i.
        stream: one for each prompt, or the one that prompt 0 gets.
        generated: for each prompt the ids written so far, to resume after them.
        by_prompt: draw by the prompt's ids and by how often the sampler has seen them, and not by
            its place in the batch.
        grammar: a `tokensampler.grammar.Grammar` for all prompts, or a list with one or None each.
        logits_processors: run before the sampler's chain, for each prompt by itself. A list of
            lists gives each prompt its own, which processors that keep state need.
        all_tokens: the ids that each of `prompt_caches` holds, for penalties and hooks to see.
        kwargs: for mlx-lm's BatchGenerator.
    """
    if isinstance(prompts, str):
        raise TypeError(f"prompts must be a list of prompts, but is the one text {prompts!r}")
    if "seed" in kwargs:
        raise TypeError("batch_generate takes seeds=, with one for each prompt, and no seed=")
    ids = [_encode(tokenizer, prompt) for prompt in prompts]
    count = len(ids)
    cached = _id_lists("all_tokens", all_tokens, count)
    written = _id_lists("generated", generated, count)
    inputs = [prompt + more for prompt, more in zip(ids, written, strict=True)]
    if [] in inputs:
        raise ValueError(f"prompts must hold no empty prompt, but prompt {inputs.index([])} is one")
    _check_vocabulary(model, inputs)
    limit = np.asarray(max_tokens)
    limits = _numbers("max_tokens", limit if limit.ndim else limit.repeat(count), count)
    own = _processors(logits_processors, count)
    samplers, row_seeds, streams = _samplers_and_keys(sampler, seeds, stream, by_prompt, count)
    bridge, lanes = Bridge(eos_tokens(tokenizer)), []
    grammars = _grammars(grammar, bridge.end_tokens, count)
    for i, each in enumerate(samplers):
        generation = each.start(
            cached[i] + ids[i],
            seed=row_seeds[i],
            stream=streams[i],
            generated=written[i],
            grammar=grammars[i],
            by_prompt=by_prompt,
        )
        lanes.append(Lane(bridge, generation, own[i], limit=limits[i]))

    tokens: list[list[int]] = [[] for _ in lanes]
    logprobs: list[list[float]] = [[] for _ in lanes]
    caches: list[object] = [None] * count
    reasons = ["error"] * count
    rows = {"prompts": inputs, "max_tokens": limits, "caches": prompt_caches, "all_tokens": cached}
    ours = [[lane.process_in_batch] for lane in lanes]
    with running(model, bridge, kwargs, logits_processors=ours, **rows) as (steps, stats):
        for response in itertools.chain.from_iterable(steps):
            i, lane = response.uid, lanes[response.uid]
            lane.draws.pop(len(tokens[i]), None)
            if lane.error is not None and len(tokens[i]) == lane.position:
                continue
            if response.finish_reason is not None:
                reasons[i] = response.finish_reason
                caches[i] = response.prompt_cache if return_prompt_caches else None
            if response.finish_reason != "stop":
                tokens[i].append(response.token)
                if return_logprobs:
                    logprobs[i].append(float(on_host(response.logprobs, response.token)))
    if verbose:
        print(f"Prompt: {stats.prompt_tokens} tokens, {stats.prompt_tps:.1f} a second")
        print(f"Generation: {stats.generation_tokens} tokens, {stats.generation_tps:.1f} a second")
    result = BatchResponse(
        texts=[tokenizer.decode(row) for row in tokens],
        stats=stats,
        caches=caches if return_prompt_caches else None,
    )
    result.token_ids = tokens if return_token_ids else None
    result.logprobs = logprobs if return_logprobs else None
    result.seeds = [lane.generation.seed for lane in lanes]
    result.streams = [lane.generation.stream for lane in lanes]
    result.looped = [lane.generation.looped for lane in lanes]
    result.finish_reasons = reasons
    _raise_failures(lanes, result)
    return result


def _raise_failures(lanes: list[Lane], result: BatchResponse) -> None:
    """Raise for the failed prompts. A hook's error keeps its type, so its author can catch it."""
    failed = {number: lane.error for number, lane in enumerate(lanes) if lane.error is not None}
    if not failed:
        return
    error = next((e for e in failed.values() if not isinstance(e, InvalidScoresError)), None)
    if error is None:
        number, cause = next(iter(failed.items()))
        error = InvalidScoresError(
            f"prompt {number} failed after {lanes[number].position} tokens, and {len(failed)} "
            f"failed in all (this error's .result has every text): {cause}"
        )
        error.__cause__ = cause
    vars(error).update(rows=tuple(failed), result=result)
    raise error


def _encode(tokenizer: TokenizerWrapper, prompt: str | Ids) -> list[int]:
    """As mlx_lm.generate encodes it: a text that has the start token does not get a second."""
    if isinstance(prompt, str):
        started = tokenizer.bos_token is not None and prompt.startswith(tokenizer.bos_token)
        prompt = tokenizer.encode(prompt, add_special_tokens=not started)
    return list(token_ids("each of prompts", prompt))


def _check_vocabulary(model: nn.Module, prompts: list[list[int]]) -> None:
    """MLX does not check indices, so an id beyond the embedding could crash the process."""
    size = getattr(getattr(model, "args", None), "vocab_size", None)
    highest = max((max(ids, default=0) for ids in prompts), default=0)
    if size and highest >= size:
        raise ValueError(f"prompts must hold ids below the model's {size}, but hold {highest}")


def _one_each(name: str, given: Iterable[_T], count: int) -> list[_T]:
    items = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(items, Iterable) and len(rows := list(items)) == count:
        return rows
    raise ValueError(
        f"{name} must hold one item for each of the {count} prompts, but is {reprlib.repr(given)}"
    )


def _id_lists(name: str, given: Sequence[Ids | None] | None, count: int) -> list[list[int]]:
    rows = [None] * count if given is None else _one_each(name, given, count)
    return [[] if ids is None else list(token_ids(f"each of {name}", ids)) for ids in rows]


def _numbers(name: str, given: Iterable[int], count: int) -> list[int]:
    numbers = _one_each(name, given, count)
    if wrong := [number for number in numbers if not isinstance(number, Real)]:
        raise ValueError(f"{name} must hold only numbers, but holds {wrong[0]!r:.60}")
    return numbers


def _processors(given: _Processors | None, count: int) -> list[list[Hook]]:
    """From one list for all prompts, or a list of lists."""
    own = list(given) if isinstance(given, Iterable) else given
    if isinstance(own, list) and own and all(isinstance(each, list | tuple) for each in own):
        return [for_request(each) for each in _one_each("logits_processors", own, count)]
    return [for_request(own) for _ in range(count)]


def _grammars(
    given: Constraint | Sequence[Constraint | None] | None, stops: Collection[int], count: int
) -> list[Constraint | None]:
    listed = (
        given if isinstance(given, Sequence) and not isinstance(given, str) else [given] * count
    )
    grammars = _one_each("grammar", listed, count)
    for grammar in grammars:
        if unknown := [token for token in getattr(grammar, "end_tokens", ()) if token not in stops]:
            raise ValueError(
                f"a grammar ends with token {unknown[0]}, at which mlx-lm would not stop: call "
                f"tokenizer.add_eos_token({unknown[0]}) first"
            )
    return grammars


def _samplers_and_keys(
    sampler: Sampler | Sequence[Sampler],
    seeds: Sequence[int] | None,
    stream: int | Sequence[int] | None,
    by_prompt: bool,
    count: int,
) -> tuple[list[Sampler], Sequence[int | None], Sequence[int | None]]:
    """Each prompt's sampler, the seed that replaces that sampler's, and its stream."""
    if isinstance(sampler, list | tuple):
        samplers = [require_sampler(each) for each in _one_each("sampler", sampler, count)]
        shares_seed = False
    else:
        one = require_sampler(sampler)
        if isinstance(one.seed, list):
            seeds, one = one.seed if seeds is None else seeds, one.replace(seed=None)
        samplers, shares_seed = one.split(count), seeds is None and not by_prompt
    row_seeds = [None] * count if seeds is None else _numbers("seeds", seeds, count)
    if stream is None and by_prompt:
        # The sampler takes as the stream how often it has seen each prompt.
        return samplers, row_seeds, [None] * count
    if stream is None or isinstance(stream, int | np.integer):
        first = int(stream or 0)
        return samplers, row_seeds, [first + (row if shares_seed else 0) for row in range(count)]
    return samplers, row_seeds, _numbers("stream", stream, count)
