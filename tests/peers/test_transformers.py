"""transformers gets our scores as float64, so that its own rounding does not move a cut."""

import numpy as np
import pytest

import tokensampler as ts
from tests.peers.compare import assert_same, likely_history, softmax, with_ties

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")

STAGES = [
    (ts.Temperature(0.7), hf.TemperatureLogitsWarper(0.7)),
    (ts.TopK(20, keep_ties=True), hf.TopKLogitsWarper(20)),
    (ts.TopP(0.8), hf.TopPLogitsWarper(0.8)),
    (ts.TopP(0.3, min_tokens_to_keep=4), hf.TopPLogitsWarper(0.3, min_tokens_to_keep=4)),
    (ts.MinP(0.05), hf.MinPLogitsWarper(0.05)),
    (ts.MinP(0.5, min_tokens_to_keep=4), hf.MinPLogitsWarper(0.5, min_tokens_to_keep=4)),
    (ts.Typical(0.8, keep_ties=True), hf.TypicalLogitsWarper(0.8)),
    (
        ts.Typical(0.2, keep_ties=True, min_tokens_to_keep=4),
        hf.TypicalLogitsWarper(0.2, min_tokens_to_keep=4),
    ),
    (ts.Epsilon(3e-4), hf.EpsilonLogitsWarper(3e-4)),
    (ts.Epsilon(0.2, min_tokens_to_keep=4), hf.EpsilonLogitsWarper(0.2, min_tokens_to_keep=4)),
    (ts.Eta(2e-3), hf.EtaLogitsWarper(2e-3)),
    (ts.Eta(0.5, min_tokens_to_keep=4), hf.EtaLogitsWarper(0.5, min_tokens_to_keep=4)),
    (ts.TopH(0.4), hf.TopHLogitsWarper(0.4)),
    (ts.TopH(0.9), hf.TopHLogitsWarper(0.9)),
    (ts.RepetitionPenalty(1.3), hf.RepetitionPenaltyLogitsProcessor(1.3)),
    (ts.RepetitionPenalty(1.3, window=5), hf.RepetitionPenaltyLogitsProcessor(1.3, 195)),
]
CHAINS = [
    dict(temperature=0.6, top_k=20, top_p=0.95),
    dict(temperature=1.5, top_k=0, top_p=0.7, min_p=0.02, repetition_penalty=1.2),
    dict(temperature=1.4, top_h=0.8, top_k=30, top_p=0.95, min_p=0.01, typical_p=0.9),
    dict(temperature=1.2, top_k=500, typical_p=0.95, epsilon_cutoff=3e-3, eta_cutoff=0.05),
]


def theirs(processor, rows, history):
    return softmax(processor(torch.tensor(history), torch.tensor(rows).double()))


def processors_of_generate(config):
    """What generate() builds from a config, after it has filled in its defaults."""
    size = dict(vocab_size=8, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    model = hf.GPT2LMHeadModel(hf.GPT2Config(**size))
    config, _ = model._prepare_generation_config(config)
    model._prepare_special_tokens(config, device="cpu")
    return model._get_logits_processor(config, input_ids_seq_length=1, device="cpu")


@pytest.mark.parametrize(("stage", "processor"), STAGES, ids=[repr(s) for s, _ in STAGES])
def test_stage(stage, processor, rows):
    history = likely_history(rows)
    ours = ts.Sampler(stages=[stage]).probs(rows, tokens=history)
    assert_same(ours, theirs(processor, rows, history), rows)


@pytest.mark.parametrize("settings", CHAINS, ids=str)
def test_order(settings, rows):
    history = likely_history(rows)
    processors = processors_of_generate(hf.GenerationConfig(do_sample=True, **settings))
    ours = ts.Sampler(order="transformers", **settings).probs(rows, tokens=history)
    assert_same(ours, theirs(processors, rows, history), rows)


@pytest.mark.parametrize(
    "settings",
    [{}, dict(temperature=2.0), dict(top_k=0, typical_p=0.7), dict(top_k=0, epsilon_cutoff=0.01)],
    ids=str,
)
def test_generation_config_has_the_same_defaults_and_ties(settings, rows):
    rows, history = with_ties(rows), likely_history(rows)
    config = hf.GenerationConfig(do_sample=True, **settings)
    ours = ts.Sampler.from_generation_config(config).probs(rows)
    assert_same(ours, theirs(processors_of_generate(config), rows, history), rows)


@pytest.mark.parametrize("do_sample", [True, False])
def test_generation_config_edits(do_sample, rows):
    history = likely_history(rows)
    best = np.unique(rows.argmax(axis=-1)).tolist()
    config = hf.GenerationConfig(
        do_sample=do_sample,
        repetition_penalty=1.1,
        sequence_bias=[[[token], -2.5] for token in best[3:]],
        suppress_tokens=best[:1],
        bad_words_ids=[[best[1]], [best[2]]],
        eos_token_id=best[2],  # which is never a bad word
    )
    expected = theirs(processors_of_generate(config), rows, history)
    if not do_sample:
        expected = (expected == expected.max(axis=-1, keepdims=True)).astype(float)
    ours = ts.Sampler.from_generation_config(config).probs(rows, tokens=history)
    assert_same(ours, expected, rows)


def test_top_p_cuts_as_many_ties_but_not_the_same_ones(rows):
    rows = with_ties(rows)
    expected = theirs(hf.TopPLogitsWarper(0.8), rows, likely_history(rows))
    assert_same(np.sort(ts.Sampler(top_p=0.8).probs(rows)), np.sort(expected), np.sort(rows))
