"""Ids from 65,536 on, with real weights, through mlx-lm and through transformers."""

import numpy as np
import pytest

import tokensampler as ts
from benchmarks.real_rows import SMOLLM, XLMR, masked_inputs, real_rows
from tokensampler.testing.checks import EDGE, softmax
from tokensampler.testing.counts import LEVEL, p_value

pytestmark = pytest.mark.model

WIDE, NARROW = 151_936, 49_152
# In order, so that ties rank as before and the cuts keep the same tokens.
HIGH_IDS = np.linspace(EDGE + 1, WIDE - 1, NARROW).astype(np.int64)
PROMPT = "1, 2, 3, 4,"
SETTINGS = {"temperature": 0.5, "top_k": 40, "top_p": 0.9, "seed": 0}
STEPS = 6


def assert_counts_on(tokens, tokenizer):
    assert set(tokens) <= set(HIGH_IDS.tolist())
    assert tokenizer.decode(np.searchsorted(HIGH_IDS, tokens).tolist()) == " 5, 6,"


def test_scattered_smollm_writes_real_text_in_transformers():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from tokensampler import hf

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    high = torch.from_numpy(HIGH_IDS)

    def scatter(module, inputs, scores):
        return scores.new_full((*scores.shape[:-1], WIDE), -torch.inf).index_copy(-1, high, scores)

    model.lm_head.register_forward_hook(scatter)
    model.model.embed_tokens.register_forward_pre_hook(
        lambda _, ids: torch.searchsorted(high, *ids)
    )
    prompt = high[tokenizer.encode(PROMPT)][None]
    output = hf.generate(model, ts.Sampler(**SETTINGS), prompt, max_new_tokens=STEPS)
    assert_counts_on(output[0, -STEPS:].tolist(), tokenizer)


def test_scattered_smollm_writes_real_text_in_mlx_lm():
    mx, mlx_lm = pytest.importorskip("mlx.core"), pytest.importorskip("mlx_lm")
    from mlx_lm.generate import generate_step

    model, tokenizer = mlx_lm.load(SMOLLM)
    high, low = mx.array(HIGH_IDS), mx.array(np.searchsorted(HIGH_IDS, np.arange(WIDE)))

    class Scattered:
        layers = model.layers

        def __call__(self, ids, cache):
            scores = model(low[ids], cache=cache)
            wide = mx.full((*scores.shape[:-1], WIDE), -mx.inf, scores.dtype)
            wide[..., high] = scores
            return wide

    prompt = high[mx.array(tokenizer.encode(PROMPT))]
    steps = generate_step(prompt, Scattered(), sampler=ts.Sampler(**SETTINGS), max_tokens=STEPS)
    assert_counts_on([token for token, _ in steps], tokenizer)


def highest_rows(count):
    """The numbers of the real rows that have the most mass from id 65,536 on."""
    return np.argsort(softmax(real_rows(XLMR))[:, EDGE:].sum(axis=-1))[-count:]


def assert_high_ids_get_their_share(tokens, rows):
    """tokens is [draws, rows]."""
    shares = softmax(rows)[:, EDGE:].sum(axis=-1)
    assert shares.mean() > 0.25
    for drawn, share in zip(tokens.T, shares, strict=True):
        assert p_value(int((drawn >= EDGE).sum()), len(drawn), share) > LEVEL
    # Pooled, the counts vary less than a binomial's with their mean, so this errs on the safe side.
    assert p_value(int((tokens >= EDGE).sum()), tokens.size, shares.mean()) > LEVEL


def test_xlm_roberta_scores_of_rank_3_from_transformers():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from tokensampler import hf

    inputs, places = masked_inputs()
    some = highest_rows(16)[[0, 8]]
    model = transformers.AutoModelForMaskedLM.from_pretrained(XLMR)
    with torch.no_grad():
        scores = model(**{name: tensor[some] for name, tensor in inputs.items()}).logits
    assert scores.shape[0::2] == (2, 250_002)

    tokens = ts.Sampler(top_k=40, seed=1)(scores)
    assert torch.equal(tokens, ts.Sampler(top_k=40, seed=1, backend="reference")(scores))
    assert torch.equal(ts.Sampler(temperature=0)(scores), scores.argmax(-1))
    assert (tokens >= EDGE).any()

    rows, processor = scores[range(2), places[some]], hf.SamplerLogitsProcessor(ts.Sampler(seed=2))
    drawn = [processor(torch.zeros(2, n, dtype=torch.long), rows).argmax(-1) for n in range(1, 301)]
    assert_high_ids_get_their_share(torch.stack(drawn).numpy(), rows.numpy())


def test_xlm_roberta_scores_in_mlx_lms_loop():
    """mlx-lm has no masked models, so its loop replays the rows that transformers computed."""
    mx = pytest.importorskip("mlx.core")
    pytest.importorskip("mlx_lm")
    pytest.importorskip("torch")
    from mlx_lm.generate import generate_step

    rows, laps = real_rows(XLMR)[highest_rows(16)], 16
    steps_of_model = iter(np.tile(np.arange(len(rows)), laps + 1))

    class Replay:
        layers = ()

        def __call__(self, ids, cache):
            return mx.array(rows[next(steps_of_model)])[None, None]

    sampler = ts.Sampler(seed=3)
    steps = generate_step(mx.array([0]), Replay(), sampler=sampler, max_tokens=laps * len(rows))
    tokens = []
    for position, (token, logprobs) in enumerate(steps):
        tokens.append(token)
        if position % 32 == 0:
            oracle = ts.Sampler(seed=3, backend="reference").draw(logprobs, position=position)
            assert token == oracle.token.item()
    assert_high_ids_get_their_share(np.reshape(tokens, (laps, -1)), rows)
