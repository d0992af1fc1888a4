"""Small calls that between them launch every sampling kernel, and check what it gives."""

import numpy as np

import tokensampler as ts
from tests.conformance.rows import stored_as
from tests.conformance.subjects import on_gpu, to_gpu
from tokensampler import backends
from tokensampler.backends.gpu import sequence
from tokensampler.plan import Want

WIDTH = 4096 + 301  # a whole tile and a part of one
HISTORY = [5, 4100, -1, 9, *[4097, 7, 8] * 100, 4097, 7]


def rows(dtype="float32"):
    """A spread row and one of ties; uint16 stands for bfloat16."""
    scores = np.random.default_rng(0).standard_normal((2, WIDTH), np.float32)
    scores[0, 17], scores[1] = np.nan, np.rint(scores[1])
    return stored_as(dtype, scores)


def cuts(name, dtype="float32"):
    stages = [ts.TopP(0.9), ts.TopK([40, 900]), ts.MinP(0.3, min_tokens_to_keep=5), ts.TopP(0.8)]
    stages.append(ts.XTC(1, [0.03, 1e-3], min_tokens_to_keep=2, special_tokens=[3, 4100]))
    on_gpu(name).check(stages, rows(dtype), draws=0, wants=[Want(mass=True)])


def edits(name, dtype="float32"):
    stages = [
        ts.LogitBias({0: 1.5, WIDTH - 1: 2.0, WIDTH + 5: 1.0}),
        ts.AllowedTokens(range(3, WIDTH - 40)),
        ts.RepetitionPenalty(1.2, window=4),
        ts.FrequencyPenalty(0.1),
        ts.DRY(0.5, breakers=[9, (5, 4100), (5, 6, 7)]),
        ts.MinTokens(9, [7, 4097]),
        ts.ThinkingBudget(1, start=[9], end=[8, 9]),
        ts.Temperature(0.7),
    ]
    mask = np.full(WIDTH // 32 - 1, -3, np.int32)
    wants = [Want(weights=True, scores=True)]
    on_gpu(name).check(stages, rows(dtype)[:1], draws=0, wants=wants, tokens=HISTORY, mask=mask)


def controls(name):
    """One row has a forced end id and nothing else, and the other a token in its other tile."""
    stages = [ts.ThinkingBudget([0, 999], start=[9], end=[4100]), ts.AllowedTokens([5, 4100])]
    stages.append(ts.MinTokens(9, [4100]))
    assert on_gpu(name).run(stages, rows(), tokens=HISTORY).token.tolist() == [4100, 5]


def narrow_rows(name):
    scores = np.float32([[np.inf, 1, np.inf], [-np.inf] * 3, [0, 50, 1]])
    outcome = on_gpu(name).run([ts.TopK(2), ts.TopP(0.5)], scores)
    assert outcome.token.tolist() == [0, 0, 1]


def logprobs(name, weights=(1, 3), masses=(2, 3)):
    reports = np.zeros((len(weights), 8), np.uint64)
    reports[:, 0], reports[:, 1] = masses, weights
    table = to_gpu(name, reports)
    found = sequence.logprobs(backends.GPUS[name].launcher_for(table), table)
    right = np.log(reports[:, 1] / reports[:, 0]).astype(np.float32)
    assert found.tolist() == right.tolist()


def everything(name):
    cuts(name)
    edits(name)
    controls(name)
    narrow_rows(name)
    logprobs(name)
