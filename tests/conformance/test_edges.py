"""Draws and cuts that are too close for any bound or estimate to call."""

import functools

import numpy as np
import pytest

import tokensampler as ts
from tests.conformance import aim, rows, subjects
from tests.conformance.harness import TOKEN_ONLY
from tokensampler.plan import Want
from tokensampler.reference import arithmetic
from tokensampler.reference.philox import Key

pytestmark = pytest.mark.slow

UNITS = [-3, -2, -1, 0, 1, 2]
SHARES = [sign * 10.0**-n for n in (3, 4, 5, 6, 7, 9) for sign in (-1, 1)]
LAZY_WANTS = [TOKEN_ONLY, Want(mass=True)]


def row_of(kind, size, dtype="float32"):
    scores = rows.make([kind], size)[0]
    scores[77::700] = -np.inf  # room to add mass, where no token is light
    return rows.stored_as(dtype, scores - scores.max())


@functools.cache
def close_calls(kind, size, dtype, temperature, bit):
    """A fork, and rows on both sides of it."""
    fork = aim.Fork(row_of(kind, size, dtype), temperature, bit)
    targets = UNITS + [round(share * fork.mass) for share in SHARES]
    return fork, np.stack([fork.row_with(margin) for margin in targets])


@pytest.mark.parametrize(
    ("kind", "size", "dtype", "temperature", "bit"),
    [
        *[("flat", 64, "float32", 1, bit) for bit in (5, 3)],
        *[("flat", 1000, "float32", 0.7, bit) for bit in (9, 8, 7, 6, 4)],
        *[("flat", 70_000, "float32", 1, bit) for bit in (16, 15, 12, 10, 7, 5)],
        *[("peaked", 70_000, "float32", 1.5, bit) for bit in (16, 14, 11, 8, 7, 6, 3)],
        *[("peaked", 30_000, "float32", 0.8, bit) for bit in (14, 13)],
        *[("peaked", 30_000, "bfloat16", 1.5, bit) for bit in (14, 10, 7)],
        *[("flat", 30_000, "float16", 1, bit) for bit in (13, 7)],
        *[("equal", 20_000, "float32", 1, bit) for bit in (14, 9, 7)],
        *[("one_a_block", 20_000, "float32", 1, bit) for bit in (14, 10, 7)],
        *[("one_full_block", 20_000, "float32", 1, bit) for bit in (14, 12)],
        *[("ascending", 20_000, "float32", 1, bit) for bit in (14, 11, 6)],
    ],
)
def test_a_word_within_units_of_the_fork(backend, kind, size, dtype, temperature, bit):
    fork, scores = close_calls(kind, size, dtype, temperature, bit)
    keys, stages = fork.key._asdict(), [ts.Temperature(temperature)]
    backend.check(stages, scores, wants=LAZY_WANTS, draws=0, **keys)
    tokens = backend.run(stages, scores[[UNITS.index(-1), UNITS.index(0)]], **keys).token
    assert ((tokens - fork.start) >> bit).tolist() == [0, 1]


def test_close_calls_between_two_plateaus(backend):
    """Among equal scores an estimate's errors add up, so try levels all through one octave."""
    count, size = 192, 512
    rng = np.random.default_rng(0)
    shares = np.array([Key(aim.SEED, stream, 0).word(8) / 2**64 for stream in range(4 * count)])
    streams = np.flatnonzero(np.abs(shares - 0.5) < 0.3)[:count]
    misses = rng.choice([-1, 1], count) * 10 ** rng.uniform(-6, -3.7, count)
    weights = np.empty((count, size))
    weights[:, :256] = 2 ** rng.uniform(-4, -3, (count, 1))
    weights[:, 0] = 1
    right = weights[:, :256].sum(axis=1) * (1 / shares[streams] - 1) * (1 + misses)
    weights[:, 256:] = right[:, None] / 256
    keys = {"seed": aim.SEED, "stream": streams}
    tokens = backend.run([], rows.log_of(weights), **keys).token
    assert (tokens >= 256).tolist() == (misses > 0).tolist()


def test_a_block_whose_other_weights_exceed_that_of_its_maximum(backend):
    """The polynomial is not monotone, so 128 times the maximum's weight is no upper bound."""
    scale = arithmetic.scale_of(1)
    falling = score_of(arithmetic.rank_key(np.float32(-0.3)) - np.arange(4096, dtype=np.int32))
    weights = arithmetic.weights(arithmetic.exponents(falling, np.float32(0), scale)).tolist()
    rise = next(i for i in range(len(weights)) if weights[i + 1] > weights[i])
    right = weights[rise] + 127 * weights[rise + 1]

    def left_at_the_fork(stream):
        share = Key(aim.SEED, stream, 0).word(8) / 2**64
        return right * share / (1 - share) / arithmetic.TOP_WEIGHT

    # The left half has one token in each block, so its first lower bound is its mass.
    stream = next(n for n in range(10**5) if 1.001 < left_at_the_fork(n) < 1.05)
    misses = np.array([-4e-8, -2e-8, 2e-8, 4e-8])
    scores = np.full((len(misses), 384), -np.inf, np.float32)
    scores[:, 0], scores[:, 128] = 0, np.log(left_at_the_fork(stream) * (1 + misses) - 1)
    scores[:, 256], scores[:, 257:] = falling[rise], falling[rise + 1]
    tokens = backend.run([], scores, seed=aim.SEED, stream=stream).token
    assert (tokens >= 256).tolist() == (misses < 0).tolist()


@pytest.mark.parametrize("head", [1, 30])
def test_top_p_on_an_edge_above_a_plateau(backend, head):
    """The same for an estimate of the total."""
    count, rng = 48, np.random.default_rng(head)
    weights = np.empty((count, 3000))
    weights[:] = head * 2 ** rng.uniform(-13, -12, (count, 1))
    weights[:, : 97 * (head + 1) : 97] = np.linspace(1, 0.5, head + 1)
    misses = rng.choice([-1, 1], count) * 10 ** rng.uniform(-5.7, -4.3, count)
    p = weights[:, : 97 * head : 97].sum(axis=1) / weights.sum(axis=1) * (1 + misses)
    outcome = backend.run([ts.TopP(p)], rows.log_of(weights), Want(mass=True))
    assert outcome.cut.tolist() == (97 * (head - (misses < 0))).tolist()


@functools.cache
def top_p_between_levels(phase, level):
    """Three levels in turn, and values of p about the one at which the cut steps below `level`."""
    scores = np.roll(np.resize(np.float32([0, -1, -2]), 3 * 2048), phase)
    weights = aim.weights_of([], scores)
    total, above = int(weights.sum()), int(weights[scores >= level].sum())

    def stays(bits):
        return arithmetic.mulhi(arithmetic.share_word(bits.view(np.float64)), total) < above

    edge = aim.bisect(lambda bits: stays(np.int64(bits)), *np.array([0.5, 1]).view("i8").tolist())
    edge = np.array(edge).view(np.float64)
    return scores, [*edge, edge[0] - 0.05, edge[1] + 0.05]


@pytest.mark.parametrize("level", [0, -1])
@pytest.mark.parametrize("phase", range(3))
def test_top_p_just_outside_a_guessed_band(backend, phase, level):
    """A sample of every third score sees one level, and the cut lies above, on or below that."""
    scores, p = top_p_between_levels(phase, level)
    batch = np.broadcast_to(scores, (len(p), len(scores)))
    cuts = backend.run([ts.TopP(p)], batch, Want(mass=True)).cut
    assert scores[cuts].tolist() == [level, level - 1] * 2
    assert cuts[0] >= len(scores) - 3 and cuts[1] < 3


def long_tailed(exponent, step=2.0**-30):
    """Zipf's law in a random order, with depths rounded to steps of so many bits."""
    depths = exponent * np.log2(np.random.default_rng(0).permutation(6000) + 1)
    return rows.log_of(2 ** -(np.round(depths / step) * step))


@pytest.mark.parametrize("exponent", [1.1, 1.35, 1.45], ids=["band", "head", "tail"])
@pytest.mark.parametrize("variant", ["plain", "bfloat16", "then_hot", "then_cold", "deferred"])
def test_top_p_drawn_from_rough_sums(backend, exponent, variant):
    scores = rows.stored_as(variant if variant == "bfloat16" else "float32", long_tailed(exponent))
    after = {"then_hot": [ts.Temperature(2)], "then_cold": [ts.Temperature(0.6)]}.get(variant, [])
    stages, inputs = [ts.TopP(0.9, keep_ties=variant == "bfloat16"), *after], {}
    if variant == "deferred":
        stages.insert(0, ts.PresencePenalty(1))
        inputs = {"tokens": list(range(0, 6000, 3)), "mask": rows.bitmask(np.arange(6000) % 7 > 0)}
    backend.check(stages, scores, wants=[TOKEN_ONLY], draws=400, **inputs)


@pytest.mark.parametrize("temperature", [1, 1.25])
@pytest.mark.parametrize("top", [0, 4096])
def test_top_p_whose_tail_only_just_turns_a_fork(backend, top, temperature):
    """One half has the top token, and the other a plateau of which top-p drops 64 tokens."""
    shares = np.array([Key(aim.SEED, stream, 0).word(12) / 2**64 for stream in range(1000)])
    odds = shares / (1 - shares) if top else (1 - shares) / shares  # of the plateau, at the fork
    streams = np.flatnonzero((odds > 0.01) & (odds < 0.1))[:48]
    misses = np.resize([-0.02, -0.002, 0.002, 0.002], len(streams))
    levels = (odds[streams] * (1 + misses) / (4096 - 64)) ** temperature
    weights = np.zeros((len(streams), 8192))
    weights[:, top : top + 4096 : 128] = levels[:, None] / 2  # so that no block is negligible
    weights[:, 4096 - top :][:, :4096], weights[:, top] = levels[:, None], 1
    dropped = (64 + 31 / 2) * levels
    stages = [ts.TopP(1 - dropped / weights.sum(axis=1)), ts.Temperature(temperature)]
    tokens = backend.run(stages, rows.log_of(weights), seed=aim.SEED, stream=streams).token
    assert len(streams) == 48 and (tokens == top).tolist() == (misses < 0).tolist()


@functools.cache
def top_p_beside_a_step(exponent, step, miss):
    """A p that drops 1 + miss times the mass below a step, and positions that show the miss."""
    scores = long_tailed(exponent, step)
    weights = aim.weights_of([], scores)
    shares = [weights[scores < level].sum() / weights.sum() for level in np.unique(scores)]
    dropped = min(shares, key=lambda share: abs(share - 0.12))
    p = 1 - dropped * (1 + miss)
    sides = (aim.weights_of([ts.TopP(x)], scores) for x in (p, 1 - dropped))
    return scores, p, aim.telling_positions(*sides)[:24]


@pytest.mark.parametrize("miss", [-0.01, 0.01])
@pytest.mark.parametrize("step", [0.25, 0.33, 0.4, 0.5, 1])
@pytest.mark.parametrize("exponent", [1.1, 1.35], ids=["band", "head"])
def test_top_p_nearer_to_a_step_than_rough_sums_can_tell(backend, exponent, step, miss):
    scores, p, positions = top_p_beside_a_step(exponent, step, miss)
    assert len(positions), "no position shows the cut in its token"
    batch = np.broadcast_to(scores, (len(positions), len(scores)))
    keys = {"seed": aim.SEED, "stream": 0, "position": positions}
    backend.check([ts.TopP(p)], batch, wants=[TOKEN_ONLY], draws=0, **keys)


def test_typical_reaches_as_far_below_the_mean_as_the_top_lies_above(backend):
    """Tokens near the mean and the top one hold enough mass, but deep ones come before the top."""
    depths = np.repeat([0, 10, 13], [1, 2000, 100])
    assert backend.kept([ts.Typical(0.9)], rows.log_of(2.0**-depths)) == list(range(len(depths)))


CHAINS = {
    "temperature": [ts.Temperature(0.9)],
    "top_p": [ts.TopP(0.95)],
    "min_p": [ts.MinP(1e-4)],
    "top_k": [ts.TopK(1000)],
    "all_three": [ts.TopK(2000), ts.TopP(0.99), ts.MinP(1e-5), ts.Temperature(1.2)],
    "edited": [ts.LogitBias(dict.fromkeys(range(0, 5000, 97), 2.0)), ts.TopP(0.999)],
}


@functools.cache
def tipped_rows(chain, kind, bit):
    """Rows in which the half that holds the token is lowered until the token just leaves it."""
    scores = rows.make([kind], 5000)[0] / np.float32(2 if kind == "peaked" else 1)
    step = 2.0**-24

    def half_drawn(row):
        return subjects.REFERENCE.run(CHAINS[chain], row, seed=bit).token >> bit

    half = half_drawn(scores)
    inside = np.arange(len(scores)) >> bit == half

    def lowered(steps):
        return (scores - inside * steps * step).astype(np.float32)

    stays, leaves = aim.bisect(lambda steps: half_drawn(lowered(steps)) == half, 0, 2**29)
    offsets = [0, 16, 200, 2000, 20_000]
    return np.stack([lowered(steps) for n in offsets for steps in (stays - n, leaves + n)])


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("kind", ["peaked", "flat"])
@pytest.mark.parametrize("bit", [12, 9, 7, 1, 0])
def test_a_draw_about_to_tip_after_cuts(backend, chain, kind, bit):
    scores = tipped_rows(chain, kind, bit)
    backend.check(CHAINS[chain], scores, seed=bit, stream=0, wants=[TOKEN_ONLY], draws=0)


CUTS = {
    "top_p": lambda p: [ts.TopP(p)],
    "hot_top_p": lambda p: [ts.Temperature(1.5), ts.TopP(p)],
    "top_p_then_hot": lambda p: [ts.TopP(p), ts.Temperature(3)],
    "top_p_then_top_k": lambda p: [ts.TopP(p), ts.TopK(50), ts.Temperature(2)],
    "top_k_then_top_p": lambda p: [ts.TopK(400), ts.TopP(p)],
    "min_p_then_top_p": lambda p: [ts.MinP(0.01), ts.TopP(p)],
    "top_p_with_ties": lambda p: [ts.TopP(p, keep_ties=True)],
    "min_p": lambda p: [ts.Temperature(0.7), ts.MinP(p)],
    "epsilon": lambda e: [ts.Epsilon(e)],
    "eta": lambda e: [ts.Eta(e)],
    "typical": lambda p: [ts.Typical(p)],
    "top_h": lambda h: [ts.TopH(h)],
    "top_n_sigma": lambda n: [ts.TopNSigma(n)],
    "xtc": lambda threshold: [ts.XTC(1, threshold)],
    "mirostat": lambda tau: [ts.Mirostat(tau)],
}


@functools.cache
def settings_at_the_edge(cut, near, kind, size, dtype):
    """A row, settings on both sides of a token, and positions that tell the sides apart."""
    scores = rows.make([kind], size, dtype)[0]
    edge = aim.edge_of_setting(CUTS[cut], scores, near)
    positions = aim.telling_positions(*(aim.weights_of(CUTS[cut](x), scores) for x in edge))
    return scores, [*edge, *(edge[0] * (1 + share) for share in SHARES)], positions[:2]


@pytest.mark.parametrize(
    ("cut", "near", "kind", "size", "dtype"),
    [
        *[("top_p", p, "peaked", 20_000, "float32") for p in (0.5, 0.9, 0.97)],
        *[("top_p", p, "flat", 10_000, "float32") for p in (0.002, 0.3, 0.95)],
        *[("top_p", 0.6, kind, 5000, "float32") for kind in ("equal", "ties", "ascending")],
        *[("top_p", 0.6, kind, 5000, "float32") for kind in ("one_a_block", "one_full_block")],
        ("top_p", 0.6, "neighbours", 5000, "float32"),
        ("top_p", 0.8, "flat", 100, "float32"),
        ("top_p", 0.9, "flat", 10_000, "bfloat16"),
        ("top_p", 0.9, "peaked", 10_000, "float16"),
        ("hot_top_p", 0.3, "peaked", 10_000, "float32"),
        ("hot_top_p", 0.8, "peaked", 10_000, "bfloat16"),
        ("top_p_then_hot", 0.99, "peaked", 10_000, "float32"),
        ("top_p_then_top_k", 0.9, "peaked", 10_000, "float32"),
        ("top_k_then_top_p", 0.9, "flat", 5000, "float32"),
        ("min_p_then_top_p", 0.9, "flat", 5000, "float32"),
        ("top_p_with_ties", 0.5, "flat", 5000, "bfloat16"),
        ("min_p", 0.01, "peaked", 5000, "float32"),
        ("min_p", 0.05, "flat", 5000, "bfloat16"),
        ("epsilon", 1e-3, "peaked", 5000, "float32"),
        ("epsilon", 3e-4, "flat", 5000, "float32"),
        ("eta", 1e-3, "peaked", 5000, "float32"),
        ("eta", 0.05, "flat", 1000, "float32"),
        ("typical", 0.5, "flat", 1000, "float32"),
        ("top_h", 0.4, "flat", 1000, "float32"),
        ("top_n_sigma", 2, "flat", 1000, "float32"),
        ("xtc", 4e-3, "flat", 1000, "float32"),
        ("mirostat", 4.5, "flat", 1000, "float32"),
    ],
)
def test_a_setting_on_the_edge_of_a_token(backend, cut, near, kind, size, dtype):
    scores, settings, positions = settings_at_the_edge(cut, near, kind, size, dtype)
    assert len(positions), "no position shows the cut in its token"
    batch = np.broadcast_to(scores, (len(settings), len(positions), size))
    keys = {"seed": aim.SEED, "stream": 0, "position": positions}
    backend.check(CUTS[cut](settings), batch, wants=LAZY_WANTS, draws=0, **keys)


@pytest.mark.parametrize("temperature", [1, 0.37, 25])
@pytest.mark.parametrize("p", [1, 0.5, 0.05])
def test_scores_an_ulp_either_side_of_the_min_p_floor(backend, p, temperature):
    """The floor is on the exponent, so a back end that turns it into a score must do so exactly."""
    floor = arithmetic.exponent_floor(arithmetic.log2(p))
    scale = arithmetic.scale_of(temperature)
    tops = np.array([0, 1e-3, 21.7, -13.1, 4096.5, -3e7, -floor / scale], np.float32)
    scores = np.full((len(tops), 1200), -np.inf, np.float32)
    for row, top in zip(scores, tops, strict=True):

        def passes(key, top=top):
            return arithmetic.exponents(score_of(key), top, scale) >= floor

        last, _ = aim.bisect(passes, *arithmetic.rank_key(np.float32([top, -1e30])).tolist())
        row[5::150] = np.minimum(score_of(np.arange(last - 4, last + 4)), top)  # one in a block
        row[700] = top
    backend.check([ts.Temperature(temperature), ts.MinP(p)], scores, draws=32)


def score_of(rank_key):
    magnitude = np.abs(rank_key).astype(np.int32).view(np.float32)
    return np.where(np.asarray(rank_key) < 0, -magnitude, magnitude)


@pytest.mark.parametrize("k", [1, 2, 50, 129, 1000])
def test_ties_that_straddle_the_top_k_edge(backend, k):
    rng = np.random.default_rng(k)
    scores = rng.normal(-9, 1, (4, 9000)).astype(np.float32)
    for row, tied in zip(scores, [2, 3, 70, 4000], strict=True):
        ids = rng.permutation(len(row))
        row[ids[: k - 1]] = rng.uniform(0, 0.1, k - 1)
        row[ids[k - 1 :][:tied]] = rng.choice([0.0, -0.0], tied)
    for keep_ties in False, True:
        backend.check([ts.TopK(k, keep_ties=keep_ties)], scores, draws=16)


def test_a_coin_on_its_edge(backend):
    coin = (Key(5, 0, 0).word(32) >> 11) / 2**53
    scores = np.broadcast_to(rows.log_of([0.5, 0.3, 0.2]), (2, 3))
    stage = ts.XTC([coin, coin + 2**-53], 0.25)
    outcome = backend.run([stage], scores, Want(mass=True, weights=True), seed=5, stream=0)
    assert (outcome.weights[:, 0] > 0).tolist() == [True, False]
