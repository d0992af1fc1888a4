"""Cases for the sampler by itself, with seeds of its own and with each framework's."""

import mlx.core as mx
import numpy as np
import torch

import tokensampler as ts
from tests.released.answers import case

SCORES = ((np.arange(900) * 37 % 101).reshape(3, 300) / 16).astype(np.float32)
HISTORY = [30, 60, 19, 30, 60, 49, 30, 60]
MASK = np.array([[0x55555555] * 10, [0x0F0F0F0F] * 10, [-2] * 10], np.int32)
# How to make an array, seed the global generator, and draw from it.
FRAMEWORKS = {
    "numpy": (np.array, np.random.seed, lambda: np.random.randint(0, 2**30, 1)),
    "torch": (torch.tensor, torch.manual_seed, lambda: torch.randint(0, 2**30, (1,))),
    "mlx": (mx.array, mx.random.seed, lambda: mx.random.randint(0, 2**30, (1,))),
}
KEYWORDS = {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "min_p": 0.05}


def in_each_framework(run):
    return {name: run(array) for name, (array, _, _) in FRAMEWORKS.items()}


def after_global_seed(framework, calls):
    """Each call's result, and the framework's next number, which shows how much the call used."""
    _, seed, random = FRAMEWORKS[framework]
    results = {}
    seed(11)
    for name, call in calls.items():
        results[name] = [call(), random()]
    seed(12)
    results["all in a row"] = [[call() for call in calls.values()], random()]
    return results


@case
def calls():
    def run(array):
        one, each = (
            ts.Sampler(**KEYWORDS, seed=7),
            ts.Sampler(temperature=[0, 1, 2], seed=[1, 2, 3]),
        )
        tokens = [one(array(SCORES[0])) for _ in range(6)]
        tokens += [one(array(SCORES)), one(array(SCORES[None]), last=True)]
        one.reset()
        return [*tokens, one(array(SCORES[:1])), *(each(array(SCORES)) for _ in range(3))]

    return in_each_framework(run)


@case
def orders():
    settings = {"temperature": 4, "top_k": 150, "top_p": 0.7, "min_p": 0.5, "typical_p": 0.9}
    settings |= {"repetition_penalty": 1.5, "presence_penalty": -1, "logit_bias": {49: 1}}
    results = {}
    for order in "transformers", "mlx-lm", "llama.cpp", "vllm":
        sampler = ts.Sampler(**settings, order=order, seed=7)
        results[order] = [sampler(SCORES, tokens=HISTORY) for _ in range(8)]
    return results


@case
def from_generation_config():
    config = {"do_sample": True, "temperature": 1.5, "top_p": 0.9}
    sampler = ts.Sampler.from_generation_config(config, seed=7)
    return [sampler(SCORES) for _ in range(4)]


@case
def draws():
    sampler = ts.Sampler(**KEYWORDS, seed=7)
    keys = [{}, {"position": 2**40}, {"position": [5, 6, 7]}, {"seed": 2**64 - 1}]
    keys += [{"seed": [4, 5, 6]}, {"stream": 9}, {"stream": [2, 1, 0]}, {"logprobs": 2}]
    return in_each_framework(lambda array: [sampler.draw(array(SCORES), **k).token for k in keys])


@case
def history_mask_and_memory():
    edits = [ts.RepetitionPenalty(1.5, 6), ts.FrequencyPenalty(0.5), ts.DRY(1), ts.TopK(12)]

    def run(array):
        results = []
        for last in ts.XTC(0.5, 0.05), ts.Mirostat(3, 0.5), ts.AdaptiveP(0.1):
            sampler = ts.Sampler(stages=[*edits, last], seed=7)
            history, state = np.array([HISTORY] * 3), None
            for position in range(6):
                inputs = {"tokens": array(history), "mask": array(MASK)}
                draw = sampler.draw(array(SCORES), position=position, state=state, **inputs)
                results.append([sampler(array(SCORES), **inputs), draw.token])
                history, state = np.column_stack([history, draw.token.tolist()]), draw.state
        return results

    return in_each_framework(run)


@case
def sample_target_and_proposal():
    sampler = ts.Sampler(**KEYWORDS, banned_tokens=[30], seed=7)
    return [
        method(mx.array(SCORES), row_ids=[4, 0, 4], positions=[start, 2, start + 1])
        for method in (sampler.sample_target, sampler.sample_proposal)
        for start in range(3)
    ]


@case
def seeded_categorical():
    return in_each_framework(lambda array: ts.categorical(array(SCORES), num_samples=4, seed=7))


def unseeded(framework):
    scores = FRAMEWORKS[framework][0](SCORES)
    warm, memory = ts.Sampler(**KEYWORDS), ts.Sampler(stages=[ts.Mirostat(3, 0.5)])
    coin, greedy = ts.Sampler(xtc_probability=0.5, xtc_threshold=0.01), ts.Sampler(temperature=0)
    rows = {"row_ids": [0, 0, 0], "positions": [1, 1, 1]}
    calls = {
        "row": lambda: warm(scores[0]),
        "greedy": lambda: greedy(scores[0]),
        "batch": lambda: warm(scores),
        "greedy draw": lambda: greedy.draw(scores).token,
        "top_k=1": lambda: ts.Sampler(top_k=1)(scores),
        "some rows greedy": lambda: ts.Sampler(temperature=[0, 1, 2])(scores),
        "draw": lambda: warm.draw(scores, position=3, logprobs=1).token,
        "seeded": lambda: warm.draw(scores, seed=1).token,
        "history": lambda: ts.Sampler(repetition_penalty=2)(scores, tokens=HISTORY, mask=MASK),
        "memory": lambda: [memory(scores), memory(scores)],
        "coin": lambda: coin(scores),
        "probs": lambda: np.count_nonzero(warm.probs(scores)),
        "probs with a coin": lambda: np.count_nonzero(coin.probs(scores)),
        "explain": lambda: warm.explain(scores[0]).token,
        "sample_target": lambda: warm.sample_target(scores, **rows),
        "sample_proposal": lambda: warm.sample_proposal(scores, **rows),
        "categorical": lambda: ts.categorical(scores),
        "many categorical": lambda: ts.categorical(scores[0], num_samples=4),
    }
    return after_global_seed(framework, calls)


@case
def numpy_seed():
    return unseeded("numpy")


@case
def torch_seed():
    return unseeded("torch")


@case
def mlx_seed():
    return unseeded("mlx")
