"""Committed answers. If one of these fails, some user's seed now gives another token."""

import numpy as np
import pytest

import tokensampler as ts
from tests.conformance import known_answers
from tokensampler.engine.chain import Chain
from tokensampler.plan import Op, Want

ANSWERS = known_answers.committed()
CASES = [
    pytest.param(case, marks=[pytest.mark.quick] if "bfloat16" in case else [])
    for case in known_answers.CASES
]


def test_every_kind_of_step_has_an_answer():
    plans = [Chain(stages, 1).plans[0] for stages in known_answers.CHAINS.values()]
    assert {step.op for plan in plans for step in plan.steps} == set(Op)
    assert sorted(ANSWERS) == sorted(known_answers.CASES)


@pytest.mark.parametrize("case", CASES)
def test_known_answer(any_backend, case):
    assert known_answers.answer(any_backend, case) == ANSWERS[case]


def test_a_draw_worked_from_the_published_philox_vector(any_backend):
    """Key and counter 0 give the words 0xe169c58d... (0.88 of 2^64) and 0x9b00dbd8... (0.61)."""

    def token(*probabilities):
        return any_backend.run([], np.log(np.float32(probabilities)), seed=0).token

    assert token(0.881, 0.119) == 0
    assert token(0.880, 0.120) == 1
    assert token(0.6, 0.006, 0.2, 0.194) == 0  # the high bit takes the second word
    assert token(0.3, 0.305, 0.35, 0.045) == 2


def test_weights_that_are_powers_of_two(any_backend):
    scores = np.array([0, -1, -2, -39, -40, -41, -42, -1000], np.float32)
    stages = [ts.Temperature(np.log2(np.e))]
    outcome = any_backend.run(stages, scores, Want(mass=True, weights=True))
    assert outcome.weights.tolist() == [2**40, 2**39, 2**38, 2, 1, 0, 0, 0]  # a half rounds to 0
