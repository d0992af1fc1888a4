"""A wrapped processor given straight to mlx-lm, and one that was not wrapped."""

import pytest

import tokensampler as ts
from tests.hf.test_wrap import Counter
from tests.support.tiny_models import tiny_llama, tiny_mlx_lm

mlx_lm = pytest.importorskip("mlx_lm")

from transformers import NoRepeatNGramLogitsProcessor  # noqa: E402

from tokensampler import hf  # noqa: E402
from tokensampler.mlx_lm import generation_kwargs  # noqa: E402


def greedy(prompt, hook, **kwargs):
    steps = mlx_lm.stream_generate(
        *tiny_mlx_lm(), list(prompt), max_tokens=8, logits_processors=[hook], **kwargs
    )
    return [step.token for step in steps]


def test_prompt_makes_a_draft_run_see_the_whole_history():
    prompt = list(range(200))
    ngrams = NoRepeatNGramLogitsProcessor(1)
    hook = hf.wrap(ngrams, prompt=prompt)
    plain = greedy(prompt, hook)
    assert min(plain) >= 200 and len(set(plain)) == len(plain)
    for draft in tiny_llama(0), tiny_llama(1):
        assert greedy(prompt, hook, draft_model=draft) == plain
        assert greedy(prompt, hf.wrap(ngrams), draft_model=draft) != plain


def test_a_stateful_processor_serves_requests_in_turn_but_no_draft():
    hook = hf.wrap(Counter())
    for prompt in b"ab", b"ab", b"other":
        assert greedy(prompt, hook) == list(range(8))
    with pytest.raises(ValueError, match="cannot rewind"):
        greedy(b"ab", hook, draft_model=tiny_llama(1))


def test_a_processor_that_was_not_wrapped_is_pointed_to_wrap():
    ngrams = NoRepeatNGramLogitsProcessor(1)
    for kwargs in (
        {"sampler": ts.Sampler(stages=[ngrams])},
        generation_kwargs(ts.Sampler(stages=[ngrams])),
        generation_kwargs(ts.Sampler(), logits_processors=[ngrams]),
    ):
        with pytest.raises(TypeError, match=r"NoRepeatNGramLogitsProcessor .*hf\.wrap"):
            mlx_lm.generate(*tiny_mlx_lm(), "ab", max_tokens=1, **kwargs)
