"""score under the ids that a rollout kept, against torch's log_softmax over them."""

import numpy as np
import pytest

import tokensampler as ts
from tests.sampler.frameworks import normal
from tests.support.tiny_models import tiny_tokenizer

torch = pytest.importorskip("torch")

SIZE, LENGTH, PROMPT = 70, 6, [3, 60]
SCORES = 3 * normal(2, LENGTH, SIZE)
CHAINS = {
    "cuts": [ts.Temperature(0.7), ts.TopK(20), ts.TopP(0.9)],
    "greedy": [ts.Temperature(0)],
    "edits": [ts.RepetitionPenalty(1.5), ts.LogitBias({1: 4}), ts.MinP(0.05), ts.Temperature(2)],
    "coins": [ts.XTC(0.5, 0.05)],
    "memory": [ts.Mirostat(3)],
    "masks": [
        ts.NoRepeatNGram(1),
        ts.BannedTokens([62]),
        ts.ThinkingBudget(2, start=[60], end=[62]),
    ],
    "control": [ts.AllowedTokens([1, 2]), ts.RepetitionLimit(2, [9])],
}


def roll_out(sampler):
    """The tokens, their log-probabilities, and the ids kept at each."""
    starts = [sampler.start(PROMPT, seed=1, stream=row) for row in range(len(SCORES))]
    draws = [
        [start.draw(row, logprobs=0, probs=True) for row in scores]
        for start, scores in zip(starts, SCORES, strict=True)
    ]
    kept = [[np.flatnonzero(draw.probs) for draw in row] for row in draws]
    tokens = np.array([start.tokens for start in starts])
    return tokens, np.array([[draw.logprob for draw in row] for row in draws]), kept


@pytest.mark.parametrize("stages", CHAINS.values(), ids=CHAINS)
def test_it_is_what_the_rollout_reported_and_finite_after_any_change(stages):
    sampler = ts.Sampler(stages=stages)
    tokens, logprobs, kept = roll_out(sampler)
    scored = sampler.score(SCORES, tokens, prompt=PROMPT, kept=kept)
    np.testing.assert_allclose(scored.logprob, logprobs, atol=1e-5)
    assert scored.kept.tolist() == [list(map(len, row)) for row in kept]
    moved = torch.tensor(-50 * SCORES, requires_grad=True)
    logprob = sampler.score(moved, tokens, prompt=PROMPT, kept=kept).logprob
    logprob.sum().backward()
    assert logprob.isfinite().all() and moved.grad.isfinite().all()


def test_each_phase_keeps_its_own_temperature():
    thought = ts.Sampler(temperature=2, top_k=9)
    thinking = ts.Thinking(tiny_tokenizer(), budget=2, markers=("<", ">"), sampler=thought)
    sampler = ts.Sampler(temperature=0.8, top_k=5, thinking=thinking)
    tokens, logprobs, kept = roll_out(sampler)
    assert (tokens == ord(">")).any(axis=1).all()
    scored = sampler.score(SCORES, tokens, prompt=PROMPT, kept=kept)
    np.testing.assert_allclose(scored.logprob, logprobs, atol=1e-5)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("scale", [0.5, -20])  # at -20, most tokens drawn have no weight left
def test_values_and_gradients_after_the_weights_have_moved(backend, scale):
    sampler = ts.Sampler(stages=CHAINS["cuts"], backend=backend)
    tokens, _, kept = roll_out(sampler)
    ours, theirs = (torch.tensor(scale * SCORES, requires_grad=True) for _ in range(2))
    flags = torch.tensor(sampler.kept_mask(SCORES, tokens))
    expected = (theirs / 0.7).masked_fill(~flags, -torch.inf).log_softmax(-1)
    expected = expected.gather(-1, torch.tensor(tokens)[..., None])[..., 0]
    logprob = sampler.score(ours, tokens, kept=kept).logprob
    (logprob.sum() + expected.sum()).backward()
    torch.testing.assert_close(logprob, expected, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-4)


def test_every_form_of_kept():
    sampler, scores = ts.Sampler(top_k=1), np.zeros((2, 2, 4), np.float32)
    tokens, expected = [[0, 3], [-1, 1]], np.log([[1 / 2, 1], [1, 1 / 3]])
    padded = np.array([[[0, 2, -1], [3, -1, -1]], [[-1, -1, -1], [0, 1, 3]]])
    flags = (padded[..., None] == np.arange(4)).any(axis=2)
    lists = [[[0, 2], [3]], [[0, 1, 3]]]
    for kept in lists, padded, torch.tensor(padded), flags, flags * 1, flags * 1.0:
        np.testing.assert_allclose(sampler.score(scores, tokens, kept=kept).logprob, expected, 1e-6)
    one = sampler.score(scores[0], [0, 1], kept=[[0, 2], [3]])
    assert one.logprob.tolist() == pytest.approx([np.log(1 / 2), -np.inf])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"kept": 5}, TypeError, "has 5 in place of a list"),
        ({"kept": [[[0], [0]]] * 2}, ValueError, "has 2 for 1 sequences"),
        ({"kept": [[[0]]]}, ValueError, "1 sets for the 2 tokens of sequence 0"),
        ({"kept": [[0, 0]]}, TypeError, r"one set has shape \(\)"),
        ({"kept": [[[0], [0.5]]]}, TypeError, "dtype float64"),
        ({"kept": [[[0], []]]}, ValueError, "one set is empty"),
        ({"kept": [[[0], [4]]]}, ValueError, "which is 4, but holds 4"),
        ({"kept": [[[0], [0]]], "mask": np.int32([1])}, ValueError, "pass it alone"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        ts.Sampler().score(np.zeros((1, 2, 4)), [[0, 0]], **arguments)


@pytest.mark.parametrize(
    "stage",
    [
        ts.DynamicTemperature(0.5, 1),
        ts.AdaptiveP(0.5),
        ts.RepetitionPenalty(2, normalized=True),
        lambda tokens, scores: scores,
    ],
)
def test_a_stage_that_reads_the_whole_row_is_refused(stage):
    with pytest.raises(ValueError, match="cannot be scored under kept="):
        ts.Sampler(stages=[stage]).score(np.zeros((1, 4)), [0], kept=[[0]])
