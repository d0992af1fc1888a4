"""Rows and histories aimed at the kernels' own paths."""

import numpy as np
import pytest

import tokensampler as ts
from tests.metal.workloads import METAL
from tokensampler import backends
from tokensampler.arrays import NUMPY
from tokensampler.backends.request import Request
from tokensampler.engine.chain import Chain
from tokensampler.plan import Want

pytestmark = pytest.mark.usefixtures("gpu")

LOWEST = np.finfo(np.float32).min


def spread_rows(width):
    """Rows that take many rounds to select from: every magnitude, or neighbours with long ties."""
    generator = np.random.default_rng(width)
    any_bits = generator.integers(0, 2**32, width, np.uint32).view(np.float32)
    neighbours = (0xC1200000 + generator.integers(0, 5, width)).astype(np.uint32).view(np.float32)
    on_bin_edges = -0.25 * generator.integers(0, 300, width)
    rows = [
        np.where(np.isfinite(any_bits), any_bits, 0),
        neighbours,
        on_bin_edges,
        np.where(np.arange(width) == 5, -LOWEST, LOWEST + 2.0**104 * (np.arange(width) % 3)),
        np.where(np.arange(width) % 256 == 3, 9, 0) + neighbours,  # one lane has all the best
    ]
    return np.array(rows, np.float32)


@pytest.mark.parametrize("width", [256, 257, 9000])
@pytest.mark.parametrize("count", [2, 255, 256, 257, 3000])
@pytest.mark.parametrize("keep_ties", [False, True])
def test_cuts_around_the_size_of_a_group(width, count, keep_ties):
    for stages in (
        [ts.TopK(count, keep_ties=keep_ties)],
        [ts.TopP(0.3, min_tokens_to_keep=count, keep_ties=keep_ties), ts.TopK(count - 1)],
        [ts.Temperature(1e30), ts.MinP(0.99, min_tokens_to_keep=count), ts.TopP(0.7)],
    ):
        METAL.check(stages, spread_rows(width), draws=0, wants=[Want(mass=True)])


@pytest.mark.parametrize("seed", range(12))
def test_long_repeats_and_breakers(seed):
    generator = np.random.default_rng(seed)
    phrase = generator.choice([1, 2, 3, 4096, 4097], generator.integers(1, 40))
    history = np.tile(phrase, 900 // len(phrase))
    history[generator.integers(0, len(history), 3)] = [-1, 9, 2**40]
    breakers = [[], [9], [(9, *phrase[:2]), (9,), tuple(phrase[-3:])]][seed % 3]
    stages = [ts.DRY([1e-30, 0.8], [1.75, 1.0], [2, 300], [None, 700], breakers=breakers)]
    scores = generator.standard_normal((2, 4200), np.float32)
    METAL.check(stages, scores, draws=0, wants=[Want(scores=True)], tokens=history)


def test_the_widest_row():
    """All its weights are the greatest, so the mass comes within 2^40 of overflow."""
    scores = np.zeros(2**24 - 1, np.float16)
    (plan,) = Chain([ts.TopP(1 - 2**-18)], None).plans
    request, want = Request(scores, NUMPY, seed=3), Want(mass=True)
    found, right = (x.run(plan, request, want) for x in (backends.METAL, backends.CPU))
    assert (found.token, found.mass, found.cut) == (right.token, right.mass, right.cut)
    assert found.cut > 2**24 - 100
