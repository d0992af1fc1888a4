"""Random walks through all that generations can do, on each back end and on the reference."""

import pickle
import random

import numpy as np
import pytest

import tokensampler as ts
from tests.conformance import subjects
from tests.controls.scripts import THINKER
from tests.controls.vocabularies import END, START
from tests.support.tiny_models import EOS
from tokensampler.grammar import Grammar

SIZE, ROWS, MOVES = len(THINKER), 3, 40
LIKELY = [*b"abcd", START, END]
PROMPTS = [[*b"abc", START], [*b"b", START, *b"ab"], [*b"ca"], []]
GRAMMARS = [None, None, Grammar.regex("[ab]{2,9}c*", THINKER, thinking=True)]


def favour_the_last(tokens, scores):
    return scores + len(tokens) % 3 * (scores > 6)


def kinds(backend):
    inner = ts.Sampler(stages=[ts.PresencePenalty(0.5), ts.TopK(5)])
    phrases, limit = ts.BannedPhrases(["ab", "DcD"], THINKER), ts.RepetitionLimit(3, [EOS])
    chains = [
        [ts.TopK(6)],
        [ts.RepetitionPenalty(1.3, 8), ts.TopK(6)],
        [ts.Thinking(THINKER, budget=4, message="ok"), phrases, limit, ts.TopK(6)],
        [ts.Thinking(THINKER, budget=5, sampler=inner), ts.RepetitionPenalty(1.3, 8), ts.TopK(6)],
        [ts.MinTokens(4, [ord("a")]), ts.ThinkingBudget(3, start=[START], end=[END]), ts.TopK(6)],
        [limit, ts.Mirostat(2, 0.3)],
        [favour_the_last, ts.TopK(6)],
    ]
    return [
        ts.Sampler(stages=stages, backend=backend, on_invalid=policy)
        for stages in chains
        for policy in ("ignore", "raise")
    ]


class Walk:
    """The same seed makes the same moves. None reads a lazy result unless that is the move."""

    def __init__(self, seed, backend, place):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.samplers, self.place = kinds(backend), place
        self.generations = [self.started() for _ in range(ROWS)]

    def started(self):
        choice, seed = self.random.choice, self.random.randrange(99)
        return choice(self.samplers).start(choice(PROMPTS), seed=seed, grammar=choice(GRAMMARS))

    def scores(self, rows):
        scores = self.numbers.normal(size=(rows, SIZE)).astype(np.float32)
        scores[:, LIKELY] += 6
        scores[self.numbers.random(rows) < 0.08, ord("a")] = np.nan
        scores[self.numbers.random(rows) < 0.04] = -np.inf
        return self.place(scores)

    def mask(self):
        allowed = self.numbers.integers(-(2**31), 2**31, -(-SIZE // 32)).astype(np.int32)
        return allowed if self.random.random() < 0.2 else None

    def ids(self):
        return self.random.choices(LIKELY, k=self.random.randrange(1, 4))

    def move(self):
        """Gives a result, which may be lazy."""
        row = self.random.randrange(ROWS)
        one, some = self.generations[row], self.random.sample(self.generations, row + 1)

        def replace(other):
            self.generations[self.random.randrange(ROWS)] = other

        def batch():
            masks, logprobs = [self.mask() for _ in some], self.random.choice([None, 0, 2])
            return ts.draw_batch(some, self.scores(len(some)), mask=masks, logprobs=logprobs)

        def verify():
            draft = self.ids()
            return one.verify(draft, self.scores(len(draft) + 1))

        return self.random.choice([
            *[batch] * 8,
            lambda: ts.step(some, self.scores(len(some))),
            lambda: one.step(self.scores(1), mask=self.mask()),
            lambda: one.draw(self.scores(1), logprobs=1),
            verify,
            lambda: one.append(self.ids()),
            lambda: one.rewind(self.random.randrange(3)),
            lambda: one.follow(self.ids(), start=self.random.randrange(4)),
            lambda: one.follow([], start=self.random.randrange(4)),
            lambda: replace(one.fork(stream=self.random.randrange(2))),
            lambda: replace(pickle.loads(pickle.dumps(one))),
            lambda: replace(self.started()),
            lambda: (one.phase, one.finished, one.looped),
        ])()  # fmt: skip

    def record(self):
        results = []
        for _ in range(MOVES):
            try:
                results.append(self.move())
            except ValueError as error:
                results.append(repr(error))
        return [*map(plain, results), *(generation.tokens for generation in self.generations)]


def plain(result):
    if not isinstance(result, ts.Draw):
        return result.tolist() if hasattr(result, "tolist") else result
    errors = {row: repr(error) for row, error in getattr(result, "errors", {}).items()}
    fields = [plain(x) for x in (result.token, result.logprob, result.top_tokens) if x is not None]
    return errors, [own for row, own in enumerate(zip(*fields, strict=True)) if row not in errors]


def expected(seed):
    return Walk(seed, "reference", np.asarray).record()


def test_the_native_core():
    for seed in range(20):
        assert Walk(seed, "cpu", np.asarray).record() == expected(seed), seed


@pytest.mark.parametrize("name", subjects.GPUS)
def test_a_gpu(name):
    with subjects.start(name):
        for seed in range(20):
            walk = Walk(seed, name, lambda scores: subjects.to_gpu(name, scores))
            assert walk.record() == expected(seed), seed
