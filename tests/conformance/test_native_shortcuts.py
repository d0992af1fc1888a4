"""What the native core alone does: it defers edits, draws early, and keeps a request's history."""

import functools

import numpy as np
import pytest

import tokensampler as ts
from tests import native
from tests.conformance import aim, cases, chains, rows, subjects
from tests.conformance.harness import TOKEN_ONLY
from tokensampler.plan import Want
from tokensampler.reference import arithmetic
from tokensampler.reference.draw import draw
from tokensampler.reference.philox import Key

WANTS = [
    TOKEN_ONLY,
    Want(mass=True, top=5),
    Want(surprise=True),
    Want(spread=True),
    Want(weights=True, scores=True, surprise=True, spread=True),
]


@pytest.fixture(params=["cpu", *native.BUILDS])
def core(request):
    with subjects.start(request.param) as subject:
        yield subject


@pytest.mark.parametrize("mix", cases.MIXES)
@pytest.mark.parametrize("seed", range(4))
def test_random_calls_on_wide_rows(core, mix, seed):
    rng = np.random.default_rng([seed, len(mix)])
    for _ in range(8 if core.slow else 30):
        size = int(2 ** rng.uniform(10, 14))
        stages, scores, inputs = cases.random_case(rng, size, cases.MIXES[mix])
        core.check(stages, scores, wants=WANTS, draws=3, **inputs)


@pytest.mark.parametrize("stage", [ts.TopK(20), ts.Mirostat(3, 0.5), ts.AdaptiveP(0.3)], ids=repr)
def test_a_given_token_is_reported_on_and_learnt_from(core, stage):
    """The best, one that is kept, one that is cut, one of no weight, and one that is masked."""
    scores = rows.make(["peaked"], 3000)[0]
    scores[[7, 8]] = -80, -np.inf
    given = np.array([*np.argsort(-scores)[[0, 2, 500]], 7, 8])
    core.check([stage], np.broadcast_to(scores, (5, 3000)), given=given, wants=WANTS, draws=0)


@pytest.mark.parametrize(
    "stage",
    [
        ts.MinTokens(3, [1]),
        ts.ThinkingBudget(3, start=[4], end=[0]),
        ts.PresencePenalty(50, penalize_prompt=False),
    ],
    ids=repr,
)
def test_the_count_of_generated_tokens_need_not_be_the_position(core, stage):
    scores = np.broadcast_to(np.float32([0, 9, 0, 0, 0]), (2, 5))
    inputs = {"tokens": [4, 1, 2, 3], "position": 1000, "generated": [2, 3]}
    core.check([stage], scores, wants=WANTS, **inputs)
    before, after = core.run([stage, ts.Temperature(0)], scores, **inputs).token
    assert before != after


@pytest.mark.parametrize("stage", [ts.RepetitionPenalty(2), ts.PresencePenalty(1e-42)], ids=repr)
@pytest.mark.parametrize("k", [1, 3])
def test_a_penalty_that_raises_subnormal_scores_to_zero(core, stage, k):
    scores = np.full(5000, -1, np.float32)
    scores[5::128] = -(2.0**-140)
    scores[[700, 2100, 4000]] = -(2.0**-130)
    kept = core.kept([stage, ts.TopK(k)], scores, tokens=[700, 2100, 4000])
    assert kept == [700, 2100, 4000][:k]


@pytest.mark.parametrize("later", [ts.LogitBias({0: 1}), ts.MinP(1e-9), ts.Typical(0.99)], ids=repr)
def test_a_wide_cut_under_a_sparse_mask_holds_in_later_steps(core, later):
    """The cut stays a threshold, and each block has so few candidates that they go one by one."""
    scores = rows.make(["flat"], 20_000)
    mask = rows.bitmask(np.arange(20_000) % 16 == 0)
    core.check([ts.MinP(0.02), later], scores, mask=mask, wants=WANTS, draws=2)


@functools.cache
def coarse_row(p):
    scores = np.float32(2**24 - np.random.default_rng(0).gamma(12, 2.5, 10_000))
    return scores, aim.edge_of_setting(lambda p: [ts.TopP(p)], scores, p)


@pytest.mark.parametrize("p", [0.5, 0.7, 0.9, 0.99])
def test_top_p_where_scores_lie_on_the_floor_of_the_head(core, p):
    """Floats are far apart here, so any floor is some token's score. It must be counted once."""
    scores, edge = coarse_row(p)
    core.check([ts.TopP(edge)], np.stack([scores] * 2), wants=WANTS[:2], draws=2)


@functools.cache
def doubtful_draws(kind, p, later, banned):
    """Values of p about a token's edge, and the positions at which that token changes the draw."""
    scores = rows.make([kind], 20_000)[0]
    bans = [ts.BannedTokens(np.argsort(-scores)[:3000:2].tolist())] * banned

    def chain(p):
        return [*bans, ts.TopP(p), ts.Temperature(later)]

    edge = aim.edge_of_setting(chain, scores, p)
    settings = [*edge, edge[0] * (1 - 1e-4), edge[1] * (1 + 1e-4)]
    weights = [aim.weights_of(chain(p), scores) for p in settings]
    positions = aim.telling_positions(*weights[:2])[:60]
    keys = [Key(aim.SEED, 0, position) for position in positions.tolist()]
    tokens = [[draw(each, key) for key in keys] for each in weights]
    return chain(settings), scores, positions, tokens


@pytest.mark.parametrize(("later", "banned"), [(1, False), (3, False), (2, True)])
@pytest.mark.parametrize(("kind", "p"), [("peaked", 0.9), ("peaked", 0.97), ("wide", 0.99)])
def test_words_that_fall_in_the_doubtful_mass_of_an_early_draw(core, kind, p, later, banned):
    stages, scores, positions, tokens = doubtful_draws(kind, p, later, banned)
    assert tokens[0] != tokens[1]
    batch = np.broadcast_to(scores, (len(tokens), len(positions), len(scores)))
    outcome = core.run(stages, batch, TOKEN_ONLY, seed=aim.SEED, stream=0, position=positions)
    assert outcome.token.tolist() == tokens


def test_no_early_draw_leaves_out_the_tokens_that_a_floor_keeps(core):
    stages, scores, _, _ = doubtful_draws("peaked", 0.9, 3, False)
    floored = [ts.TopP(stages[0].p[0], min_tokens_to_keep=500), stages[1]]
    core.check(floored, scores, wants=[TOKEN_ONLY], draws=16)


@pytest.mark.parametrize("weight", [0.49, 0.51, 1.49, 1.51])
def test_top_p_on_an_edge_above_weights_that_round_far(core, weight):
    """An estimate does not round each weight, so it is off by more than any share of its mass."""
    scores = np.full(200_000, np.log(weight / arithmetic.TOP_WEIGHT), np.float32)
    scores[[0, 1]] = 0, -3
    total = int(aim.weights_of([], scores).sum())

    def stays(bits):
        share = arithmetic.share_word(np.int64(bits).view(np.float64))
        return arithmetic.mulhi(share, total) < arithmetic.TOP_WEIGHT

    edge = aim.bisect(stays, *np.array([0.5, 1]).view("i8").tolist())
    stage = ts.TopP(np.array(edge).view(np.float64))
    cuts = core.run([stage], np.broadcast_to(scores, (2, len(scores))), Want(mass=True)).cut
    assert cuts.tolist() == [0, 1]


def test_a_fork_whose_sides_are_too_heavy_for_a_double_to_tell_apart(core):
    """Each half has a mass near 2^56, and one unit of it decides."""
    bit, top = 16, arithmetic.TOP_WEIGHT
    half, scale = 1 << bit, arithmetic.scale_of(1)
    words = {stream: Key(aim.SEED, stream, 0).word(bit) for stream in range(60)}
    streams = [stream for stream, word in words.items() if 0.35 < word / 2**64 < 0.49][:3]
    assert len(streams) == 3
    for stream in streams:
        word = words[stream]
        whole, rest = divmod(word * half * top // (2**64 - word), top)  # the most that goes right
        scores = np.zeros((2, 2 * half), np.float32)
        scores[:, whole:half] = -np.inf
        while rest:
            score = np.float32([np.log(rest / top) - 1e-5])
            rest -= int(arithmetic.weights(arithmetic.exponents(score, np.float32(0), scale))[0])
            scores[:, whole], whole = score, whole + 1
        scores[1, whole] = np.log(1 / top)
        tokens = core.run([], scores, seed=aim.SEED, stream=stream).token
        assert (tokens >> bit).tolist() == [1, 0]


def follow_a_generation(rng, size, steps):
    """Steps, drafts, appends, rewinds and forks, with each draw held to the reference."""
    scores = cases.scores_for(rng, size)
    ranked = np.argsort(-scores, kind="stable")
    text = cases.text_for(rng, ranked)[-rng.choice([1, 24, 400]) :]
    kinds = [*chains.CONTROLS, *chains.PENALTIES, "dry", "top_k", "top_p"]
    stages = chains.random_chain(rng, size, kinds=kinds, text=text[-24:])
    generation = ts.Sampler(stages=stages, backend="cpu", on_invalid="ignore").start(text, seed=3)

    def expected(tokens, want=TOKEN_ONLY):
        inputs = {"tokens": text + tokens, "position": len(tokens), "seed": 3, "stream": 0}
        return subjects.REFERENCE.run(stages, scores, want, **inputs)

    for action in rng.choice(["step", "probs", "verify", "append", "rewind", "fork"], steps):
        tokens = generation.tokens
        if action == "step":
            assert generation.step(scores) == expected(tokens).token, stages
        elif action == "probs":
            weights = expected(tokens, Want(weights=True)).weights
            probs = generation.draw(scores, probs=True).probs
            assert np.allclose(probs, weights / weights.sum(), rtol=1e-6, atol=0), stages
        elif action == "verify":
            draft = [int(expected(tokens).token), int(rng.choice(ranked[:3]))]
            accepted = generation.verify(draft, np.stack([scores] * 3))
            assert accepted[-1] == expected(tokens + accepted[:-1]).token, stages
        elif action == "append":
            generation.append(text[-rng.integers(1, 25) :][: rng.integers(1, 9)])
        elif action == "rewind":
            generation.rewind(int(rng.integers(len(tokens) + 1)) // int(rng.choice([1, 4])))
        elif rng.random() < 0.2:
            generation = generation.fork()


@pytest.mark.parametrize("seed", range(4))
def test_a_history_that_grows_and_is_rewound(seed):
    rng = np.random.default_rng(seed)
    for _ in range(12):
        follow_a_generation(rng, int(rng.choice([12, 1000, 3000])), 40)
