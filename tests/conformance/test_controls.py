"""MinTokens and ThinkingBudget wherever they stand in a chain, on rows of several GPU tiles."""

import numpy as np
import pytest

import tokensampler as ts
from tests.conformance import cases, chains, rows
from tokensampler.plan import Want

WIDTH = 2 * 4096 + 50
END, OTHER_END, FAR = 4100, 8200, 3
HISTORY = [7, 1, 2, -1, 5, 5, 6]  # a thought of three tokens, if 1 and 2 start it
WANTS = [Want(), Want(mass=True, scores=True)]

MINIMUM = ts.MinTokens(5, [END, OTHER_END, WIDTH + 9])
BUDGET = ts.ThinkingBudget(3, start=[1, 2], end=[6, END])


def scores():
    """The end is the best token. The rows then differ in what else they have."""
    table = rows.make(["flat"] * 7, WIDTH)
    table[:, END] = 9
    table[1:4] = -np.inf
    table[1, [END, OTHER_END]] = 1, 2
    table[2, [END, FAR]] = 9, -4
    table[4, END], table[5, END], table[6, FAR] = np.nan, np.inf, np.inf
    return table


@pytest.mark.parametrize(
    "stages",
    [
        [MINIMUM],
        [ts.BannedTokens([FAR]), MINIMUM],
        [MINIMUM, ts.BannedTokens([FAR])],
        [ts.TopK(1), MINIMUM],
        [ts.TopK(2), MINIMUM, ts.Temperature(0)],
        [ts.MinTokens(5, [FAR]), ts.MinTokens(2, [0]), ts.MinTokens(5, [END]), MINIMUM],
        [ts.MinTokens([4, 5, 4, 9, 0, 2**40, 5], [END])],
        [BUDGET],
        [BUDGET, MINIMUM],
        [MINIMUM, BUDGET],
        [BUDGET, ts.LogitBias({END: 2.5}), ts.RepetitionPenalty(2)],
        [BUDGET, ts.BannedTokens([END])],
        [ts.Temperature(0.5), ts.BannedTokens([END]), ts.TopK(3), BUDGET],
        [ts.Temperature(0), BUDGET],
        [BUDGET, ts.XTC(1, 0.01), ts.ThinkingBudget([0, 9] * 3 + [0], start=[7], end=[FAR])],
        [ts.ThinkingBudget(0, start=[7], end=[WIDTH])],
        [ts.ThinkingBudget(0, start=[1], end=[5, 5])],
    ],
    ids=lambda stages: "-".join(type(stage).__name__ for stage in stages),
)
def test_anywhere_in_a_chain(backend, stages):
    backend.check(stages, scores(), tokens=HISTORY, position=4, draws=0, wants=WANTS)


@pytest.mark.parametrize("stages", [[BUDGET], [ts.TopK(9), BUDGET], [MINIMUM]], ids=repr)
def test_the_mask_the_vocabulary_and_the_count_have_their_say(backend, stages):
    allowed = np.ones((7, WIDTH), bool)
    allowed[0, END] = allowed[2, FAR] = False
    inputs = {"tokens": HISTORY, "draws": 0, "wants": WANTS}
    backend.check(stages, scores(), position=4, mask=rows.bitmask(allowed), **inputs)
    backend.check(stages, scores(), position=4, vocab_size=[END, END + 1] * 3 + [1], **inputs)
    backend.check(stages, scores(), position=99, generated=[2, 3, 4, 5, 3, 4, 2**63], **inputs)


def test_an_id_just_past_a_short_row_is_not_forced(backend):
    budget = ts.ThinkingBudget(0, start=[1], end=[3])
    backend.check([budget], np.float32([[1, 2, 0]]), tokens=[1], draws=0, wants=WANTS)


@pytest.mark.parametrize("seed", range(4))
def test_random_texts_for_each_row(backend, seed):
    rng = np.random.default_rng(seed)
    start, end = [[0], [0, 1], [1, 1], [2]][seed], [[1], [2, 2, 0], [1, 2], [0, 1, 0, 1]][seed]
    texts = rng.integers(-1, 3, (40, 9))
    stages = [ts.ThinkingBudget(rng.integers(0, 5, 40).tolist(), start=start, end=end)]
    table = np.zeros((40, 2, 4), np.float32)
    backend.check(stages, table, tokens=texts, position=[3, 9], draws=0, wants=WANTS)


@pytest.mark.parametrize("seed", range(4))
def test_random_chains(backend, seed):
    rng = np.random.default_rng(seed)
    kinds = [*chains.CUTS, *["min_tokens", "thinking"] * 3, "allowed", "banned", "xtc", "presence"]
    for _ in range(6):
        stages, row, inputs = cases.random_case(rng, 5000, kinds)
        inputs.pop("given", None)
        backend.check(stages, row, draws=0, wants=WANTS, **inputs)
