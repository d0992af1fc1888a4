import mlx.core as mx
import pytest
from mlx_lm.models.cache import make_prompt_cache

import tokensampler as ts
from tests.mlx_lm.controls import LENGTH, MARKERS, OPENED, STAGES, on_the_cpu, request
from tests.mlx_lm.loops import streamed
from tests.support.tiny_models import EOS
from tokensampler.mlx_lm import batch_generate, generation_kwargs


@pytest.mark.parametrize("name", STAGES)
def test_a_seed_gives_one_text_with_a_draft_a_cache_and_after_resuming(lm, draft, name):
    sampler, grammar = request(name, lm[1])
    wanted = on_the_cpu(lm[0], sampler, grammar)
    assert (wanted == on_the_cpu(lm[0], *request("plain", lm[1]))) == (name in ("plain", "raise"))

    def run(shown=OPENED, generated=(), **options):
        kwargs = generation_kwargs(sampler, prompt=OPENED, generated=generated, grammar=grammar)
        return streamed(lm, [*shown, *generated], LENGTH - len(generated), **options, **kwargs)

    assert run() == wanted
    for drafted in 1, 4:
        assert run(draft_model=draft, num_draft_tokens=drafted) == wanted
    assert run(generated=wanted[:6]) == wanted[6:]
    cache = make_prompt_cache(lm[0])
    lm[0](mx.array([OPENED[:-1]]), cache=cache)
    assert run(OPENED[-1:], prompt_cache=cache) == wanted


def test_each_prompt_of_a_batch_has_its_own_controls(lm):
    samplers, grammars = zip(*(request(name, lm[1]) for name in STAGES), strict=True)
    options = {"grammar": grammars, "max_tokens": LENGTH, "return_token_ids": True}
    result = batch_generate(*lm, [OPENED] * len(STAGES), samplers, **options)
    assert result.token_ids == [on_the_cpu(lm[0], *x) for x in zip(samplers, grammars, strict=True)]
    assert result.looped == [("answer",) * (name == "RepetitionLimit") for name in STAGES]


@pytest.mark.parametrize("drafting", [False, True])
def test_a_pair_tells_which_phases_a_loop_ended(lm, draft, drafting):
    def run(*stages):
        kwargs = generation_kwargs(ts.Sampler(stages=stages), prompt=OPENED)
        tokens = streamed(lm, OPENED, draft_model=draft if drafting else None, **kwargs)
        return bytes(tokens), kwargs["sampler"].looped

    limit, thinking = ts.RepetitionLimit(3, [EOS]), ts.Thinking(lm[1], markers=MARKERS)
    assert run(limit, ts.AllowedTokens([97])) == (b"aaa", ("answer",))
    assert run(limit, thinking, ts.AllowedTokens([97])) == (b"aaa>aaa", ("thinking", "answer"))
    assert run(limit, ts.AllowedTokens([EOS])) == (b"", ())


def test_a_control_that_is_not_given_the_prompt_is_warned_of(lm):
    kwargs = generation_kwargs(ts.Sampler(thinking=ts.Thinking(lm[1], markers=MARKERS)))
    with pytest.warns(UserWarning, match="controls.*prompt=ids"):
        streamed(lm, OPENED[-1:], 2, **kwargs)
