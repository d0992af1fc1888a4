"""Cases for tokensampler.mlx_lm."""

import functools

import mlx.core as mx
import mlx_lm

import tokensampler as ts
from tests.released.answers import case
from tests.released.core import KEYWORDS, SCORES, after_global_seed
from tests.support.tiny_models import tiny_llama, tiny_mlx_lm
from tokensampler.mlx_lm import batch_generate, generation_kwargs, make_sampler

PROMPT = list(b"The ferry left the harbour")
PROMPTS = [PROMPT, "A soup", list(b"abcabcab")]
PENALTIES = [ts.RepetitionPenalty(3), ts.FrequencyPenalty(-1), ts.DRY(1, allowed_length=1)]
lm = functools.cache(tiny_mlx_lm)


def drafting():
    draft = tiny_llama()
    draft.lm_head.weight += 0.3 * tiny_llama(seed=1).lm_head.weight
    return {"draft_model": draft, "num_draft_tokens": 3}


def favour_history(tokens, scores):
    ids = mx.arange(scores.shape[-1])
    return scores + 4.0 * (ids == tokens[0]) + 4.0 * (ids == (tokens[-1] + tokens.size) % 256)


def stream(length=12, **kwargs):
    return [r.token for r in mlx_lm.stream_generate(*lm(), PROMPT, max_tokens=length, **kwargs)]


def batch(sampler, length=10, **kwargs):
    options = {"max_tokens": length, "return_token_ids": True}
    return batch_generate(*lm(), PROMPTS, sampler, **options, **kwargs).token_ids


@case
def plain_sampler():
    sampler = ts.Sampler(**KEYWORDS, seed=7)
    return [stream(sampler=sampler), stream(sampler=sampler), sampler.position]


@case
def preset():
    scores = mx.array(SCORES)
    cuts = make_sampler(0.8, top_p=0.9, min_p=0.02, top_k=40)
    coin = make_sampler(1.0, xtc_probability=0.5, xtc_threshold=0.01, xtc_special_tokens=[30])
    calls = {
        "cuts": lambda: [cuts(scores[:1]), cuts(scores)],
        "greedy": lambda: make_sampler()(scores),
        "coin": lambda: coin(scores),
        "in a loop": lambda: stream(6, sampler=cuts),
        "greedy in a loop": lambda: stream(3, sampler=make_sampler()),
    }
    return after_global_seed("mlx", calls)


@case
def pair():
    sampler = ts.Sampler(**KEYWORDS, seed=7)
    return {
        "plain": stream(**generation_kwargs(sampler)),
        "seed": stream(**generation_kwargs(sampler, seed=8)),
        "draft": stream(**generation_kwargs(sampler), **drafting()),
        "processor": stream(**generation_kwargs(sampler, logits_processors=[favour_history])),
    }


@case
def pair_with_history_or_memory():
    chains = {
        "hook": [ts.TopK(250), favour_history, ts.TopP(0.9)],
        "memory": [ts.Mirostat(3, 0.5)],
        "penalty": PENALTIES,
    }
    results = {}
    for name, stages in chains.items():
        sampler = ts.Sampler(stages=stages, seed=7)
        results[name] = stream(**generation_kwargs(sampler))
        results[f"{name}, draft"] = stream(
            **generation_kwargs(sampler, prompt=PROMPT), **drafting()
        )
    return results


@case
def batches():
    return {
        "seeds": batch(ts.Sampler(**KEYWORDS), seeds=[1, 2, 3]),
        "the sampler's seeds": batch(ts.Sampler(stages=PENALTIES, seed=[1, 2, 3])),
        "one seed": batch(ts.Sampler(**KEYWORDS, seed=7)),
        "per row": batch(ts.Sampler(temperature=[0, 1, 2], top_k=[None, 5, 50], seed=7)),
        "hook and memory": batch(ts.Sampler(stages=[favour_history, ts.Mirostat(3, 0.5)], seed=7)),
    }


@case
def global_seed():
    lm()
    warm, greedy, draft = ts.Sampler(**KEYWORDS), ts.Sampler(temperature=0), drafting()

    def random_before_the_first_token():
        kwargs = generation_kwargs(warm)
        return [mx.random.randint(0, 2**30), stream(5, **kwargs)]

    calls = {
        "pair": lambda: stream(5, **generation_kwargs(warm)),
        "greedy pair": lambda: stream(3, **generation_kwargs(greedy)),
        "seeded pair": lambda: stream(3, **generation_kwargs(warm, seed=1)),
        "pair made early": random_before_the_first_token,
        "draft": lambda: stream(5, **generation_kwargs(warm), **draft),
        "batch": lambda: batch(warm, 4),
        "greedy batch": lambda: batch(greedy, 2),
        "seeded batch": lambda: batch(warm, 2, seeds=[1, 2, 3]),
    }
    return after_global_seed("mlx", calls)
