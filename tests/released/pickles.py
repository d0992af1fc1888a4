"""The objects that the release pickled, and all that a user can see of one."""

import dataclasses

import mlx.core as mx
import numpy as np
import torch
import transformers

import tokensampler as ts
from tests.released.core import HISTORY, KEYWORDS, SCORES
from tests.released.in_transformers import in_own_loop, tokenizer
from tokensampler import hf


def used(sampler):
    for _ in range(3):
        sampler(SCORES, tokens=HISTORY)
    return sampler


def used_objects():
    stages = [
        ts.LogitBias({3: 6.5, 30: -np.inf}),
        ts.BannedTokens([22, 30, 90, 194]),
        ts.AllowedTokens(range(20, 32)),
        ts.RepetitionPenalty(0.6, 4),
        ts.PresencePenalty(-3, 2),
        ts.FrequencyPenalty([-1, None, -2], 7),
        ts.DRY(8, 2, 1, 7, breakers=[1, (2, 3)]),
        ts.Temperature([0.5, 1.5, 2]),
        ts.DynamicTemperature(0.2, 0.5, 2),
        ts.TopNSigma(0.5),
        ts.TopK(10, keep_ties=True),
        ts.TopP(0.3, min_tokens_to_keep=2, keep_ties=True),
        ts.MinP(0.5, min_tokens_to_keep=3),
        ts.Typical(0.3, min_tokens_to_keep=2, keep_ties=True),
        ts.Epsilon(0.01, min_tokens_to_keep=2),
        ts.Eta(0.5, min_tokens_to_keep=2),
        ts.TopH(0.4),
        ts.XTC(0.5, 0.01, min_tokens_to_keep=2, keep_ties=True, special_tokens=[30]),
        ts.Mirostat(3, 0.5),
        ts.AdaptiveP(0.01, 0.5),
    ]
    objects = {type(stage).__name__: stage for stage in stages}
    for name, stage in list(objects.items()):
        objects[f"Sampler with {name}"] = used(ts.Sampler(stages=[stage], seed=7))
    options = {
        "seed": [1, 2, 2**64 - 1],
        "vocab_size": 200,
        "backend": "cpu",
        "on_invalid": "raise",
    }
    memory = ts.Sampler(stages=[ts.TopK(3), ts.Mirostat(3)], seed=7, on_invalid="ignore")
    faulty = np.where(np.arange(300) == 5, np.nan, SCORES)
    no_repeats = transformers.NoRepeatNGramLogitsProcessor(2)
    hook = hf.wrap(no_repeats)
    processor = hf.SamplerLogitsProcessor(used(ts.Sampler(**KEYWORDS, seed=7)))
    in_own_loop(processor)
    return objects | {
        "Sampler with options": used(ts.Sampler(**KEYWORDS, **options)),
        "Sampler without a seed": used(ts.Sampler(**KEYWORDS)),
        "Sampler with a hook": used(ts.Sampler(stages=[hook, ts.TopK(4)], seed=7)),
        "Draw": ts.Sampler(seed=7).draw(SCORES),
        "Draw with logprobs": memory.draw(faulty, logprobs=4),
        "Draw of torch": memory.draw(torch.tensor(SCORES), logprobs=1),
        "Draw of MLX": memory.draw(mx.array(SCORES), logprobs=1),
        "Status": ts.Status.NAN | ts.Status.EMPTY,
        "Explanation": memory.explain(faulty[0, :256], tokenizer=tokenizer(), top=3),
        "SamplerLogitsProcessor": processor,
        "wrap": hook,
        "wrap with a prompt": hf.wrap([no_repeats] * 2, prompt=[60, 7, *HISTORY], stateless=True),
    }


def go_on(sampler):
    np.random.seed(11)
    return [sampler(SCORES, tokens=HISTORY) for _ in range(5)]


def look_at(value):
    """Its fields, its repr and the tokens that it goes on to give. This uses it up."""
    seen = {"type": type(value).__name__, "repr": repr(value)}
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            content = seen[f".{field.name}"] = getattr(value, field.name)
            seen[f"dtype of .{field.name}"] = str(getattr(content, "dtype", ""))
    if isinstance(value, ts.Draw):
        seen["repr"] = seen["repr"].partition(", state=")[0]  # new fields may join its end
    elif isinstance(value, ts.Status):
        seen |= {"repr": None, "value": int(value)}  # Python's versions print flags differently
    elif isinstance(value, ts.Explanation):
        seen["names"] = [value.stages[0]._fields, value.candidates[0]._fields]
    elif isinstance(value, ts.Sampler):
        seen |= {"seed": value.seed, "position": value.position}
        seen |= {"stages": list(map(repr, value.stages)), "tokens": go_on(value)}
    elif isinstance(value, hf.SamplerLogitsProcessor):
        seen["tokens"] = in_own_loop(value)
    else:  # a stage or a hook
        seen["tokens"] = go_on(ts.Sampler(stages=[value], seed=7))
        if callable(value):
            seen["banned"] = np.flatnonzero(np.isinf(value(np.array(HISTORY), SCORES[0])))
            del seen["type"]  # its class is not public
    return seen
