"""Bans, minimum lengths, thinking budgets and the penalties' options, on rows to check by eye."""

import numpy as np
import pytest

import tokensampler as ts
from tests.sampler.frameworks import normal
from tests.support.tiny_models import tiny_tokenizer


@pytest.fixture(params=["cpu", "reference"])
def kept(request):
    """The ids of six that can be drawn after a text, through an array and through a Generation."""

    def kept(stages, prompt, generated=(), **others):
        sampler, scores = ts.Sampler(stages=stages, backend=request.param), np.zeros(6)
        probs = sampler.probs(
            scores, tokens=[*prompt, *generated], position=len(generated), **others
        )
        stepped = sampler.start(prompt, generated=generated).draw(scores, probs=True, **others)
        assert probs.tolist() == stepped.probs.tolist()
        return np.flatnonzero(probs).tolist()

    return kept


def test_banned_sequences(kept):
    stages = [ts.BannedSequences([[0], [1, 2], [3, 1, 4], [5, 1, 5], [1, 99]])]
    assert kept(stages, []) == kept(stages, [1, 3]) == [1, 2, 3, 4, 5]
    assert kept(stages, [1]) == [1, 3, 4, 5]
    assert kept(stages, [3], [1]) == [1, 3, 5]


def test_phrases_are_banned_with_and_without_a_space():
    tokenizer = tiny_tokenizer()
    stage = ts.BannedSequences.from_phrases(["ab", " c"], tokenizer)
    assert {bytes(ids) for ids in stage.sequences} == {b"ab", b" ab", b"c", b" c"}
    for phrases in "ab", [[1]], [" "]:
        with pytest.raises((TypeError, ValueError), match="phrases must"):
            ts.BannedSequences.from_phrases(phrases, tokenizer)


def test_no_repeat_ngram(kept):
    text = [1, 2, 3, 0, 2, 4, 1, 2]
    assert kept([ts.NoRepeatNGram(1)], text) == [5]
    assert kept([ts.NoRepeatNGram(2)], text) == [0, 1, 2, 5]
    assert kept([ts.NoRepeatNGram(3)], text) == [0, 1, 2, 4, 5]
    assert kept([ts.NoRepeatNGram(2, window=4)], text) == [0, 1, 2, 3, 5]
    assert kept([ts.NoRepeatNGram(2, window=3)], text) == list(range(6))
    assert ts.Sampler(no_repeat_ngram_size=2, penalty_window=1).stages == (ts.NoRepeatNGram(2),)


def test_bans_equal_those_of_transformers():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    rng, scores = np.random.default_rng(0), torch.tensor(normal(1, 9))
    words = [rng.integers(0, 4, n).tolist() for n in (1, 2, 2, 3, 3, 3, 4)]
    pairs = [(ts.NoRepeatNGram(n), transformers.NoRepeatNGramLogitsProcessor(n)) for n in (1, 2, 4)]
    pairs.append((ts.BannedSequences(words), transformers.NoBadWordsLogitsProcessor(words)))
    for stage, processor in pairs:
        for length in range(4, 60):
            ids = torch.tensor(rng.integers(0, 4, (1, length)))
            ours = ts.Sampler(stages=[stage]).kept_mask(scores, prompt=ids)
            assert ours.tolist() == processor(ids, scores.clone()).isfinite().tolist()


def test_min_tokens(kept):
    stages = [ts.MinTokens(2, [0, 5, 99])]
    assert kept(stages, [1, 1, 1], [1]) == [1, 2, 3, 4]
    assert kept(stages, [], [1, 1]) == list(range(6))


def test_a_minimum_length_gives_way_to_a_finished_grammar():
    a, end = 1, 2
    generation = ts.Sampler(min_tokens=3, end_tokens=[end], on_invalid="raise").start()
    for allowed in a, end:
        generation.step(np.zeros(4), mask=np.int32([1 << allowed]))
    assert generation.tokens == [a, end]


def test_unseeded_calls_count_towards_a_minimum_length():
    sampler, scores = ts.Sampler(min_tokens=2, end_tokens=[0]), np.float32([99, 0])
    assert [sampler(scores) for _ in range(3)] == [1, 1, 0]
    rows = np.stack([scores] * 2)
    assert sampler.sample_target(rows, row_ids=[0, 0], positions=[1, 2]).tolist() == [1, 0]


def test_thinking_budget(kept):
    stages, everything = [ts.ThinkingBudget(2, start=[1], end=[2, 3])], list(range(6))
    assert kept(stages, [0], [0, 0, 0]) == everything  # it is not thinking
    assert kept(stages, [0], [1, 0]) == everything
    assert kept(stages, [0], [1, 0, 0]) == kept(stages, [0], [1, 0, 1]) == [2]
    assert kept(stages, [0], [1, 0, 0, 2]) == kept(stages, [0], [1, 0, 2]) == [3]
    assert kept(stages, [0], [1, 0, 0, 2, 3]) == kept(stages, [], [1, 2, 3, 0, 0]) == everything
    assert kept(stages, [1, 0, 0, 0], [0]) == everything  # the prompt's tokens are not counted
    assert kept(stages, [1, 2, 3, 1], [0, 0]) == [2]
    assert kept([ts.AllowedTokens([0]), *stages], [1], [0, 0]) == [2]
    assert kept(stages, [1], [0, 0], mask=np.int32([0b110000])) == [4, 5]


def test_a_penalty_can_spare_the_prompt():
    end, scores = 1, np.float32([2, 3])
    sampler = ts.Sampler(temperature=0, presence_penalty=1.5)
    assert sampler.start([end]).step(scores) == 0
    generation = sampler.replace(penalize_prompt=False).start([end])
    assert [generation.step(scores) for _ in range(2)] == [end, 0]


@pytest.mark.parametrize("stage", [ts.RepetitionPenalty, ts.FrequencyPenalty, ts.DRY])
@pytest.mark.parametrize("window", [None, 4])
def test_sparing_the_prompt_is_leaving_it_out(stage, window):
    prompt, generated, scores = [1, 2, 3, 1, 2, 4], [5, 1, 2, 0, 1, 2], normal(6)
    ours = ts.Sampler(stages=[stage(1.7, window=window, penalize_prompt=False)])
    right = ts.Sampler(stages=[stage(1.7, window=window)]).probs(scores, tokens=generated)
    assert ours.probs(scores, tokens=prompt + generated, position=6).tolist() == right.tolist()


@pytest.mark.parametrize("offset", [0, 10, -50])
def test_a_normalized_penalty_does_not_depend_on_an_offset(offset):
    sampler = ts.Sampler(stages=[ts.RepetitionPenalty(1.3, normalized=True)])
    probs = sampler.probs(np.array([1, 0.5, 0]) + offset, tokens=[0])
    assert probs[0] == pytest.approx(0.456, abs=1e-3)


def test_xtc_spares_the_end_tokens():
    scores = np.float32([2, 3])
    assert ts.Sampler(xtc_probability=1).probs(scores)[1] == 0
    spared = ts.Sampler(xtc_probability=1, end_tokens=[1]).probs(scores)
    assert spared[1] == pytest.approx(0.73, abs=0.01)


def test_a_bias_as_json_spells_it():
    assert ts.Sampler(logit_bias={"97": -100}).stages == (ts.LogitBias({97: -100}),)
