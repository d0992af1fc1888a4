"""score and kept_mask give what the draws of a rollout reported."""

import tracemalloc

import numpy as np
import pytest

import tokensampler as ts
from tests.generation.chains import CHAINS, V, scores_for
from tests.sampler.frameworks import normal
from tests.support.tiny_models import VOCAB_SIZE, tiny_tokenizer
from tokensampler import _core

PROMPTS, LENGTHS, T = [[5, 6, 7, 5, 1], [2], [1, 9, 9]], [10, 4, 7], 10
MASKS = np.random.default_rng(0).integers(0, 2**32, (3, T, V // 32), np.uint32)


def by_row(tokens, scores):
    """A hook that takes one history, or a padded one for each row."""
    return scores + (tokens[..., -1:] % 5) * (scores > 0)


def rollout(sampler, masks=None, left=False):
    """Scores, with NaN at padding, tokens, and the draws by their place."""
    scores, tokens, draws = np.full((3, T, V), np.nan, np.float32), np.full((3, T), -1), {}
    for b, (prompt, length) in enumerate(zip(PROMPTS, LENGTHS, strict=True)):
        generation = sampler.start(prompt, stream=b)
        for t in range(T - length, T) if left else range(length):
            scores[b, t], mask = scores_for(generation), None if masks is None else masks[b, t]
            draws[b, t] = generation.draw(
                scores[b, t], mask=mask, logprobs=0, probs=True, model_logprob=True
            )
            tokens[b, t] = draws[b, t].token
    return scores, tokens, draws


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("masks", "left"), [(None, False), (MASKS, True)], ids=["", "masked"])
@pytest.mark.parametrize("name", CHAINS)
def test_the_numbers_are_those_of_the_draws(framework, name, masks, left):
    sampler = ts.Sampler(stages=[ts.TopK(99), by_row] if name == "hook" else CHAINS[name], seed=1)
    scores, tokens, draws = rollout(sampler, masks, left)
    given = framework.array(scores), framework.array(tokens, "int32")
    scored = sampler.score(*given, prompt=PROMPTS, mask=masks)
    kept = sampler.kept_mask(*given, prompt=PROMPTS, mask=masks)
    assert isinstance(scored.logprob, framework.kind) and framework.dtype(kept) == "bool"
    logprob, plain, entropy, count, drawn, kept = (
        np.asarray(x) for x in (*(getattr(scored, name) for name in scored.__slots__), kept)
    )
    assert drawn.tolist() == tokens.tolist()
    for place, draw in draws.items():
        assert (logprob[place], plain[place]) == (draw.logprob, draw.model_logprob)
        probs = draw.probs[draw.probs > 0]
        assert entropy[place] == pytest.approx(-(probs * np.log(probs)).sum(), abs=1e-5)
        assert kept[place][draw.probs > 0].all() and count[place] == kept[place].sum()
    assert not any(x[tokens < 0].any() for x in (logprob, plain, entropy, count))
    assert kept[tokens < 0].all()


@pytest.mark.parametrize("name", ["plain", "penalties", "mirostat", "adaptive"])
def test_tokens_that_were_not_drawn_equal_the_reference(name):
    scores, tokens = normal(2, 9, V), np.random.default_rng(0).integers(0, 12, (2, 9))
    scores[..., :10] += 5
    ours, right = (
        ts.Sampler(stages=CHAINS[name], seed=1, backend=backend).score(scores, tokens)
        for backend in ("cpu", "reference")
    )
    for field in ours.__slots__:
        np.testing.assert_array_equal(getattr(ours, field), getattr(right, field))
    assert np.isinf(ours.logprob).any() == (name != "penalties")


def test_rollouts_under_a_grammar():
    pytest.importorskip("llguidance")
    from tokensampler.grammar import Grammar

    grammars = [Grammar.regex("[a-f]{2}[0-9]+", tiny_tokenizer()), None]
    sampler, scores = ts.Sampler(top_p=0.9, seed=1), normal(2, 3, VOCAB_SIZE)
    runs = [sampler.start(stream=b, grammar=own) for b, own in enumerate(grammars)]
    right = [[run.draw(row, logprobs=0).logprob for row in scores[b]] for b, run in enumerate(runs)]
    tokens = [run.tokens for run in runs]
    scored = sampler.score(scores, tokens, grammar=grammars)
    assert (scored.logprob.tolist(), scored.drawn.tolist()) == (right, tokens)
    assert sampler.kept_mask(scores, tokens, grammar=grammars)[0].sum() <= 6 + 6 + 10
    with pytest.raises(TypeError, match="each of 2 sequences"):
        sampler.score(scores, tokens, grammar=grammars[:1])


def test_by_hand():
    scores = np.log(np.float32([[0.5, 0.3, 0.2, 1e-30]] * 3))
    scored = ts.Sampler(top_k=2).score(scores, [1, 2, 3])
    assert scored.logprob.tolist() == pytest.approx([np.log(3 / 8), -np.inf, -np.inf])
    assert scored.model_logprob.tolist() == pytest.approx(np.log([0.3, 0.2, 1e-30]))
    assert (scored.kept.tolist(), scored.drawn) == ([2, 2, 2], None)
    each = ts.Sampler(top_k=[1, 2, 3]).kept_mask(scores)
    assert each.tolist() == np.tri(3, 4, dtype=bool).tolist()
    assert ts.Sampler(min_p=0.5).kept_mask(scores[0]).tolist() == [True, True, False, False]


@pytest.mark.parametrize(
    ("given", "as_in_draw"),
    [
        ({}, {"position": range(3)}),
        ({"seed": [4, 5, 6]}, {"seed": [[4], [5], [6]], "position": range(3)}),
        ({"seed": [[4], [5], [6]], "stream": 2}, {"position": range(3)}),
        ({"position": 7}, {"position": [7, 8, 9]}),
        ({"position": [9, 7, 8]}, {}),
        ({"position": [[1], [2], [3]]}, {"position": [[1, 2, 3], [2, 3, 4], [3, 4, 5]]}),
    ],
)
def test_keys(given, as_in_draw):
    sampler, scores = ts.Sampler(seed=1), normal(3, 3, V)
    drawn = sampler.score(scores, np.zeros((3, 3), int), **given).drawn
    assert drawn.tolist() == sampler.draw(scores, **given | as_in_draw).token.tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64])
def test_nothing_of_the_scores_size_is_allocated(dtype):
    scores = normal(2, 64, 20_000).astype(dtype)
    tracemalloc.start()
    ts.Sampler(top_p=0.95, repetition_penalty=1.1).score(scores, np.ones((2, 64), int))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < scores.size / 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ts.Sampler().score(x, np.zeros((2, 4), int)), r"one id for each row.*\(2, 3\)"),
        (lambda x: ts.Sampler().score(x, [[1, 2, 3], [1]]), "pad the shorter ones"),
        (lambda x: ts.Sampler().score(x, np.full((2, 3), 9)), "below V, which is 9"),
        (lambda x: ts.Sampler().score(x, np.zeros((2, 3))), "integer ids"),
        (lambda x: ts.Sampler().score(x[0, 0], 1), r"\[sequences, positions, V\]"),
        (lambda x: ts.Sampler(xtc_probability=0.5).kept_mask(x), "give the seed"),
        (lambda x: ts.Sampler(presence_penalty=1).kept_mask(x), "PresencePenalty.*give the tokens"),
        (lambda x: ts.Sampler(stages=[ts.Mirostat()]).kept_mask(x[0], position=1), "position 0"),
        (lambda x: ts.Sampler(on_invalid="raise").kept_mask(x * np.nan), "row 0, 0 .* NaN"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(normal(2, 3, 9))


def test_a_position_does_not_read_the_whole_history_again(monkeypatch):
    """A native history keeps a penalty's counts up to date. From an array they are made anew."""
    given, native = [], _core.run
    monkeypatch.setattr(_core, "run", lambda *a: given.append(a[6]) or native(*a))
    ts.Sampler(frequency_penalty=1).score(np.zeros((2, T, V)), np.ones((2, T), int))
    histories = [ids for rows in given if rows is not None for ids in rows]
    assert len(histories) == 2 * T and len(set(map(id, histories))) == 2
    assert {type(ids) for ids in histories} == {_core.History}
