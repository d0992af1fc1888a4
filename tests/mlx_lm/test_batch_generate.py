import mlx.core as mx
import mlx_lm
import numpy as np
import pytest

import tokensampler as ts
from tests.emulator import metal_device
from tests.mlx_lm.loops import CHAINS, LENGTH, PROMPT, expected
from tests.support.tiny_models import EOS, tiny_llama, tiny_tokenizer
from tokensampler.mlx_lm import batch_generate

PROMPTS = [PROMPT, PROMPT[:1], PROMPT[4:13], PROMPT]


def batch(lm, prompts, sampler, max_tokens=LENGTH, **kwargs):
    options = {"max_tokens": max_tokens, "return_token_ids": True, **kwargs}
    return batch_generate(*lm, prompts, sampler, **options).token_ids


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("width", [2, 32])
def test_each_prompt_gets_the_tokens_it_gets_alone(lm, chain, width):
    sampler = ts.Sampler(stages=CHAINS[chain], seed=99)
    seeds, limits = [1, 2, 2**64 - 1, 4], [LENGTH, 3, 11, 17]
    sizes = {"completion_batch_size": width, "prefill_batch_size": width}
    assert batch(lm, PROMPTS, sampler, limits, seeds=seeds, **sizes) == [
        expected(lm[0], sampler, prompt, limit, seed=seed)
        for prompt, limit, seed in zip(PROMPTS, limits, seeds, strict=True)
    ]


def test_one_seed_gives_each_prompt_its_own_stream(lm):
    sampler = ts.Sampler(seed=3)
    got = batch(lm, [PROMPT] * 3, sampler)
    assert got == [expected(lm[0], sampler, stream=row) for row in range(3)]
    assert got[0] != got[1] != got[2]


def test_unseeded_prompts_differ_and_follow_mlx_s_seed(lm):
    def run():
        mx.random.seed(1)
        return batch(lm, [PROMPT] * 2, ts.Sampler())

    first, second = run()
    assert [first, second] == run()
    assert first != second


def test_a_sample_is_replayed_alone_from_what_the_result_tells(lm):
    sampler = ts.Sampler(repetition_penalty=2)
    result = batch_generate(*lm, PROMPTS, sampler, max_tokens=LENGTH, return_token_ids=True)
    assert (
        batch(lm, PROMPTS, sampler, seeds=result.seeds, stream=result.streams) == result.token_ids
    )
    assert batch(lm, PROMPTS[2:3], sampler, seeds=result.seeds[2:3], stream=2) == [
        result.token_ids[2]
    ]
    seeded = sampler.replace(seed=1)
    assert batch(lm, PROMPTS[2:], seeded, stream=2) == batch(lm, PROMPTS, seeded)[2:]


def test_a_batch_resumes_with_the_tokens_of_one_run(lm):
    sampler = ts.Sampler(stages=[ts.BannedTokens([EOS]), *CHAINS["history"]], seed=3)
    whole, cuts = batch(lm, PROMPTS, sampler), [5, 0, 23, 1]
    before = [tokens[:cut] for tokens, cut in zip(whole, cuts, strict=True)]
    for nothing in [], None:
        generated = [tokens or nothing for tokens in before]
        rest = batch(lm, PROMPTS, sampler, [LENGTH - cut for cut in cuts], generated=generated)
        assert [first + second for first, second in zip(before, rest, strict=True)] == whole


def test_by_prompt_a_run_repeats_in_any_batches_and_a_repeated_prompt_differs(lm):
    def run(*batches):
        sampler = ts.Sampler(seed=3)
        return [row for each in batches for row in batch(lm, each, sampler, 8, by_prompt=True)]

    a, b, c = PROMPTS[:3]
    first_a, first_b, first_c, second_a = run([a, b, c, a])
    assert run([c], [b, a], [a]) == [first_c, first_b, first_a, second_a]
    assert first_a != second_a
    options = {"max_tokens": 8, "by_prompt": True}
    result = batch_generate(*lm, [a, a], ts.Sampler(seed=3), **options)
    assert batch(lm, [a], ts.Sampler(), 8, seeds=result.seeds[1:], stream=result.streams[1:]) == [
        second_a
    ]


def spelling(tokens):
    """A processor with state, which forces these tokens and after them masks everything."""
    left = iter(tokens)
    return lambda _, scores: mx.where(mx.arange(scores.shape[-1]) == next(left, -1), 0, -mx.inf)[
        None
    ]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("policy", ["warn", "raise"])
def test_each_prompt_has_its_own_processors_and_a_finished_one_is_not_drawn(lm, policy):
    texts = [[1, EOS], [2, 3, 4], [5, 6, 7, 8, EOS]]
    result = batch_generate(
        *lm,
        PROMPTS[:3],
        ts.Sampler(on_invalid=policy),
        max_tokens=[9, 3, 9],
        logits_processors=[[spelling(text)] for text in texts],
        return_token_ids=True,
    )
    assert result.token_ids == [[1], [2, 3, 4], [5, 6, 7, 8]]
    assert result.finish_reasons == ["stop", "length", "stop"]


def test_on_a_gpu_the_tokens_are_the_same_and_a_finished_row_does_not_raise(lm):
    def run():
        own = [[spelling([1, EOS])], [], []]
        return batch(lm, PROMPTS[:3], samplers, 4, logits_processors=own)

    chains = [{"on_invalid": "raise"}, {"repetition_penalty": 3}, {"top_k": 5}]
    samplers = [ts.Sampler(**chain, seed=1) for chain in chains]
    wanted = run()
    with metal_device():
        assert samplers[0].backend_for(mx.zeros((1, 257))).name == "metal"
        assert run() == wanted


def test_a_prompt_that_fails_is_named_and_the_others_finish(lm):
    sampler, own = ts.Sampler(on_invalid="raise", seed=1), [[], [], [spelling([1, 2])]]
    with pytest.raises(ts.InvalidScoresError, match="prompt 2 failed") as caught:
        batch(lm, [PROMPT] * 3, sampler, [1, LENGTH, LENGTH], logits_processors=own)
    assert list(caught.value.rows) == [2]
    assert caught.value.result.token_ids[1:] == [expected(lm[0], sampler, stream=1), [1, 2]]
    assert caught.value.result.finish_reasons[2] == "error"


def test_a_failing_prompt_makes_no_other_s_hook_run_twice(lm):
    lengths = []
    counting = ts.Sampler(stages=[lambda t, scores: lengths.append(t.size) or scores], seed=1)
    samplers, own = [counting, ts.Sampler(on_invalid="raise")], [[], [spelling([1, 2])]]
    with pytest.raises(ts.InvalidScoresError, match="prompt 1 failed after 2 tokens"):
        batch(lm, [PROMPT] * 2, samplers, 5, logits_processors=own)
    assert lengths == [len(PROMPT) + n for n in range(5)]


@pytest.mark.parametrize("place", ["stage", "processor"])
def test_a_hook_s_own_error_fails_only_its_prompt_and_keeps_its_type(lm, place):
    def fail(tokens, scores):
        if tokens.size == len(PROMPT) + 2:
            raise KeyError("mine")
        return scores

    sampler = ts.Sampler(seed=1)
    failing = ts.Sampler(stages=[fail], seed=1) if place == "stage" else sampler
    own = [[fail] if place == "processor" else [], []]
    with pytest.raises(KeyError, match="mine") as caught:
        batch(lm, [PROMPT] * 2, [failing, sampler], logits_processors=own)
    wanted = expected(lm[0], sampler)
    assert (caught.value.rows, caught.value.result.token_ids) == ((0,), [wanted[:2], wanted])


@pytest.mark.filterwarnings("error")
def test_on_a_gpu_nothing_is_drawn_past_the_end(lm):
    with metal_device():
        own = [[spelling([1, EOS])], [spelling(range(9))]]
        got = batch(lm, PROMPTS[:2], ts.Sampler(seed=1), 9, logits_processors=own)
    assert got == [[1], list(range(9))]


def test_log_probabilities_of_a_bfloat16_model(lm):
    model, options = tiny_llama(), {"max_tokens": 1, "return_logprobs": True}
    model.set_dtype(mx.bfloat16)
    result = batch_generate(model, lm[1], [[7]], ts.Sampler(temperature=0), **options)
    scores = model(mx.array([[7]]))[0, -1]
    assert result.logprobs == [[(scores - mx.logsumexp(scores)).max().item()]]


def test_per_row_settings_and_seeds_go_to_their_prompts(lm):
    rows = {"temperature": [0, 1.5], "top_k": [None, 3], "vocab_size": [257, 99], "seed": [5, 6]}
    alone = [ts.Sampler(**{name: row[i] for name, row in rows.items()}) for i in range(2)]
    assert batch(lm, [PROMPT] * 2, ts.Sampler(**rows)) == [expected(lm[0], s) for s in alone]


def test_each_prompt_may_have_a_sampler_of_its_own_and_a_step_is_one_call(lm, monkeypatch):
    widths, draw = [], ts.draw_batch
    monkeypatch.setattr(
        ts, "draw_batch", lambda rows, *a, **k: widths.append(len(rows)) or draw(rows, *a, **k)
    )
    samplers = [ts.Sampler(stages=chain, seed=seed) for seed, chain in enumerate(CHAINS.values())]
    assert batch(lm, [PROMPT] * 5, samplers) == [expected(lm[0], each) for each in samplers]
    assert widths[0] == 5
    assert len(widths) <= LENGTH + 1


def test_the_result_is_that_of_mlx_lm(lm):
    options = {"return_token_ids": True, "return_logprobs": True, "return_prompt_caches": True}
    theirs = mlx_lm.batch_generate(*lm, PROMPTS, max_tokens=6, **options)
    ours = batch_generate(*lm, PROMPTS, ts.Sampler(temperature=0), max_tokens=6, **options)
    assert type(ours) is type(theirs)
    assert (ours.texts, ours.token_ids) == (theirs.texts, theirs.token_ids)
    np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-5)
    assert [c[0].offset for c in ours.caches] == [c[0].offset for c in theirs.caches]
    assert ours.stats.generation_tokens == theirs.stats.generation_tokens


def test_texts_an_empty_batch_and_the_end_of_text(lm):
    sampler = ts.Sampler(seed=1)
    assert batch(lm, [bytes(PROMPT).decode()], sampler) == [expected(lm[0], sampler)]
    assert batch(lm, [], sampler, seeds=[]) == []
    assert batch((lm[0], tiny_tokenizer()), [PROMPT], sampler) == [expected(lm[0], sampler)]
    assert batch(lm, [PROMPT], ts.Sampler(allowed_tokens=[EOS])) == [[]]


def test_prompt_caches_with_their_tokens(lm):
    sampler = ts.Sampler(stages=CHAINS["hook"], seed=1)
    options = {"max_tokens": 4, "return_prompt_caches": True, "return_token_ids": True}
    first = batch_generate(*lm, [PROMPT], sampler, **options)
    held = PROMPT + first.token_ids[0]
    got = batch(lm, [[7, 8]], sampler, prompt_caches=first.caches, all_tokens=[held])
    assert got == [expected(lm[0], sampler, [*held, 7, 8])]


def test_a_bad_row_harms_no_other(lm):
    model = tiny_llama()
    model.model.embed_tokens.weight[0xFF] = mx.nan
    sampler = ts.Sampler(banned_tokens=[0xFF])
    with pytest.warns(ts.InvalidScoresWarning):
        got = batch((model, lm[1]), [[1, 0xFF], PROMPT], sampler, seeds=[1, 2])
    assert got == [[0] * LENGTH, expected(model, sampler, seed=2)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seeds": [1]}, "seeds must hold one item for each of the 2 prompts"),
        ({"seeds": 1}, "seeds must hold one item for each of the 2 prompts"),
        ({"seeds": [1, -2]}, "seed must be"),
        ({"sampler": ts.Sampler(top_k=[1, 2, 3])}, "settings for 3 rows, but there are 2"),
        ({"sampler": [ts.Sampler()]}, "sampler must hold one item"),
        ({"sampler": [ts.Sampler(), 1]}, "sampler must be"),
        ({"sampler": None}, "sampler must be"),
        ({"prompts": "text"}, "prompts must be a list"),
        ({"prompts": [1, 2]}, "each of prompts must be"),
        ({"prompts": [[1], []]}, "empty prompt"),
        ({"prompts": [[1], [9_999_999]]}, "ids below the model's"),
        ({"stream": [1]}, "stream must hold one item"),
        ({"stream": -1}, "stream must be"),
        ({"generated": [1, 2]}, "each of generated must be"),
        ({"generated": [[1], [999]]}, "ids below the model's"),
        ({"logits_processors": [[]]}, "logits_processors must hold one item"),
        ({"all_tokens": [[1]]}, "all_tokens must hold one item"),
        ({"max_tokens": [1]}, "max_tokens must hold one item"),
        ({"max_tokens": None}, "max_tokens must hold only numbers"),
        ({"seeds": [1, None]}, "seeds must hold only numbers"),
        ({"logits_processors": [lambda tokens, scores: None]}, "MLX scores .* returned NoneType"),
        ({"logits_processors": [lambda tokens, scores: scores[0]]}, r"returned array\(257,\)"),
    ],
)
def test_bad_arguments(lm, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        batch_generate(*lm, **{"prompts": [PROMPT] * 2, "sampler": ts.Sampler(), **arguments})
