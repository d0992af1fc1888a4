"""The objects that the second release pickled, and what a user can see of one."""

import functools

import mlx.core as mx
import numpy as np
import torch

import tokensampler as ts
from tests.released import in_transformers, pickles
from tests.released.core import HISTORY, KEYWORDS, SCORES
from tests.released.second import grammars
from tests.released.second.generations import CHAINS, NEW_STAGES, on_one_row, steps
from tests.released.second.grammars import THINK, allowed, finish, grammar, scores_at
from tests.support.tiny_models import EOS
from tokensampler import hf
from tokensampler.grammar import Grammar
from tokensampler.mlx_lm import make_sampler


def _generations():
    generations = {"without a seed": ts.Sampler(**KEYWORDS).start(HISTORY)}
    for name in "penalties", "mirostat":
        generations[name] = ts.Sampler(stages=CHAINS[name], seed=7).start(HISTORY, stream=2)
        steps(generations[name], 4)
    thinking, sampler = grammar(thinking=True), ts.Sampler(top_k=40, seed=7)
    for name, made, prompt, count in [
        ("a grammar", grammar("json_schema"), [1], 12),
        ("in its thought", thinking, [1], 3),
        ("in a thought that the prompt opened", thinking, [1, THINK], 0),
        ("after its thought", thinking, [1], 11),
    ]:
        generations[name] = sampler.start(prompt, grammar=made)
        for position in range(count):
            generations[name].step(scores_at(position))
    return {f"Generation, {name}": each for name, each in generations.items()}


def _matchers():
    thought = [THINK, 97, grammars.END_THINK]
    objects = {}
    for name, thinking, prompt, tokens in [
        ("in its text", False, [], list(b"abc")),
        ("finished", False, [], [*b"abc-12", EOS]),
        ("before its thought", True, [], []),
        ("in its thought", True, [], thought[:2]),
        ("in a thought that the prompt opened", True, [THINK], [97]),
        ("after its thought", True, [], [*thought, *b"ab"]),
    ]:
        objects[f"Matcher, {name}"] = matcher = grammar(thinking=thinking).matcher(prompt)
        matcher.append(tokens)
    return objects


def _results():
    sampler, inputs = ts.Sampler(**KEYWORDS, seed=7), in_transformers.encode(["A"])
    objects = {
        f"Scored of {name}": sampler.score(array(SCORES), [30, 1, -1])
        for name, array in {"NumPy": np.array, "torch": torch.tensor, "MLX": mx.array}.items()
    }
    options = {"max_new_tokens": 2, "stream": 3, "return_details": True}
    objects["Details"] = hf.generate(in_transformers.model(), sampler, **inputs, **options)[1][0]
    objects["Draw with probs"] = sampler.draw(SCORES[0, :9], probs=True, model_logprob=True)
    objects["Choice"] = sampler.backend_for(SCORES)
    try:
        sampler.replace(on_invalid="raise").draw(SCORES * [[1], [np.nan], [1]])
    except ts.InvalidScoresError as error:
        objects["InvalidScoresError"] = error
    return objects


def used_objects():
    """The first release's objects too, since classes had moved and samplers held more."""
    counting = ts.Sampler(**KEYWORDS, min_tokens=2, end_tokens=[30], order="mlx-lm", seed=7)
    for prompt in HISTORY, HISTORY, [1, 2]:
        counting.start(prompt, by_prompt=True)
    processor = hf.SamplerLogitsProcessor(ts.Sampler(**KEYWORDS, seed=7), by_prompt=True)
    in_transformers.in_own_loop(processor)
    return {
        **pickles.used_objects(),
        **NEW_STAGES,
        **{f"Grammar of a {kind}": grammar(kind) for kind in grammars.SOURCES},
        "Grammar with thinking": grammar("json_schema", thinking=True, end_tokens=[10, EOS]),
        "Grammar with markers of its own": grammar(thinking=([THINK, 97], "</think>")),
        **_generations(),
        **_matchers(),
        **_results(),
        "Sampler with keywords and counts of prompts": counting,
        "Sampler of make_sampler": make_sampler(0.8, 0.9, 0.02, top_k=40, xtc_probability=0.5),
        "SamplerLogitsProcessor by prompt": processor,
    }


def _look_at_generation(generation):
    seen = {name: getattr(generation, name) for name in ("prompt", "tokens", "seed", "stream")}
    np.random.seed(11)
    go_on = functools.partial(steps, count=8) if generation.prompt == HISTORY else finish
    seen["a fork goes on"] = go_on(generation.fork(stream=9))
    generation.rewind(min(generation.position, 2))
    return seen | {"it goes on": go_on(generation)}


def _look_at_matcher(matcher):
    seen = {"finished": matcher.finished, "masks": [allowed(matcher.mask())]}
    matcher.append([EOS if matcher.finished else 97])
    for count in 0, 1:
        matcher.rewind(count)
        seen["masks"].append(allowed(matcher.copy().mask()))
    return seen


def look_at(value):
    """What it holds and the tokens that it goes on to give. This uses it up."""
    if isinstance(value, ts.Generation):
        return _look_at_generation(value)
    if isinstance(value, Grammar):
        text = finish(ts.Sampler(seed=7).start(grammar=value))
        return {"thinking": value.thinking, "end_tokens": value.end_tokens, "text": text}
    if hasattr(value, "rewind"):
        return _look_at_matcher(value)
    if isinstance(value, ts.InvalidScoresError):
        return {"rows": value.rows, "message": str(value)}
    if isinstance(value, ts.Choice | hf.Details | ts.Scored):
        fields = {
            ts.Choice: ["name", "reason"],
            hf.Details: ["seed", "stream", "finished"],
            ts.Scored: ["logprob", "model_logprob", "entropy", "kept", "drawn"],
        }
        return {name: getattr(value, name) for name in fields[type(value)]}
    if isinstance(value, ts.Sampler) and ts.MinTokens in map(type, value.stages):
        streams = [value.start(prompt, by_prompt=True).stream for prompt in (HISTORY, [1, 2], [3])]
        replaced = on_one_row(value.replace(top_k=3))  # only its keywords tell where top-k goes
        return pickles.look_at(value) | {"streams": streams, "with another keyword": replaced}
    return pickles.look_at(value)
