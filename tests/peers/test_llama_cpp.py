import numpy as np
import pytest

import tokensampler as ts
from benchmarks import llama_cpp as lc
from tests.peers.compare import ROUNDING, assert_same, distance, likely_history, softmax
from tests.support.tools import missing

pytestmark = pytest.mark.slow

# A stage that needs probabilities follows a top-k, as it does in llama.cpp's own chain. Over a
# whole row, llama.cpp's float32 running sum loses enough of the tail to move the edge of a cut.
K, TOP_K = ts.TopK(200), lc.top_k(200)

CHAINS = [
    ([ts.Temperature(0.7)], [lc.temp(0.7)]),
    ([ts.Temperature(0)], [lc.temp(0)]),
    ([ts.TopK(20)], [lc.top_k(20)]),
    ([ts.MinP(0.05)], [lc.min_p(0.05)]),
    ([ts.MinP(0.5, min_tokens_to_keep=4)], [lc.min_p(0.5, 4)]),
    ([K, ts.TopP(0.8)], [TOP_K, lc.top_p(0.8)]),
    ([K, ts.TopP(0.3, min_tokens_to_keep=4)], [TOP_K, lc.top_p(0.3, 4)]),
    ([K, ts.Typical(0.8)], [TOP_K, lc.typical(0.8)]),
    ([K, ts.Typical(0.2, min_tokens_to_keep=4)], [TOP_K, lc.typical(0.2, 4)]),
    ([ts.TopNSigma(1)], [lc.top_n_sigma(1)]),
    ([K, ts.TopNSigma(2)], [TOP_K, lc.top_n_sigma(2)]),
    ([K, ts.XTC(1, 0.05)], [TOP_K, lc.xtc(1, 0.05)]),
    ([ts.TopK(4), ts.XTC(1, min_tokens_to_keep=3)], [lc.top_k(4), lc.xtc(1, 0.1, 3)]),
    ([K, ts.DynamicTemperature(0.5, 1.5)], [TOP_K, lc.temp_ext(1, 0.5)]),
    ([K, ts.DynamicTemperature(0.2, 2.2, 0.6)], [TOP_K, lc.temp_ext(1.2, 1, 0.6)]),
    ([ts.RepetitionPenalty(1.3, 8)], [lc.penalties(8, repeat=1.3)]),
    ([ts.PresencePenalty(0.7, 8)], [lc.penalties(8, presence=0.7)]),
    ([ts.FrequencyPenalty(0.1, 64)], [lc.penalties(64, frequency=0.1)]),
    ([ts.DRY(0.8)], [lc.dry(0.8)]),
    ([ts.DRY(2, 1.3, 1, 30)], [lc.dry(2, 1.3, 1, 30)]),
]


@pytest.fixture(autouse=True)
def _installed():
    if not lc.available():
        missing("llama.cpp")


def scores_left(candidates, size):
    scores = np.full(size, -np.inf, np.float32)
    scores[candidates.ids] = candidates.logits
    return scores


def theirs(stages, rows, history):
    left = []
    for row, tokens in zip(rows, history, strict=True):
        chain = lc.Chain(*stages)
        chain.accept(tokens)
        left.append(scores_left(chain.apply(row), len(row)))
    return softmax(left)


@pytest.mark.parametrize(("stages", "peers"), CHAINS, ids=[repr(s[-1]) for s, _ in CHAINS])
def test_stage(stages, peers, rows):
    history = likely_history(rows)
    ours = ts.Sampler(stages=stages).probs(rows, tokens=history)
    assert_same(ours, theirs(peers, rows, history), rows)
    if len(stages) > 1:
        assert distance(ours, theirs(peers[:-1], rows, history)) > 0.01


def test_order(rows):
    history, bias = likely_history(rows), {int(i): -1.5 for i in rows[::2].argmax(axis=-1)}
    sampler = ts.Sampler(
        order="llama.cpp",
        logit_bias=bias,
        **dict(repetition_penalty=1.1, presence_penalty=0.3, frequency_penalty=0.05),
        **dict(penalty_window=64, top_n_sigma=3, top_k=40, typical_p=0.95, top_p=0.95, min_p=0.02),
        **dict(xtc_probability=1, xtc_threshold=0.15, temperature=1.4),
    )
    peers = [
        lc.logit_bias(rows.shape[-1], bias),
        lc.penalties(64, repeat=1.1, presence=0.3, frequency=0.05),
        *(lc.top_n_sigma(3), lc.top_k(40), lc.typical(0.95), lc.top_p(0.95), lc.min_p(0.02)),
        *(lc.xtc(1, 0.15), lc.temp(1.4)),
    ]
    assert_same(sampler.probs(rows, tokens=history), theirs(peers, rows, history), rows)


@pytest.mark.parametrize("top_p", [None, 0])
def test_its_dialect_has_its_defaults_and_order(rows, top_p):
    history = likely_history(rows)
    sampler = ts.Sampler.from_settings({"repeat_penalty": 1.3, "typ_p": 0.9, "top_p": top_p})
    peers = [lc.penalties(64, repeat=1.3), lc.top_k(40), lc.typical(0.9)]
    peers += [lc.top_p(0.95 if top_p is None else top_p), lc.min_p(0.05), lc.temp(0.8)]
    assert_same(sampler.probs(rows, tokens=history), theirs(peers, rows, history), rows)


def test_dry_on_short_histories_with_breakers():
    random, scores, penalised = np.random.default_rng(0), np.zeros((1, 5), np.float32), 0
    for _ in range(1000):
        history = random.choice(5, (1, random.integers(25)), p=[0.5, 0.3, 0.1, 0.05, 0.05])
        heads = random.permutation([1, 2, 3, 4])[: random.integers(3)].tolist()
        breakers = [[head, *random.integers(3, size=random.integers(3)).tolist()] for head in heads]
        settings = 0.5, 1.2, int(random.integers(1, 4)), int(random.integers(1, 30))
        sampler = ts.Sampler(stages=[ts.DRY(*settings, breakers=breakers)])
        expected = theirs([lc.dry(*settings, breakers)], scores, history)
        ours = sampler.probs(scores, tokens=history)
        assert distance(ours, expected) < ROUNDING, (sampler, history)
        penalised += np.ptp(expected) > 0
    assert penalised > 200


@pytest.mark.parametrize(
    ("stage", "peer"),
    [
        (ts.Mirostat(3, 0.2), lc.mirostat_v2(3, 0.2)),
        (ts.AdaptiveP(0.3, 0.8), lc.adaptive_p(0.3, 0.8)),
    ],
    ids=["Mirostat", "AdaptiveP"],
)
def test_memory_follows_a_generation(stage, peer, rows):
    """Both learn from the same tokens: at each step, we look for a seed that picks the peer's."""
    sampler, chain, state = ts.Sampler(stages=[stage]), lc.Chain(peer), None
    shortlists = np.sort(np.tile(rows, (3, 1)))[:, -20:]
    drift = 0
    for position, row in enumerate(shortlists):
        left = chain.apply(row)
        chain.accept(left.token)
        ours = sampler.probs(row, position=position, state=state)
        assert distance(ours, softmax(scores_left(left, len(row)))) < ROUNDING
        drift = max(drift, distance(ours, sampler.probs(row)))
        draws = (sampler.draw(row, position=position, state=state, seed=s) for s in range(10**5))
        state = next(draw for draw in draws if draw.token == left.token).state
    assert drift > 0.01


@pytest.mark.parametrize(
    ("stage", "peer"),
    [(ts.Typical(0.45), lc.typical(0.45)), (ts.DynamicTemperature(0.5, 1.5), lc.temp_ext(1, 0.5))],
    ids=["Typical", "DynamicTemperature"],
)
def test_we_differ_on_purpose_where_llama_cpp_counts_masked_ids(stage, peer):
    row = np.log([[0.4, 0.3, 0.2, 0.1]])
    padded = np.pad(row, ((0, 0), (0, 4)), constant_values=-np.inf)
    ours = ts.Sampler(stages=[stage]).probs(padded)
    assert distance(ours[:, :4], theirs([peer], row, [[]])) < ROUNDING
    assert distance(ours, theirs([peer], padded, [[]])) > 0.01
