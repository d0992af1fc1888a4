"""Cases for grammars, with a tokenizer of bytes that has tokens to mark thinking."""

import functools

import numpy as np

import tokensampler as ts
from tests.released.answers import SECOND
from tests.released.second.generations import rounded
from tests.support.tiny_models import EOS, tiny_tokenizer
from tokensampler.grammar import Grammar

THINK, END_THINK = EOS + 1, EOS + 2
# Each value is bounded, so that a random model soon ends it.
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "pattern": "^[a-z]{2,5}$", "description": "where"},
        "days": {"type": "integer", "minimum": 1, "maximum": 300},
        "units": {"type": "array", "items": {"enum": ["C", "F"]}, "maxItems": 2},
        "hourly": {"type": "boolean"},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
SOURCES = {
    "json_schema": SCHEMA,
    "regex": "[a-f]{3,8}-[0-9]{2}",
    "choice": ["north", "north-east", "south", "été"],
    "lark": 'start: term ("+" term)~1..3\nterm: /[0-9]/ | "(" /[a-z]{2}/ ")"',
}


@functools.cache
def tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def grammar(kind="regex", **options):
    return getattr(Grammar, kind)(SOURCES[kind], tokenizer(), **options)


def scores_at(position):
    """They think at first, in lower-case letters, and the thought's end grows more likely."""
    scores = ((np.arange(END_THINK + 1) * 37 + position * 11) % 101 / 32).astype(np.float32)
    scores[ord("a") : ord("z")] += 8
    scores[[THINK, END_THINK]] = 20 if position == 0 else -20, 2 * position
    return scores


def finish(generation):
    skipped = generation.prompt.count(THINK)
    while not generation.finished and generation.position < 80:
        generation.step(scores_at(skipped + generation.position))
    return [generation.tokens, generation.finished]


def allowed(mask):
    return np.flatnonzero(np.unpackbits(np.array(mask).view(np.uint8), bitorder="little"))


@SECOND.case
def texts():
    sampler = ts.Sampler(top_k=40, presence_penalty=1, seed=7)
    return {
        kind: [finish(sampler.start(grammar=grammar(kind), stream=i)) for i in range(3)]
        for kind in SOURCES
    }


@SECOND.case
def thinking():
    sampler, results = ts.Sampler(seed=7), {}
    markers = {"own": True, "texts": ("<think>", "</think>"), "ids": ([THINK, 97], [END_THINK])}
    for name, given in markers.items():
        made = grammar(thinking=given)
        start, end = made.thinking
        prompts = [1], [1, *start], [1, *start, 98, *end]
        results[name] = [start, end, *(finish(sampler.start(p, grammar=made)) for p in prompts)]
    budget = ts.Sampler(stages=[ts.ThinkingBudget(2, start=[THINK], end=[END_THINK])], seed=7)
    results["budget"] = finish(budget.start(grammar=grammar(thinking=True)))
    return results | {"none": grammar().thinking}


@SECOND.case
def end_tokens():
    made = grammar(end_tokens=[10, EOS])
    texts = [finish(ts.Sampler(seed=seed).start(grammar=made)) for seed in range(3)]
    return [grammar().end_tokens, made.end_tokens, texts]


@SECOND.case
def matcher():
    matcher = grammar("choice").matcher()
    masks = [allowed(matcher.mask())]
    matcher.append(list(b"north"))
    other = matcher.copy()
    other.append([EOS])
    masks += [allowed(matcher.mask()), allowed(other.mask())]
    matcher.rewind(2)
    return [*masks, allowed(matcher.mask()), matcher.finished, other.finished]


@SECOND.case
def in_each_method():
    made, sampler = grammar("json_schema"), ts.Sampler(top_p=0.9, seed=7)
    generation = sampler.start(grammar=made, generated=list(b'{"city": "a'))
    forks = [generation.fork(stream=1), sampler.start(), sampler.start(grammar=grammar())]
    batch = [ts.step(forks, np.stack([scores_at(n)] * 3)) for n in range(1, 5)]
    verified = forks[0].verify(list(b'da"'), np.stack([scores_at(n) for n in range(4)]))
    tokens, _ = finish(generation)
    generation.rewind(4)
    scores = np.stack([scores_at(n) for n in range(len(tokens))])
    scored = sampler.score(scores, tokens, grammar=made)
    scoring = [rounded(scored.logprob), scored.kept, scored.drawn]
    return [batch, verified, tokens, generation.finished, *scoring]


class Rising:
    """A user's own grammar and matcher, with no more than the protocols ask for."""

    def __init__(self, tokens=()):
        self.tokens = list(tokens)

    def matcher(self, prompt):
        return Rising()

    @property
    def finished(self):
        return len(self.tokens) == 5

    def mask(self):
        if not self.tokens:
            return None
        is_allowed = (np.arange(288) - self.tokens[-1] - 1) % 256 < 8
        return np.packbits(is_allowed, bitorder="little").view(np.int32)

    def append(self, ids):
        self.tokens += ids

    def rewind(self, count):
        del self.tokens[len(self.tokens) - count :]

    def copy(self):
        return Rising(self.tokens)


@SECOND.case
def a_users_own():
    generation = ts.Sampler(banned_tokens=[THINK], seed=7).start(grammar=Rising())
    whole = finish(generation)
    generation.rewind(3)
    return [whole, finish(generation.fork(stream=1))]
