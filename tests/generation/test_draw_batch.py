"""ts.draw_batch reports each row as its generation alone would, and fails rows one by one."""

import pickle
import warnings

import numpy as np
import pytest

import tokensampler as ts
from tests.generation.chains import ALLOWING_2, CHAINS, PROMPT, Refusing, V, giving, scores_for

FIELDS = "token", "status", "logprob", "top_tokens", "top_logprobs", "probs", "model_logprob"
MASK = np.random.default_rng(0).integers(0, 2**32, V // 32, np.uint32)


def positions(generations):
    return [generation.position for generation in generations]


def test_each_row_is_its_generations_own_draw(framework):
    samplers = [ts.Sampler(stages=stages, seed=n) for n, stages in enumerate(CHAINS.values())]
    samplers += [
        samplers[-3].replace(backend="reference"),
        ts.Sampler(stages=[Refusing([4])], seed=1),
    ]
    generations = [sampler.start(PROMPT, stream=n) for n, sampler in enumerate(samplers)]
    masks = [MASK if n % 3 == 1 else None for n in range(len(samplers))]
    reports = {"logprobs": 3, "probs": True, "model_logprob": True}
    for _ in range(4):
        scores = framework.array(np.stack([scores_for(x) for x in generations]))
        alone = [
            x.fork().draw(scores[i : i + 1], mask=masks[i], **reports)
            for i, x in enumerate(generations)
        ]
        result = ts.draw_batch(generations, scores, mask=masks, **reports)
        assert isinstance(result, ts.Draw) and result.errors == {}
        for name in FIELDS:
            found, each = getattr(result, name), [getattr(draw, name) for draw in alone]
            assert (type(found), found.dtype) == (type(each[0]), each[0].dtype)
            assert found.tolist() == [values.tolist()[0] for values in each]
        states = [np.nan if draw.state is None else draw.state.item() for draw in alone]
        np.testing.assert_array_equal(result.state, states)
        assert [x.tokens[-1] for x in generations] == result.token.tolist()


def test_no_requests(framework):
    result = ts.draw_batch([], framework.array(np.zeros((0, V))), logprobs=2)
    assert (tuple(result.top_tokens.shape), result.errors) == ((0, 2), {})


def broken_hook(tokens, scores):
    raise KeyError("mine")


def failing_rows():
    """Generations whose first step fails on scores with a NaN at id 0, and how."""
    quiet = ts.Sampler(temperature=0, seed=0, on_invalid="ignore")
    return [
        (quiet.replace(on_invalid="raise").start(), ts.InvalidScoresError, "has NaN"),
        (quiet.start(grammar=Refusing([0])), ts.InvalidScoresError, "all that the grammar allows"),
        (quiet.start(grammar=Refusing(None)), ts.InvalidScoresError, "no token to draw: dead"),
        (quiet.start(grammar=Refusing([1, 2], refused=[1])), ts.InvalidScoresError, "not 1"),
        (quiet.replace(stages=[broken_hook]).start(), KeyError, "mine"),
    ]


def with_nan(rows):
    scores = np.zeros((rows, V), np.float32)
    scores[:, 0] = np.nan
    return scores


def test_a_row_that_fails_stays_and_the_others_move():
    calls = []
    counting = ts.Sampler(stages=[lambda t, s: calls.append(1) or s], seed=0, on_invalid="ignore")
    cases = failing_rows()
    generations = [counting.start(), *(case[0] for case in cases), counting.start(stream=1)]
    result = ts.draw_batch(generations, with_nan(7), logprobs=1, model_logprob=True)
    assert positions(generations) == [1, 0, 0, 0, 0, 0, 1] and len(calls) == 2
    assert list(result.errors) == [1, 2, 3, 4, 5] and not result.token[1:6].any()
    for (row, error), (_, kind, text) in zip(result.errors.items(), cases, strict=True):
        assert type(error) is kind and text in str(error)
        assert getattr(error, "rows", (row,)) == (row,)
    assert list(pickle.loads(pickle.dumps(result)).errors) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("case", range(5))
def test_step_is_all_or_nothing_whatever_raises(case):
    sampler = ts.Sampler(stages=CHAINS["mirostat"], seed=0, on_invalid="ignore")
    (bad, kind, text), good = failing_rows()[case], sampler.start()
    for _ in range(2):
        with pytest.raises(kind, match=text) as caught:
            ts.step([good, bad], with_nan(2))
        assert getattr(caught.value, "rows", (1,)) == (1,) and positions([good, bad]) == [0, 0]
    assert good.draw(with_nan(1)).state == sampler.start().draw(with_nan(1)).state


@pytest.mark.parametrize("draw", [ts.step, ts.draw_batch])
def test_an_interrupt_or_a_fatal_warning_moves_nobody(draw):
    class Interrupted(Refusing):
        def append(self, ids):
            raise KeyboardInterrupt

    quiet = ts.Sampler(seed=0, on_invalid="ignore")
    for other, kind in [
        (quiet.start(grammar=Interrupted([1, 2])), KeyboardInterrupt),
        (ts.Sampler(seed=0).start(), ts.InvalidScoresWarning),
    ]:
        generations = [quiet.start(), other]
        with warnings.catch_warnings(), pytest.raises(kind):
            warnings.simplefilter("error")
            draw(generations, with_nan(2))
        assert positions(generations) == [0, 0]


def test_a_row_that_fails_does_not_also_warn():
    generations = [ts.Sampler(seed=0).start(grammar=Refusing([0])) for _ in range(2)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert list(ts.draw_batch(generations, with_nan(2)).errors) == [0, 1]


@pytest.mark.parametrize("form", ALLOWING_2)
def test_a_grammars_mask_may_have_any_form_that_a_callers_may(form):
    sampler = ts.Sampler(temperature=0)
    generations = [sampler.start(), sampler.start(grammar=giving(ALLOWING_2[form]))]
    assert ts.step(generations, np.zeros((2, V))).tolist() == [0, 2]


@pytest.mark.parametrize("mask", [np.array([4]), [4], np.ones(V, np.int32)])
def test_a_grammar_that_gives_no_bitmask_fails_its_row_alone(mask):
    sampler = ts.Sampler(temperature=0)
    generations = [sampler.start(), sampler.start(grammar=giving(mask))]
    errors = ts.draw_batch(generations, np.zeros((2, V))).errors
    assert "bitmask" in str(errors[1]) and positions(generations) == [1, 0]
