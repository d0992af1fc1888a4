"""However a generation came by its text, it goes on as one that was taken straight there.

Random requests are drawn in batches, fail, go back, and are forked and pickled. The model of each
is the list of its tokens with the scores that they were drawn from.
"""

import contextlib
import pickle
import random

import numpy as np
import pytest

import tokensampler as ts
from tests.conformance import subjects
from tests.controls.vocabularies import Pieces

PIECES = ["<think>", "</think>", "a", "b", "c", "ab", " ", "d", "e", "."]
TOKENIZER, V = Pieces(PIECES), len(PIECES)
FIELDS = "token", "status", "logprob", "top_tokens", "top_logprobs", "model_logprob"

pytestmark = pytest.mark.filterwarnings("ignore::tokensampler.InvalidScoresWarning")


class NotTwice:
    """A constraint and its matcher: no id from 7 on may follow itself."""

    finished = False

    def __init__(self, ids=(0,)):
        self.ids = list(ids)

    def matcher(self, prompt):
        return NotTwice()

    def mask(self):
        return np.array([~((self.ids[-1] >= 7) << self.ids[-1])], np.int32)

    def append(self, ids):
        if any(a == b >= 7 for a, b in zip(self.ids[-1:] + ids, ids, strict=False)):
            raise ValueError("twice")
        self.ids += ids

    def rewind(self, count):
        del self.ids[len(self.ids) - count :]

    def copy(self):
        return NotTwice(self.ids)


def by_length(tokens, scores):
    return scores * (1 + len(tokens) % 3)


def some_of(rng, *chances):
    return [stage for chance, stage in chances if rng.random() < chance]


def random_chain(rng):
    return some_of(
        rng,
        (0.3, ts.RepetitionPenalty(1.5, 4)),
        (0.3, ts.FrequencyPenalty(0.5, penalize_prompt=False)),
        (0.2, ts.MinTokens(4, [9])),
        (0.2, ts.ThinkingBudget(3, start=[0], end=[1])),
        (0.15, by_length),
        (1, ts.TopK(6)),
        (0.25, ts.Mirostat(2, 0.3)),
    )


def random_sampler(rng):
    inner = rng.choice([None, ts.Sampler(stages=random_chain(rng))])
    budget = rng.choice([None, 2, 4])
    controls = some_of(
        rng,
        (0.3, ts.BannedPhrases(["abc", "dd"], TOKENIZER)),
        (0.3, ts.RepetitionLimit(2, [9])),
        (0.2, NotTwice()),
        (0.7, ts.Thinking(TOKENIZER, budget=budget, message="d", markers=(0, 1), sampler=inner)),
    )
    policy = rng.choice(["warn", "raise", "ignore"])
    return ts.Sampler(stages=controls + random_chain(rng), seed=0, on_invalid=policy)


class Modelled:
    """`steps` holds each token, with its scores and mask if it was drawn."""

    def __init__(self, rng, backend):
        sampler = random_sampler(rng)
        self.on_cpu = sampler.replace(backend="cpu")
        self.start = {
            "prompt": rng.choice([[2, 0], [3], [], [2, 0, 3]]),
            "grammar": rng.choice([None, None, NotTwice()]),
            "stream": rng.randrange(99),
        }
        self.generation, self.steps = sampler.replace(backend=backend).start(**self.start), []

    def straight(self, steps):
        generation = self.on_cpu.start(**self.start)
        for token, scores, mask in steps:
            if scores is None:
                generation.append(token)
            else:
                assert generation.step(scores, mask=mask) == token
        return generation

    def next_draw(self, scores, mask, logprobs):
        """None if it fails."""
        generation = self.straight(self.steps)
        with contextlib.suppress(ts.InvalidScoresError):
            return generation.draw(scores, mask=mask, logprobs=logprobs, model_logprob=True)


class World:
    def __init__(self, seed, backend):
        self.rng, self.noise = random.Random(seed), np.random.default_rng(seed)
        self.requests = [Modelled(self.rng, backend) for _ in range(3)]
        self.place = np.array if backend == "cpu" else lambda x: subjects.to_gpu(backend, x)
        self.unread = []  # each result of draw_batch, with what its rows should be

    def scores(self, rows):
        return self.noise.normal(size=(rows, V)).astype(np.float32)

    def batch(self, _):
        rng = self.rng
        some, logprobs = rng.sample(self.requests, rng.randint(1, 3)), rng.choice([None, 0, 2])
        scores, generations = self.scores(len(some)), [x.generation for x in some]
        scores[self.noise.random(len(some)) < 0.1, 3] = np.nan
        masks = [rng.choice([None] * 9 + [np.int32([0]), np.int32([~2])]) for _ in some]
        rows = list(zip(some, scores, masks, strict=True))
        draws = [x.next_draw(row, mask, logprobs) for x, row, mask in rows]
        if rng.random() < 0.8:
            reports = {"logprobs": logprobs, "model_logprob": True}
            result = ts.draw_batch(generations, self.place(scores), mask=masks, **reports)
            self.unread.append((result, draws))
        elif None in draws:
            with pytest.raises(ts.InvalidScoresError):
                ts.step(generations, self.place(scores), mask=masks)
            return
        else:
            ts.step(generations, self.place(scores), mask=masks)
        for (request, row, mask), draw in zip(rows, draws, strict=True):
            request.steps += [(int(draw.token), row, mask)] if draw else []

    def follow(self, request):
        rng, old = self.rng, [token for token, _, _ in request.steps]
        same = rng.randint(max(len(old) - 3, 0), len(old))
        ids, start = old[:same] + rng.choices(range(V), k=rng.randrange(3)), rng.randint(0, same)
        while same < min(len(ids), len(old)) and ids[same] == old[same]:
            same += 1
        steps = request.steps[:same] + [(token, None, None) for token in ids[same:]]
        try:
            request.straight(steps)
        except ValueError:
            with pytest.raises(ValueError, match="twice"):
                request.generation.follow(ids[start:], start=start)
        else:
            given = rng.choice([ids[start:], self.place(np.int32(ids[start:]))])
            request.generation.follow(given, start=start)
            request.steps = steps

    def rewind(self, request):
        count = self.rng.randint(0, min(len(request.steps), 3))
        request.generation.rewind(count)
        del request.steps[len(request.steps) - count :]

    def copy(self, request):
        generation = request.generation
        is_forked = self.rng.random() < 0.5
        request.generation = (
            generation.fork() if is_forked else pickle.loads(pickle.dumps(generation))
        )

    def verify(self, request):
        scores, straight = self.scores(3), request.straight(request.steps)
        tokens = [int(straight.step(row)) for row in scores]
        accepted = self.rng.randrange(3)
        draft = [(token + (i == accepted)) % V for i, token in enumerate(tokens[:2])]
        assert request.generation.verify(draft, self.place(scores)) == tokens[: accepted + 1]
        request.steps += [(tokens[i], scores[i], None) for i in range(accepted + 1)]

    def look(self, request):
        found, right = request.generation, request.straight(request.steps)
        assert (found.tokens, found.phase, found.looped) == (
            right.tokens,
            right.phase,
            right.looped,
        )

    def run(self):
        moves = [*[self.batch] * 5, self.follow, self.rewind, self.copy, self.verify, self.look]
        for move in self.rng.choices(moves, k=25):
            move(self.rng.choice(self.requests))
        for result, draws in self.rng.sample(self.unread, len(self.unread)):
            assert list(result.errors) == [row for row, draw in enumerate(draws) if not draw]
            for row, draw in enumerate(draws):
                for name in FIELDS:
                    if (right := getattr(draw, name, None)) is not None:
                        assert getattr(result, name).tolist()[row] == right.tolist()
        for request in self.requests:
            self.look(request)


def test_on_the_cpu():
    for seed in range(20):
        World(seed, "cpu").run()


@pytest.mark.slow
@pytest.mark.parametrize("name", subjects.GPUS)
def test_with_lazy_tokens(name):
    with subjects.start(name):
        for seed in range(20):
            World(seed, name).run()
