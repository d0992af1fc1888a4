import pickle

import numpy as np
import pytest

import tokensampler as ts

FALLING = np.log([0.4, 0.3, 0.2, 0.1])  # surprises 1.32, 1.74, 2.32 and 3.32 bits
STEPS = np.random.default_rng(0).normal(0, 2, (24, 3, 50)).astype(np.float32)  # of three sequences

each_stage = pytest.mark.parametrize(
    "stage", [ts.Mirostat(2, 0.5), ts.AdaptiveP(0.1, 0.5)], ids=repr
)


def generate(sampler, steps, start=0, state=None, **inputs):
    """The tokens [positions, ...], and the state after each position."""
    tokens, states = [], []
    for position, scores in enumerate(steps, start):
        draw = sampler.draw(scores, position=position, state=state, **inputs)
        state = draw.state
        tokens.append(draw.token.tolist())
        states.append(state)
    return tokens, states


def test_mirostat_starts_by_dropping_surprises_over_twice_tau(check):
    check([ts.Mirostat(tau=1)], FALLING, [4, 3, 0, 0])
    check([ts.Mirostat(tau=0.1)], FALLING, [4, 0, 0, 0])


def test_mirostat_moves_its_bar_against_the_surprise():
    sampler = ts.Sampler(stages=[ts.Mirostat(tau=1, eta=0.5)], seed=1)
    draw = sampler.draw(FALLING)
    surprise = -np.log2([4 / 7, 3 / 7][draw.token])
    assert draw.state == pytest.approx(2 - 0.5 * (surprise - 1))
    assert np.count_nonzero(sampler.probs(FALLING, position=1, state=2.4)) == 3


def test_adaptive_p_favours_the_token_nearest_its_target(check):
    # In units of 0.3, the distances from 0.1 are 1, 2/3, 1/3 and 0.
    check([ts.AdaptiveP(0.1)], FALLING, np.exp([0, 7 / 3, 25 / 6, 5]))


def test_adaptive_p_makes_up_for_earlier_picks():
    sampler = ts.Sampler(stages=[ts.AdaptiveP(0.3, decay=0.75)], seed=1)
    draw = sampler.draw(FALLING)
    assert draw.state == pytest.approx(0.75 * 0.3 + 0.25 * np.exp(FALLING[draw.token]))
    assert sampler.probs(FALLING, position=1, state=0.4).argmax() == 2
    assert sampler.probs(FALLING, position=1, state=0.2).argmax() == 0


@each_stage
def test_the_state_decides_tokens(stage):
    sampler = ts.Sampler(stages=[stage], seed=1)
    tokens, states = generate(sampler, STEPS)
    stuck = [
        sampler.draw(x, position=i, state=states[0]).token.tolist() for i, x in enumerate(STEPS)
    ]
    assert tokens[2:] != stuck[2:]


@each_stage
def test_calls_carry_the_state_and_reset_starts_a_second_generation(stage, array):
    sampler = ts.Sampler(stages=[stage], seed=1)
    expected, _ = generate(sampler, STEPS)
    for _ in range(2):
        assert [sampler(array(scores)).tolist() for scores in STEPS] == expected
        sampler.reset()


@each_stage
def test_a_rewind_forgets_the_rejected_tokens(stage):
    sampler = ts.Sampler(stages=[stage], seed=1)
    expected, _ = generate(sampler, STEPS)
    _, states = generate(sampler, [*STEPS[:10], *-STEPS[10:]])
    assert generate(sampler, STEPS[10:], 10, states[9])[0] == expected[10:]


@each_stage
def test_each_row_of_a_batch_learns_alone(stage):
    sampler = ts.Sampler(stages=[stage])
    together, states = generate(sampler, STEPS, seed=[5, 6, 7])
    for row, seed in enumerate([5, 6, 7]):
        alone, own_states = generate(sampler, STEPS[:, row], seed=seed)
        assert alone == [tokens[row] for tokens in together]
        assert own_states[-1] == states[-1][row]


@each_stage
def test_a_pickle_goes_on_where_it_stopped(stage):
    sampler = ts.Sampler(stages=[stage], seed=1)
    tokens = [sampler(scores).tolist() for scores in STEPS[:10]]
    sampler = pickle.loads(pickle.dumps(sampler))
    tokens += [sampler(scores).tolist() for scores in STEPS[10:]]
    assert tokens == generate(sampler, STEPS)[0]


@each_stage
def test_an_invalid_row_teaches_nothing(stage):
    sampler = ts.Sampler(stages=[stage], seed=1, on_invalid="ignore")
    assert sampler.draw(np.full(4, -np.inf), position=1, state=0.25).state == 0.25


@each_stage
@pytest.mark.parametrize("method", ["draw", "probs", "explain"])
def test_a_later_position_needs_a_state(stage, method):
    with pytest.raises(ValueError, match="pass state="):
        getattr(ts.Sampler(stages=[stage], seed=1), method)(FALLING, position=3)
