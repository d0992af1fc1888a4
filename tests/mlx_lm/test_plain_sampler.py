"""`sampler=sampler`, with no companion processor."""

import mlx.core as mx
import mlx_lm
import pytest

import tokensampler as ts
from benchmarks.real_rows import SMOLLM
from tests.mlx_lm.loops import LENGTH, PROMPT, expected, streamed


def test_a_seeded_sampler_counts_its_calls_until_it_is_reset(lm):
    sampler = ts.Sampler(temperature=0.7, top_k=50, top_p=0.9, min_p=0.05, seed=42)
    first = streamed(lm, sampler=sampler)
    assert first == expected(lm[0], sampler)
    assert streamed(lm, sampler=sampler) != first
    sampler.reset()
    assert streamed(lm, sampler=sampler) == first


def test_greedy_is_mlx_lm_s_with_a_draft_and_in_a_batch(lm, draft):
    greedy, wanted = ts.Sampler(temperature=0), streamed(lm)
    assert streamed(lm, sampler=greedy, draft_model=draft) == wanted
    options = {"max_tokens": LENGTH, "return_token_ids": True}
    batch = mlx_lm.batch_generate(*lm, [[1, 2], PROMPT], sampler=greedy, **options)
    assert batch.token_ids[1] == wanted


def test_mlx_s_seed_governs_an_unseeded_sampler(lm):
    def run(seed):
        mx.random.seed(seed)
        return streamed(lm, sampler=sampler)

    sampler = ts.Sampler()
    assert run(1) == run(1) != run(2)


def test_a_penalty_says_how_to_get_its_history(lm):
    with pytest.raises(ValueError, match="generation_kwargs"):
        streamed(lm, sampler=ts.Sampler(repetition_penalty=1.2))


@pytest.mark.model
def test_a_real_model_writes_real_text():
    sampler = ts.Sampler(temperature=0.7, top_k=50, top_p=0.9, min_p=0.05, seed=42)
    text = mlx_lm.generate(*mlx_lm.load(SMOLLM), "1, 2, 3, 4,", max_tokens=5, sampler=sampler)
    assert text.strip() == "5, 6"
