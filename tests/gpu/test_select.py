"""Rows and histories aimed at the kernels' own paths."""

import numpy as np
import pytest

import tokensampler as ts
from tests.conformance.harness import Subject, on_host
from tests.gpu import workloads
from tokensampler import backends
from tokensampler.arrays import NUMPY
from tokensampler.backends.request import Request
from tokensampler.engine.chain import Chain
from tokensampler.plan import Want

pytestmark = pytest.mark.slow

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
def test_cuts_around_the_size_of_a_group(gpu, width, count, keep_ties):
    for stages in (
        [ts.TopK(count, keep_ties=keep_ties)],
        [ts.TopP(0.3, min_tokens_to_keep=count, keep_ties=keep_ties), ts.TopK(count - 1)],
        [ts.Temperature(1e30), ts.MinP(0.99, min_tokens_to_keep=count), ts.TopP(0.7)],
    ):
        gpu.check(stages, spread_rows(width), draws=0, wants=[Want(mass=True)])


@pytest.mark.parametrize("seed", range(12))
def test_long_repeats_and_breakers(gpu, seed):
    generator = np.random.default_rng(seed)
    phrase = generator.choice([1, 2, 3, 4096, 4097], generator.integers(1, 40))
    history = np.tile(phrase, 900 // len(phrase))
    history[generator.integers(0, len(history), 3)] = [-1, 9, 2**40]
    breakers = [[], [9], [(9, *phrase[:2]), (9,), tuple(phrase[-3:])]][seed % 3]
    stages = [ts.DRY([1e-30, 0.8], [1.75, 1.0], [2, 300], [None, 700], breakers=breakers)]
    scores = generator.standard_normal((2, 4200), np.float32)
    gpu.check(stages, scores, draws=0, wants=[Want(scores=True)], tokens=history)


def test_the_widest_row(gpu):
    """All its weights are the greatest, so the mass comes within 2^40 of overflow."""
    scores = np.zeros(2**24 - 1, np.float16)
    (plan,) = Chain([ts.TopP(1 - 2**-18)], None).plans
    request, want = Request(scores, NUMPY, seed=3), Want(mass=True)
    found, right = (x.run(plan, request, want) for x in (backends.GPUS[gpu.name], backends.CPU))
    assert (found.token, found.mass, found.cut) == (right.token, right.mass, right.cut)
    assert found.cut > 2**24 - 100


@pytest.mark.parametrize("width", [4097, 70_000, 300_000])
def test_plateaus_in_every_part_of_the_histogram(gpu, width):
    """Ties in the first bin, in a later one and in the last, which lists no tokens."""
    scores = np.zeros((5, width), np.float32)
    scores[1:, 5] = [0.01, 3, 16, 70]
    scores[:, 1::3000] = -np.inf
    for stages in [ts.TopP(0.999)], [ts.TopK(width // 2)], [ts.TopK(200), ts.TopP(0.5)]:
        gpu.check(stages, scores, draws=0, wants=[Want(mass=True)])


@pytest.mark.parametrize("keep_ties", [False, True])
@pytest.mark.parametrize("fewest", [1, 2, 3000, 9000])
def test_xtc_that_drops_many(gpu, fewest, keep_ties):
    scores = spread_rows(9000)[1:]
    options = {"min_tokens_to_keep": fewest, "keep_ties": keep_ties, "special_tokens": [3, 5, 4099]}
    for before in [], [ts.TopK(4000), ts.Temperature(3)]:
        stages = [*before, ts.XTC(1, 1e-5, **options), ts.TopP(0.9)]
        gpu.check(stages, scores, draws=0, wants=[Want(mass=True, weights=True)])


def test_xtc_has_the_references_threshold_to_the_last_bit(gpu):
    """Each pair of thresholds is neighbouring float64s, of which only one lets XTC drop a token."""
    scores = np.random.default_rng(0).normal(0, 2, (60, 40)).astype(np.float32)
    low, high = (np.full(len(scores), x).view(np.int64) for x in (1e-9, 1.0))
    cpu = Subject("cpu", on_host(backends.CPU))

    def drops(subject, bits):
        outcome = subject.run([ts.XTC(1, bits.view(np.float64))], scores, Want(scores=True))
        return np.isinf(outcome.scores).any(axis=-1)

    while (high - low > 1).any():
        middle = low + (high - low) // 2
        low, high = np.where(drops(cpu, middle), (middle, high), (low, middle))
    assert drops(gpu, low).all() and not drops(gpu, high).any()


def test_log_probabilities_are_numpys(gpu):
    generator = np.random.default_rng(0)
    weights = (2 ** generator.uniform(0, 40, 3000)).astype(np.uint64)
    weights[:1000] = 2**40
    others = (2 ** generator.uniform(0, 63.9, 3000)).astype(np.uint64) - np.uint64(1)
    workloads.logprobs(gpu.name, weights, weights + others)
