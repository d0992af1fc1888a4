"""A request with each kind of control, and the tokens that it has to get in every loop."""

import mlx.core as mx
import numpy as np

import tokensampler as ts
from tests.support.tiny_models import EOS
from tokensampler.grammar import Grammar

OPENED = list(b"The ferry <hm")  # a prompt that ends inside a thought
MARKERS = "<", ">"
LETTERS = ts.AllowedTokens(list(b"abc"))
LENGTH = 14


class EvenIds:
    """A user's own control: only even ids may follow an odd one."""

    finished = False

    def __init__(self, ids=()):
        self.ids = list(ids)

    def matcher(self, prompt):
        return EvenIds(prompt)

    def mask(self):
        return np.full(9, 0x5555_5555, np.int32) if self.ids[-1] % 2 else None

    def append(self, ids):
        self.ids += ids

    def rewind(self, count):
        del self.ids[len(self.ids) - count :]

    def copy(self):
        return EvenIds(self.ids)


STAGES = {
    "plain": lambda t: [],
    "penalty": lambda t: [ts.PresencePenalty(-4)],
    "MinTokens": lambda t: [ts.LogitBias({EOS: 50}), ts.MinTokens(9, [EOS])],
    "ThinkingBudget": lambda t: [ts.ThinkingBudget(4, start=list(b"<"), end=list(b">"))],
    "Thinking": lambda t: [
        ts.Thinking(t, budget=5, message="ok", sampler=ts.Sampler(top_k=2), markers=MARKERS),
        ts.RepetitionPenalty(3),
    ],
    "BannedPhrases": lambda t: [ts.BannedPhrases(["ab", "CC"], t), LETTERS],
    "RepetitionLimit": lambda t: [ts.RepetitionLimit(3, [EOS], shortest=3), ts.AllowedTokens([97])],
    "a user's own": lambda t: [EvenIds()],
    "grammar": lambda t: [],
    "raise": lambda t: [],
}
WITHOUT_CONTROLS = "plain", "penalty", "MinTokens"


def request(name, tokenizer):
    """The sampler and the grammar."""
    policy = "raise" if name == "raise" else "warn"
    stages = [*STAGES[name](tokenizer), ts.TopK(40)]
    grammar = Grammar.regex("[a-z]{4}-[0-9]{6}", tokenizer) if name == "grammar" else None
    return ts.Sampler(stages=stages, seed=5, on_invalid=policy), grammar


def on_the_cpu(model, sampler, grammar):
    """The tokens of the plainest loop, less the end token."""
    generation = sampler.replace(backend="cpu").start(OPENED, grammar=grammar)
    while generation.position < LENGTH:
        if generation.step(model(mx.array([OPENED + generation.tokens]))[:, -1]).item() == EOS:
            return generation.tokens[:-1]
    return generation.tokens
