"""Small calls that between them launch every kernel, and check what it gives."""

import numpy as np

import tokensampler as ts
from tests.categorical.test_metal import search_workload
from tests.conformance.harness import Subject, on_host
from tests.conformance.rows import stored_as
from tokensampler import backends
from tokensampler.plan import Want

METAL = Subject("metal", on_host(backends.METAL))
WIDTH = 4096 + 301  # a whole tile and a part of one
HISTORY = [5, 4100, -1, 9, *[4097, 7, 8] * 100, 4097, 7]


def rows(dtype="float32"):
    """A spread row and one of ties; uint16 stands for bfloat16."""
    scores = np.random.default_rng(0).standard_normal((2, WIDTH), np.float32)
    scores[0, 17], scores[1] = np.nan, np.rint(scores[1])
    return stored_as(dtype, scores)


def cuts(dtype="float32"):
    stages = [ts.TopP(0.9), ts.TopK([40, 900]), ts.MinP(0.3, min_tokens_to_keep=5), ts.TopP(0.8)]
    METAL.check(stages, rows(dtype), draws=0, wants=[Want(mass=True)])


def edits(dtype="float32"):
    stages = [
        ts.LogitBias({0: 1.5, WIDTH - 1: 2.0, WIDTH + 5: 1.0}),
        ts.AllowedTokens(range(3, WIDTH - 40)),
        ts.RepetitionPenalty(1.2, window=4),
        ts.FrequencyPenalty(0.1),
        ts.DRY(0.5, breakers=[9, (5, 4100), (5, 6, 7)]),
        ts.Temperature(0.7),
    ]
    mask = np.full(WIDTH // 32 - 1, -3, np.int32)
    wants = [Want(weights=True, scores=True)]
    METAL.check(stages, rows(dtype)[:1], draws=0, wants=wants, tokens=HISTORY, mask=mask)


def narrow_rows():
    scores = np.float32([[np.inf, 1, np.inf], [-np.inf] * 3, [0, 50, 1]])
    outcome = METAL.run([ts.TopK(2), ts.TopP(0.5)], scores)
    assert outcome.token.tolist() == [0, 0, 1]


def everything():
    cuts()
    edits()
    narrow_rows()
    search_workload()
