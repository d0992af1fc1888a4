import threading

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.sample_utils import make_sampler as stock_sampler

import tokensampler as ts
from tests.emulator import metal_device
from tests.mlx_lm.loops import CHAINS, LENGTH, PROMPT, expected, responses, streamed, text_of
from tests.support.tiny_models import EOS, VOCAB_SIZE, tiny_llama
from tokensampler.arrays.tracing import is_scheduled
from tokensampler.mlx_lm import generation_kwargs


@pytest.fixture(params=CHAINS)
def sampler(request):
    return ts.Sampler(stages=[ts.BannedTokens([EOS]), *CHAINS[request.param]], seed=7)


def force(token):
    return lambda tokens, scores: mx.where(mx.arange(VOCAB_SIZE) == token, scores, -mx.inf)


def test_plain_and_streamed(lm, sampler):
    tokens = expected(lm[0], sampler)
    assert len(tokens) == LENGTH
    assert streamed(lm, **generation_kwargs(sampler)) == tokens
    text = mlx_lm.generate(*lm, PROMPT, max_tokens=LENGTH, **generation_kwargs(sampler))
    assert text == text_of(lm[1], tokens)
    assert sampler.position == 0


@pytest.mark.parametrize("drafted", [0, 1, 2, 5, 40])
def test_any_number_of_draft_tokens(lm, draft, sampler, drafted):
    kwargs = generation_kwargs(sampler, prompt=PROMPT)
    got = responses(lm, draft_model=draft, num_draft_tokens=drafted, **kwargs)
    assert [r.token for r in got] == expected(lm[0], sampler)
    assert (sum(r.from_draft for r in got) > 0) == (drafted > 0)


@pytest.mark.parametrize("drafted", [1, 2])
def test_drafts_when_the_first_token_repeats_the_prompt(lm, draft, drafted):
    def repeat_first(tokens, scores):
        return force(PROMPT[-1])(tokens, scores) if tokens.size == len(PROMPT) else scores

    sampler = ts.Sampler(stages=[repeat_first], seed=1)
    kwargs = generation_kwargs(sampler, prompt=PROMPT)
    got = streamed(lm, draft_model=draft, num_draft_tokens=drafted, **kwargs)
    assert got == expected(lm[0], sampler)


def test_the_one_case_that_hides_the_position_is_refused(lm, draft):
    kwargs = generation_kwargs(ts.Sampler(allowed_tokens=PROMPT[-1:], seed=1))
    with pytest.raises(ValueError, match="num_draft_tokens=0"):
        streamed(lm, draft_model=draft, num_draft_tokens=0, **kwargs)


@pytest.mark.parametrize("seed", [3, None])
def test_an_identical_draft_is_always_accepted_unlike_with_the_stock_sampler(lm, seed):
    def accepted(**kwargs):
        mx.random.seed(0)
        got = responses(lm, length=64, draft_model=lm[0], num_draft_tokens=3, **kwargs)
        return sum(r.from_draft for r in got) / len(got)

    assert accepted(**generation_kwargs(ts.Sampler(banned_tokens=[EOS], seed=seed))) == 48 / 64
    assert accepted(sampler=stock_sampler(1.0)) < 0.4


@pytest.mark.parametrize("cached", [5, len(PROMPT) - 1])
@pytest.mark.parametrize("drafting", [False, True])
def test_prompt_cache(lm, draft, sampler, cached, drafting):
    cache = []
    for model in [lm[0], draft][: 1 + drafting]:
        layers = make_prompt_cache(model)
        model(mx.array([PROMPT[:cached]]), cache=layers)
        cache += layers
    kwargs = generation_kwargs(sampler, prompt=mx.array([PROMPT]))
    kwargs |= {"prompt_cache": cache, "draft_model": draft if drafting else None}
    assert streamed(lm, PROMPT[cached:], **kwargs) == expected(lm[0], sampler)


def test_a_batch_that_others_join_and_leave(lm, sampler):
    generator = BatchGenerator(lm[0])
    # step at which it joins: prompt, length, seed
    plan = {0: (PROMPT, LENGTH, 1), 1: ([5, 6], 3, 2), 6: (PROMPT[:9], 9, 3), 7: (PROMPT, 20, 1)}
    wanted, got, widths = {}, {}, set()
    (stranger,) = generator.insert([PROMPT[3:]], [1000], samplers=[stock_sampler(1.0)])
    for step in range(40):
        if step in plan:
            prompt, length, seed = plan[step]
            kwargs = generation_kwargs(sampler, seed=seed)
            (uid,) = generator.insert(
                [prompt],
                [length],
                samplers=[kwargs["sampler"]],
                logits_processors=[kwargs["logits_processors"]],
            )
            wanted[uid] = expected(lm[0], sampler, prompt, length, seed=seed)
        if step == 12:
            generator.remove([stranger])
        _, generated = generator.next()
        widths.add(len(generated))
        for response in generated:
            got.setdefault(response.uid, []).append(response.token)
    generator.close()
    del got[stranger]
    assert got == wanted
    assert widths >= {1, 2, 3, 4}


def test_a_prompt_of_embeddings_alone(lm):
    model, sampler = lm[0], ts.Sampler(banned_tokens=[EOS], seed=2)
    embeddings = model.model.embed_tokens(mx.array(PROMPT))
    kwargs = generation_kwargs(sampler) | {"input_embeddings": embeddings, "max_tokens": LENGTH}
    steps = generate_step(mx.array([], mx.int32), model, **kwargs)
    assert [token for token, _ in steps] == expected(model, sampler)


def test_one_nan_does_not_spread(lm):
    model = tiny_llama()
    model.lm_head.weight[3] = mx.nan
    with pytest.warns(ts.InvalidScoresWarning, match="NaN"):
        got = streamed((model, lm[1]), **generation_kwargs(ts.Sampler(seed=4)))
    assert got == expected(lm[0], ts.Sampler(banned_tokens=[3], seed=4))


def test_the_draw_is_from_raw_scores_and_not_from_rounded_logprobs():
    scores = (0.02 * mx.random.normal((1, 500), key=mx.random.key(0))).astype(mx.bfloat16)
    logprobs = scores - mx.logsumexp(scores)
    sampler = ts.Sampler(temperature=0.05, seed=0)
    kwargs, got = generation_kwargs(sampler), []
    for length in range(2, 202):
        assert kwargs["logits_processors"][0](mx.arange(length), scores) is scores
        got.append(kwargs["sampler"](logprobs))
    assert got[0].dtype == mx.uint32
    assert got[0].shape == (1,)
    raw, rounded = (
        sampler.draw(mx.broadcast_to(row, (200, 500)), position=range(200)).token.tolist()
        for row in (scores, logprobs)
    )
    assert mx.concatenate(got).tolist() == raw != rounded


def test_an_unseeded_request_takes_its_seed_from_mlx(lm, draft):
    def run(seed, **kwargs):
        mx.random.seed(seed)
        return streamed(lm, **kwargs, **generation_kwargs(ts.Sampler()))

    assert run(1) == run(1) == run(1, draft_model=draft) != run(2)


def test_an_unseeded_request_tells_the_seed_that_repeats_it(lm):
    sampler = ts.Sampler(repetition_penalty=2)
    kwargs = generation_kwargs(sampler, stream=3)
    assert kwargs["sampler"].seed is None
    got = streamed(lm, **kwargs)
    assert got == expected(lm[0], sampler, seed=kwargs["sampler"].seed, stream=3)


@pytest.mark.parametrize("chain", ["plain", "history", "hook"])
@pytest.mark.parametrize("drafting", [False, True])
def test_a_request_resumes_with_the_tokens_of_one_run(lm, draft, chain, drafting):
    sampler = ts.Sampler(stages=[ts.BannedTokens([EOS]), *CHAINS[chain]], seed=7)
    whole = expected(lm[0], sampler, stream=2)
    prompt, draft = (PROMPT, draft) if drafting else (None, None)
    kwargs = generation_kwargs(sampler, prompt=prompt, stream=2, generated=whole[:9])
    assert streamed(lm, PROMPT + whole[:9], LENGTH - 9, draft_model=draft, **kwargs) == whole[9:]


@pytest.mark.parametrize("prompt", [None, PROMPT])
def test_resuming_needs_the_generated_ids_in_mlx_lm_s_prompt(lm, prompt):
    with pytest.raises(ValueError, match="generated"):
        streamed(lm, **generation_kwargs(ts.Sampler(), prompt=prompt, generated=[1, 2]))


def test_a_pair_made_in_one_thread_runs_in_another(lm):
    sampler, got = ts.Sampler(repetition_penalty=2, seed=5), []
    kwargs = generation_kwargs(sampler, prompt=mx.array(PROMPT) + 0)
    thread = threading.Thread(target=lambda: got.extend(streamed(lm, **kwargs)))
    thread.start()
    thread.join()
    assert got == expected(lm[0], sampler)


def test_on_a_gpu_the_pair_reads_no_token_back():
    """Reading one would stall the GPU."""
    last, scores, lengths = mx.array(PROMPT[-1:]), mx.zeros((1, 9)), (0, 1, 2, 0, 1, 2, 3, 2)
    sampler, output = ts.Sampler(presence_penalty=99, seed=1), mx.arange(3) * 1
    with metal_device():
        kwargs = generation_kwargs(sampler, prompt=PROMPT)
        (process,), sample = kwargs["logits_processors"], kwargs["sampler"]
        got = [
            sample(process(mx.concat([last, output[:n]]) if n else last, scores)) for n in lengths
        ]
        assert not any(map(is_scheduled, [output, *got]))
        got = mx.concat(got).tolist()
    texts = [[*PROMPT, *range(n)] for n in lengths]
    draws = [sampler.draw(scores, position=len(t) - len(PROMPT), tokens=t) for t in texts]
    assert got == [draw.token.item() for draw in draws]


def test_the_history_is_what_the_loop_wrote_even_if_that_is_not_what_was_drawn():
    scores, tokens = mx.zeros((1, 6)), [0, 1]
    sampler = ts.Sampler(presence_penalty=99, seed=1)
    kwargs, drawn = generation_kwargs(sampler), []
    for written in 2, 3, 4, 5:
        drawn.append(kwargs["sampler"](kwargs["logits_processors"][0](mx.array(tokens), scores)))
        assert drawn[-1] == sampler.draw(scores, position=len(tokens) - 2, tokens=tokens).token
        tokens.append(written)
    assert mx.concatenate(drawn).tolist() != tokens[2:]


def test_other_processors_take_effect_wherever_they_are_added(lm):
    def added(change):
        kwargs = generation_kwargs(ts.Sampler(seed=1))
        ours = kwargs["logits_processors"]
        kwargs["logits_processors"] = change(ours) or ours
        return streamed(lm, length=3, **kwargs)

    assert added(lambda ours: ours.append(force(65))) == [65] * 3
    assert added(lambda ours: ours.__iadd__([force(66)])) == [66] * 3
    assert added(lambda ours: ours + [force(67)]) == [67] * 3  # noqa: RUF005
    assert added(lambda ours: [force(68), *ours]) == [68] * 3
    kwargs = generation_kwargs(ts.Sampler(), logits_processors=[force(69)])
    assert streamed(lm, length=3, **kwargs) == [69] * 3


def test_a_history_without_its_prompt_is_warned_of(lm, draft):
    kwargs = generation_kwargs(ts.Sampler(repetition_penalty=2))
    with pytest.warns(UserWarning, match="prompt=ids"):
        streamed(lm, length=2, draft_model=draft, **kwargs)


@pytest.mark.parametrize("second", [PROMPT[:-1], PROMPT[::-1], [1, 2, *PROMPT], PROMPT * 3])
def test_a_pair_refuses_a_second_prompt(lm, second):
    kwargs = generation_kwargs(ts.Sampler(banned_tokens=[EOS], seed=1))
    streamed(lm, length=5, **kwargs)
    with pytest.raises(ValueError, match="call generation_kwargs again"):
        streamed(lm, second, **kwargs)


@pytest.mark.parametrize("drafted", [1, 3])
def test_a_pair_refuses_a_second_prompt_of_which_a_draft_shows_the_same_id(lm, draft, drafted):
    kwargs = generation_kwargs(ts.Sampler(repetition_penalty=2, seed=1), prompt=PROMPT)
    kwargs |= {"draft_model": draft, "num_draft_tokens": drafted}
    streamed(lm, length=5, **kwargs)
    with pytest.raises(ValueError, match="call generation_kwargs again"):
        streamed(lm, [1, 2, PROMPT[-1]], **kwargs)


def test_a_pair_refuses_to_be_shared_or_split(lm):
    sampler = ts.Sampler(seed=1)
    with pytest.raises(ValueError, match="batch_generate"):
        mlx_lm.batch_generate(*lm, [PROMPT, PROMPT], **generation_kwargs(sampler))
    with pytest.raises(ValueError, match="without its logits processor"):
        streamed(lm, sampler=generation_kwargs(sampler)["sampler"])
    with pytest.raises(ValueError, match="without its sampler"):
        streamed(lm, logits_processors=generation_kwargs(sampler)["logits_processors"])


@pytest.mark.parametrize("prompt", [PROMPT[1:], [*PROMPT, 1], PROMPT[::-1]])
def test_a_prompt_that_is_not_the_request_s_is_refused(lm, prompt):
    with pytest.raises(ValueError, match="prompt must be all"):
        streamed(lm, **generation_kwargs(ts.Sampler(), prompt=prompt))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sampler": stock_sampler(1.0)}, "sampler must be"),
        ({"prompt": "text"}, "prompt must be a collection of token ids"),
        ({"stream": -1}, "stream must be"),
        ({"generated": "text"}, "generated must"),
        ({"seed": -1}, "seed must be"),
        ({"seed": [1, 2]}, "seed must be one integer"),
        ({"logits_processors": force(1)}, "logits_processors must be a list"),
        ({"logits_processors": [1]}, "logits_processors must be a list"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        generation_kwargs(**{"sampler": ts.Sampler(), **arguments})


def test_with_its_prompt_a_request_is_the_same_in_any_version_of_mlx_lm(lm, sampler):
    assert streamed(lm, **generation_kwargs(sampler, prompt=PROMPT)) == expected(lm[0], sampler)
