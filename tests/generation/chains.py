"""Chains of every kind for a short row, and the plainest loop to hold generations to."""

import numpy as np

import tokensampler as ts

V = 700
PROMPT = [5, 6, 7, 5, 6, 9, 1]


def favour_the_last(tokens, scores):
    return scores + (tokens[-1] + len(tokens)) % 5 * (scores > 0)


CHAINS = {
    "plain": [ts.Temperature(0.9), ts.TopK(50), ts.TopP(0.95)],
    "greedy": [ts.RepetitionPenalty(2), ts.Temperature(0)],
    "bias": [ts.LogitBias({3: 4, 8: -np.inf}), ts.BannedTokens([5]), ts.XTC(0.5, 0.05)],
    "penalties": [ts.RepetitionPenalty(1.3, 6), ts.PresencePenalty(0.5), ts.FrequencyPenalty(0.7)],
    "raising": [ts.FrequencyPenalty(-0.3, 9), ts.RepetitionPenalty(0.9), ts.TopP(0.9)],
    "generated only": [ts.FrequencyPenalty(2, 5, penalize_prompt=False), ts.TopK(4)],
    "normalized": [ts.RepetitionPenalty(1.5, normalized=True), ts.MinP(0.01)],
    "dry": [ts.DRY(2, allowed_length=1, penalize_prompt=False), ts.TopK(5)],
    "n-grams": [ts.NoRepeatNGram(2, 12), ts.NoRepeatNGram(3), ts.NoRepeatNGram(1, 2), ts.TopK(3)],
    "sequences": [ts.BannedSequences([[4], [5, 6], [1, 2], [2, 3, 1], [7, 7]]), ts.TopK(4)],
    "thinking": [ts.MinTokens(4, [2, 3]), ts.ThinkingBudget(3, start=[1], end=[2, 3]), ts.TopK(4)],
    "mirostat": [ts.PresencePenalty(1), ts.Mirostat(3, 0.5)],
    "adaptive": [ts.TopK(40), ts.AdaptiveP(0.2, 0.5)],
    "hook": [ts.PresencePenalty(1), ts.TopK(250), favour_the_last, ts.TopP(0.9)],
}


def model(tokens):
    """Scores that depend on the text, and favour the first ten ids so that those repeat."""
    scores = np.random.default_rng([len(tokens), *tokens[-2:]]).normal(0, 1.5, V)
    scores[:10] += 6
    return scores.astype(np.float32)


def oracle(sampler, length, prompt=PROMPT, masks=None, **keys):
    """The reference's draws, with history, position and state passed by hand."""
    sampler, tokens, draws = sampler.replace(backend="reference"), list(prompt), []
    for position in range(length):
        inputs = {"state": draws[-1].state if draws else None, "mask": masks and masks[position]}
        draws.append(
            sampler.draw(
                model(tokens), position=position, tokens=tokens, logprobs=2, **inputs, **keys
            )
        )
        tokens.append(int(draws[-1].token))
    return draws


def expected(*arguments, **keywords):
    return [int(draw.token) for draw in oracle(*arguments, **keywords)]


def scores_for(generation):
    return model(generation.prompt + generation.tokens)


def run(generation, steps):
    for _ in range(steps):
        generation.step(scores_for(generation))
    return generation.tokens


ALLOWING_2 = {
    "a batch of one": np.array([[4, 0]], np.int32),
    "strided": np.array([4, 1, 0, 1], np.int32)[::2],
    "unsigned": np.array([4], np.uint32),
}


def giving(mask):
    """A constraint whose matcher gives this very mask."""
    constraint = Refusing([])
    constraint.mask = lambda: mask
    return constraint


class Refusing:
    """A constraint and its own matcher. It allows these ids, or is at a dead end for None."""

    finished = False

    def __init__(self, allowed, refused=()):
        self.allowed, self.refused, self.calls = allowed, refused, []

    def matcher(self, prompt):
        return self

    def copy(self):
        return self

    def mask(self):
        if self.allowed is None:
            raise ValueError("dead end")
        return np.array([sum(1 << token for token in self.allowed)], np.int32)

    def append(self, ids):
        if refused := [token for token in ids if token in self.refused]:
            raise ValueError(f"not {refused[0]}")
        self.calls.append(ids)

    def rewind(self, count):
        self.calls.append(count)
