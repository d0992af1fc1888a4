"""Cases for Generation, ts.step, verify, score and the new stages, on scores that are given."""

import numpy as np

import tokensampler as ts
from tests.released.answers import SECOND
from tests.released.core import (
    FRAMEWORKS,
    HISTORY,
    KEYWORDS,
    MASK,
    SCORES,
    after_global_seed,
    in_each_framework,
)


def favour_the_next_id(tokens, scores):
    array = FRAMEWORKS[type(scores).__module__.partition(".")[0]][0]
    is_next = np.arange(scores.shape[-1]) == np.array(tokens.tolist())[..., -1:] + 1
    return scores + array(np.float32(5) * is_next)


CHAINS = {
    "cuts": [ts.Temperature(0.7), ts.TopK(50), ts.TopP(0.9)],
    "penalties": [ts.RepetitionPenalty(1.5, 6), ts.FrequencyPenalty(-1), ts.DRY(1), ts.TopK(12)],
    "coin": [ts.XTC(0.5, 0.01)],
    "mirostat": [ts.Mirostat(3, 0.5)],
    "adaptive": [ts.AdaptiveP(0.01, 0.5)],
    "hook": [favour_the_next_id, ts.TopK(20)],
}


def steps(generation, count, array=np.array):
    return [generation.step(array(SCORES[generation.position % 3])) for _ in range(count)]


def rounded(array):
    """To three places, which a machine's rounding does not reach. JSON has no infinity."""
    return np.maximum(np.array(array.tolist(), np.float64), -99).round(3)


def for_each_chain(run):
    return {name: run(ts.Sampler(stages=stages, seed=7)) for name, stages in CHAINS.items()}


@SECOND.case
def stepping():
    return in_each_framework(
        lambda array: for_each_chain(lambda sampler: steps(sampler.start(HISTORY), 8, array))
    )


@SECOND.case
def starts():
    sampler = ts.Sampler(**KEYWORDS, presence_penalty=-2, seed=7)
    keys = [{}, {"seed": 2**64 - 1}, {"stream": 3}, {"generated": [5, 6, 7]}]
    keys += [{"by_prompt": True}] * 2 + [{"by_prompt": True, "seed": 8, "stream": 5}]
    generations = [sampler.start(HISTORY, **each) for each in keys]
    generations += [sampler.start(), sampler.start([1, 2], by_prompt=True)]
    generations.append(sampler.replace(top_k=9).start(HISTORY, by_prompt=True))
    return [[steps(g, 5), g.seed, g.stream, g.position, g.prompt, g.tokens] for g in generations]


@SECOND.case
def append_rewind_and_fork():
    def run(sampler):
        generation = sampler.start(HISTORY)
        steps(generation, 4)
        generation.append([30, 60])
        generation.append(19)
        steps(generation, 3)
        forks = [generation.fork(), generation.fork(stream=1), generation.fork(seed=8)]
        generation.rewind(7)
        return [[steps(each, 4), each.tokens] for each in (generation, *forks)]

    return for_each_chain(run)


@SECOND.case
def reports():
    def run(array):
        generation = ts.Sampler(**KEYWORDS, repetition_penalty=1.5, seed=7).start(HISTORY)
        wanted = {"logprobs": 3, "probs": True, "model_logprob": True}
        draw = generation.draw(array(SCORES[:1]), mask=array(MASK[1]), **wanted)
        floats = draw.logprob, draw.top_logprobs, draw.model_logprob
        return {
            "draw": [draw.token, draw.status, draw.top_tokens, *map(rounded, floats)],
            "can be drawn": np.flatnonzero(draw.probs),
            "explained": generation.explain(array(SCORES[1])).token,
            "masked": generation.step(array(SCORES[2]), mask=array(MASK[0])),
            "tokens": generation.tokens,
        }

    return in_each_framework(run)


@SECOND.case
def batched_steps():
    def run(array):
        samplers = [ts.Sampler(stages=stages, seed=7) for stages in CHAINS.values()]
        generations = [each.start(HISTORY[i:], stream=i) for i, each in enumerate(samplers)]
        scores = np.concatenate([SCORES, SCORES[::-1]])
        masks = [None, None, MASK[0], np.concatenate([MASK, MASK]), [MASK[1], None] * 3]
        tokens = [ts.step(generations, array(scores), mask=mask) for mask in masks]
        tokens.append(ts.step(generations[4:1:-1], array(SCORES)))
        return [tokens, [each.tokens for each in generations]]

    return in_each_framework(run)


@SECOND.case
def verify():
    def run(sampler):
        generation, results = sampler.start(HISTORY), []
        for round_ in range(6):
            scores = SCORES[np.arange(generation.position, generation.position + 4) % 3]
            draft_scores = scores[:3] + np.roll(SCORES, round_ + 1, axis=1) / 4
            drafter = generation.fork()
            draft = [int(drafter.step(row)) for row in draft_scores]
            rejection = {"draft_scores": draft_scores} if round_ % 2 else {}
            results.append([draft, generation.verify(draft, scores, **rejection)])
        return [results, steps(generation, 2)]

    return for_each_chain(run)


@SECOND.case
def score():
    scores = SCORES[np.arange(12).reshape(2, 6) % 3]

    def run(sampler, array):
        tokens = np.array([steps(sampler.start(HISTORY, stream=i), 6) for i in range(2)])
        tokens[0, 4], tokens[1, 4:] = 1, -1  # one that was not drawn, and padding
        inputs = array(scores), array(tokens)
        scored = sampler.score(*inputs, prompt=HISTORY)
        kept = np.array(sampler.kept_mask(*inputs, prompt=HISTORY).tolist())
        has_memory = isinstance(sampler.stages[-1], ts.Mirostat | ts.AdaptiveP)
        key = {"seed": 8, "stream": 4, "position": 0 if has_memory else 3}
        keyed = sampler.score(*inputs, prompt=HISTORY, **key)
        floats = map(rounded, (scored.logprob, scored.model_logprob, scored.entropy))
        return [*floats, scored.kept, scored.drawn, keyed.drawn, kept @ np.arange(300)]

    return in_each_framework(lambda array: for_each_chain(lambda sampler: run(sampler, array)))


NEW_STAGES = {
    "BannedSequences": ts.BannedSequences([[60, 30], [30, 131], [131, 131], [232]]),
    "NoRepeatNGram": ts.NoRepeatNGram(1, 5),
    "MinTokens": ts.MinTokens(4, [30, 131, 232]),
    "ThinkingBudget": ts.ThinkingBudget(3, start=[49], end=[7, 8]),
    "normalized RepetitionPenalty": ts.RepetitionPenalty(1.1, normalized=True),
    "PresencePenalty without the prompt": ts.PresencePenalty(2, penalize_prompt=False),
    "DRY without the prompt": ts.DRY(2, allowed_length=1, penalize_prompt=False),
    "XTC with end tokens": ts.XTC(1, 0.015, end_tokens=[30]),
}


def on_one_row(sampler, count=12):
    """The same scores each time, so that the best tokens would repeat."""
    generation = sampler.start(HISTORY)
    return [generation.step(SCORES[0]) for _ in range(count)]


@SECOND.case
def new_stages():
    chains = {"none": [], **{name: [stage] for name, stage in NEW_STAGES.items()}}
    return {n: on_one_row(ts.Sampler(stages=[*s, ts.TopK(4)], seed=7)) for n, s in chains.items()}


@SECOND.case
def new_keywords():
    settings = {"banned_sequences": [[60, 30], [232]], "no_repeat_ngram_size": 2, "min_tokens": 4}
    settings |= {"end_tokens": [131], "presence_penalty": -1, "penalize_prompt": False}
    settings |= {"xtc_probability": 0.5, "top_k": 30, "temperature": 0.3, "top_p": 0.7, "seed": 7}
    orders = "transformers", "mlx-lm", "llama.cpp", "vllm"
    results = {order: on_one_row(ts.Sampler(**settings, order=order)) for order in orders}
    results["replace"] = on_one_row(ts.Sampler(**settings).replace(top_k=None, top_p=0.2, seed=8))
    rows = ts.Sampler(temperature=[0, 1, 2], seed=[1, 2, 3]).split(3)
    return results | {"split": [on_one_row(each, 4) for each in rows]}


@SECOND.case
def cdfs():
    def run(array):
        cdf = ts.fixed_point_cdf(array(SCORES))
        return {
            "no replacement": ts.categorical(array(SCORES), num_samples=5, seed=7, replace=False),
            "totals": [row[-1] for row in cdf.tolist()],
            "search": ts.categorical_search(cdf, array(np.array([0, 2**31, 2**32 - 1], "uint32"))),
        }

    return in_each_framework(run)


def unseeded(framework):
    array = FRAMEWORKS[framework][0]
    warm, scores = ts.Sampler(**KEYWORDS), array(SCORES)

    def with_forks():
        generation = warm.start()
        forks = [generation.fork(stream=1), generation, generation.fork()]
        return [[steps(each, 2, array), each.seed] for each in forks]

    calls = {
        "fresh_seed": lambda: ts.fresh_seed(scores),
        "steps": lambda: steps(warm.start(), 4, array),
        "greedy": lambda: steps(ts.Sampler(temperature=0).start(), 2, array),
        "seeded": lambda: steps(warm.start(seed=1), 2, array),
        "forks": with_forks,
        "batch": lambda: ts.step([warm.start(), warm.start(seed=1), warm.start()], scores),
        "verify": lambda: warm.start().verify([30, 60], scores),
        "score": lambda: warm.score(scores, [30, 60, 19]).drawn,
    }
    return after_global_seed(framework, calls)


@SECOND.case
def global_seeds():
    return {framework: unseeded(framework) for framework in FRAMEWORKS}
