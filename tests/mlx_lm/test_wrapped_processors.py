"""transformers' processors inside mlx-lm's loops."""

import mlx.core as mx
import pytest
import torch
from mlx_lm.models.cache import make_prompt_cache
from transformers import (
    LogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    NoRepeatNGramLogitsProcessor,
)

import tokensampler as ts
from tests.mlx_lm.loops import LENGTH, PROMPT, expected, streamed
from tests.support.tiny_models import EOS
from tokensampler import hf
from tokensampler.mlx_lm import batch_generate, generation_kwargs


class Counting(LogitsProcessor):
    """Forces the number of its earlier calls."""

    def __init__(self):
        self.calls = 0

    def __call__(self, input_ids, scores):
        forced = torch.full_like(scores, -torch.inf)
        forced[:, self.calls] = 0
        self.calls += 1
        return forced


@pytest.fixture(params=["stage", "processor"])
def with_hook(request):
    """The sampler and the keyword that put a hook first, in either of the two ways."""

    def arrange(hook, *stages):
        if request.param == "stage":
            return ts.Sampler(stages=[hook, *stages], seed=1), {}
        return ts.Sampler(stages=stages, seed=1), {"logits_processors": [hook]}

    return arrange


def test_a_processor_sees_the_prompt_with_a_draft_or_a_cache(lm, draft, with_hook):
    hook, favoured = hf.wrap(NoRepeatNGramLogitsProcessor(1)), ts.AllowedTokens(range(90, 130))
    sampler, extra = with_hook(hook, favoured)
    wanted = expected(lm[0], ts.Sampler(stages=[hook, favoured], seed=1), length=12)
    assert not set(wanted) & set(PROMPT)

    kwargs = generation_kwargs(sampler, prompt=PROMPT, **extra)
    assert streamed(lm, length=12, draft_model=draft, **kwargs) == wanted
    cache = make_prompt_cache(lm[0])
    lm[0](mx.array([PROMPT[:-2]]), cache=cache)
    kwargs = generation_kwargs(sampler, prompt=PROMPT, **extra)
    assert streamed(lm, PROMPT[-2:], 12, prompt_cache=cache, **kwargs) == wanted

    with pytest.warns(UserWarning, match="prompt=ids"):
        blind = streamed(lm, length=12, draft_model=draft, **generation_kwargs(sampler, **extra))
    assert set(blind) & set(PROMPT)


def test_a_processor_that_counts_from_the_prompt(lm, draft, with_hook):
    hook = hf.wrap(MinNewTokensLengthLogitsProcessor(len(PROMPT), 5, EOS))
    sampler, extra = with_hook(hook, ts.LogitBias({EOS: 100}))
    kwargs = generation_kwargs(sampler, prompt=PROMPT, **extra)
    assert len(streamed(lm, draft_model=draft, **kwargs)) == 5


def test_a_stateful_processor_is_fresh_for_each_request(lm, with_hook):
    original = Counting()
    sampler, extra = with_hook(hf.wrap(original))
    counted = list(range(LENGTH))
    for _ in range(2):
        assert streamed(lm, **generation_kwargs(sampler, **extra)) == counted
    options = {"max_tokens": LENGTH, "return_token_ids": True, **extra}
    assert batch_generate(*lm, [PROMPT, [1]], sampler, **options).token_ids == [counted] * 2
    assert original.calls == 0


@pytest.mark.parametrize("drafted", [1, 3])
def test_a_stateful_processor_raises_on_a_rewind(lm, draft, with_hook, drafted):
    sampler, extra = with_hook(hf.wrap(Counting()))
    kwargs = generation_kwargs(sampler, prompt=PROMPT, **extra)
    with pytest.raises(ValueError, match="Counting"):
        streamed(lm, draft_model=draft, num_draft_tokens=drafted, **kwargs)
