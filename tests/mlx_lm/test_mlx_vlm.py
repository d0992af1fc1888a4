"""sample_target and sample_proposal, called by mlx-vlm's own code."""

import importlib
import importlib.util
import inspect
import os
import types

import mlx.core as mx
import numpy as np
import pytest

import tokensampler as ts
from tests.mlx_lm.loops import CHAINS, LENGTH, PROMPT, expected
from tests.mlx_lm.processes import ROOT
from tests.support.tiny_models import CONFIG, EOS, VOCAB_SIZE
from tests.support.tools import missing
from tokensampler.mlx_lm import generation_kwargs

SCORES = 2 * mx.random.normal((2, 6, 300), key=mx.random.key(0))
mx.eval(SCORES)


def vlm(module):
    if importlib.util.find_spec("mlx_vlm") is None:
        missing("mlx-vlm: pip install requests && pip install --no-deps mlx-vlm")
    before = dict(os.environ)
    try:
        return importlib.import_module(f"mlx_vlm.{module}")
    finally:  # it turns transformers' warnings off
        os.environ.clear()
        os.environ.update(before)


@pytest.fixture(scope="module")
def model(lm):
    """mlx-vlm's Llama with the tiny model's weights."""
    llama = vlm("models.llama")
    model = llama.Model(llama.ModelConfig.from_dict({**CONFIG, "vocab_size": VOCAB_SIZE}))
    model.language_model.update(lm[0].parameters())
    return model


def generated(model, **kwargs):
    steps = vlm("generate.ar").generate_step(
        mx.array([PROMPT]), model, None, None, max_tokens=LENGTH, **kwargs
    )
    return [token for token, _ in steps]


def test_generate_step_draws_by_position(lm, model):
    sampler = ts.Sampler(temperature=0.9, top_p=0.95, banned_tokens=[EOS], seed=3)
    wanted = expected(lm[0], sampler)
    assert generated(model, sampler=sampler) == generated(model, sampler=sampler) == wanted
    assert sampler.position == 0


@pytest.mark.parametrize("chain", ["history", "memory"])
def test_history_and_memory_go_through_generation_kwargs(lm, model, chain):
    sampler = ts.Sampler(stages=[ts.BannedTokens([EOS]), *CHAINS[chain]], seed=3)
    with pytest.raises(ValueError, match="generation_kwargs"):
        generated(model, sampler=sampler)
    assert generated(model, **generation_kwargs(sampler)) == expected(lm[0], sampler)


def batch_step(sampler, scores, positions):
    tokens, _ = vlm("generate.ar")._sample_batch_tokens(
        scores, sampler, greedy=False, compute_logprobs=True, top_logprobs_k=0, positions=positions
    )
    assert tokens.dtype == mx.uint32
    return tokens.tolist()


def test_a_row_of_a_batch_gets_the_token_it_gets_alone():
    sampler, positions = ts.Sampler(seed=1), [9, 0, 4, 4, 70, 2]
    assert batch_step(sampler, SCORES[0], positions) == [
        sampler.draw(row, position=position).token.item()
        for row, position in zip(SCORES[0], positions, strict=True)
    ]


def test_unseeded_rows_of_a_batch_are_independent():
    mx.random.seed(0)
    assert len(set(batch_step(ts.Sampler(), mx.zeros((20, 10_000)), [0] * 20))) > 15


def test_a_block_is_drafted_and_verified_as_single_steps():
    dflash = vlm("speculative.dflash")
    sampler, rows, starts = ts.Sampler(top_k=40, seed=5), [0, 3], [7, 2]
    steps = [
        [sampler.draw(SCORES[b, t], stream=rows[b], position=starts[b] + t) for t in range(6)]
        for b in range(2)
    ]
    wanted = [[step.token.item() for step in row] for row in steps]

    drafted = dflash._PositionedDraftSampler(sampler, row_ids=rows, positions=starts)(SCORES[:, :5])
    drafted[1, 2] += 1
    accepted, tokens = dflash._sample_dflash_target_walk(
        SCORES, drafted, sampler, [6, 6], row_ids=rows, base_positions=starts
    )
    assert (accepted, tokens) == ([5, 2], [wanted[0], wanted[1][:3]])


def test_proposals_pick_among_a_drafter_s_candidates():
    config = types.SimpleNamespace(vocab_size=300, hidden_size=4, selector_rank=2, selector_top_k=8)
    selector = vlm("speculative.drafters.dflash2.dflash2").CandidateSelector(config)
    selector.hidden_projection.weight *= 0

    def path(**settings):
        proposer = vlm("speculative.dflash")._PositionedDraftSampler(
            ts.Sampler(**settings), row_ids=[0, 1], positions=[3, 3]
        )
        return selector.select(mx.ones((2, 6, 4)), SCORES, mx.array([1, 2]), proposer).tolist()

    assert path(temperature=0) == SCORES.argmax(-1).tolist()
    assert path(seed=1) == path(seed=1) != path(seed=2)
    # The candidates' columns are not token ids, so stages that name ids must pass them by.
    assert path(seed=1, banned_tokens=range(7), vocab_size=4) == path(seed=1)


def test_the_manual_names_the_drafters_that_do_not_tell_the_position():
    drafters = {"dflash": "DFlash", "mtp": "MTP", "eagle3": "EAGLE-3"}
    manual = (ROOT / "docs" / "mlx-lm.md").read_text(encoding="utf-8").splitlines()
    for module, name in drafters.items():
        tells = "sample_target" in inspect.getsource(vlm(f"speculative.{module}"))
        (line,) = (line for line in manual if line.startswith("|") and name in line)
        assert ("sample_target" in line) == tells


def test_bad_arguments():
    with pytest.raises(ValueError, match="one entry for each row"):
        ts.Sampler().sample_target(SCORES[0], row_ids=[0], positions=[0])
    with pytest.raises(ValueError, match="seed must be one integer"):
        ts.Sampler(seed=[1, 2]).sample_target(SCORES[:, 0], row_ids=[0, 0], positions=[0, 0])


@pytest.mark.parametrize("temperature", [0.7, 1, 3, 50])
def test_p_less_keeps_the_same_tokens(temperature):
    theirs = np.isfinite(np.array(vlm("sample_utils").apply_p_less(SCORES, temperature)))
    ours = ts.Sampler(temperature=temperature, p_less=True).probs(SCORES) > 0
    assert np.array_equal(ours, theirs) and not theirs.all()
