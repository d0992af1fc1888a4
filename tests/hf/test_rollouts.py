"""Seeds by prompt, replaying and resuming, and what trainers and harnesses pass to generate."""

import pickle
import warnings

import pytest

import tokensampler as ts
from tests.hf.models import abc_model, by_hand, tiny_model
from tests.support.tiny_models import EOS, tiny_mlx_lm

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tokensampler import hf  # noqa: E402

STEPS = 8
PROMPTS = ["a", "The longest prompt", "bcd", "a"]


def unchanged(tokens, scores):
    return scores


def through_generate(model, sampler, inputs, steps=STEPS, **kwargs):
    return hf.generate(model, sampler, **inputs, max_new_tokens=steps, **kwargs)[
        :, -steps:
    ].tolist()


def through_processor(model, sampler, inputs, steps=STEPS, **kwargs):
    ours = {name: kwargs.pop(name) for name in ("by_prompt", "stream") if name in kwargs}
    processors = [*kwargs.pop("logits_processor", ()), hf.SamplerLogitsProcessor(sampler, **ours)]
    options = {"logits_processor": processors, "do_sample": "num_return_sequences" in kwargs}
    return model.generate(**inputs, max_new_tokens=steps, **options, **kwargs)[:, -steps:].tolist()


both_ways = pytest.mark.parametrize("run", [through_generate, through_processor])
with_and_without_a_hook = pytest.mark.parametrize("hooks", [[], [unchanged]], ids=["", "hook"])


def by_prompt(model, prompt, sample, **settings):
    sampler = ts.Sampler(**settings, seed=1)
    for _ in range(sample + 1):
        start = sampler.start(list(prompt.encode()), by_prompt=True)
    return by_hand(model, sampler, prompt.encode(), STEPS, seed=start.seed, stream=start.stream)


@both_ways
@with_and_without_a_hook
@pytest.mark.parametrize("batches", [[[0, 1, 2, 3]], [[2], [0], [3], [1]], [[1, 0], [3, 2]]])
def test_by_prompt_gives_the_same_at_any_batch_size_and_order(model, encode, run, hooks, batches):
    expected = [by_prompt(model, p, PROMPTS[:i].count(p)) for i, p in enumerate(PROMPTS)]
    assert expected[0] != expected[3]
    sampler = ts.Sampler(stages=hooks, seed=1)
    for batch in batches:
        rows = run(model, sampler, encode(*(PROMPTS[i] for i in batch)), by_prompt=True)
        assert rows == [expected[i] for i in batch]


@both_ways
def test_by_prompt_gives_a_repeated_prompt_new_samples_until_reset(model, encode, run):
    sampler = ts.Sampler(temperature=[0.9, 1.2], seed=1)

    def twice():
        return run(model, sampler, encode("a", "bc"), by_prompt=True, num_return_sequences=2)

    first, second = twice(), twice()
    for rows, samples in (first, (0, 1)), (second, (2, 3)):
        assert rows == [
            by_prompt(model, prompt, sample, temperature=temperature)
            for prompt, temperature in [("a", 0.9), ("bc", 1.2)]
            for sample in samples
        ]
    sampler.reset()
    assert twice() == first
    alone = run(model, ts.Sampler(temperature=1.2, seed=1), encode("bc"), by_prompt=True, stream=3)
    assert alone == second[3:]


@both_ways
def test_by_prompt_reads_what_an_encoder_reads(t5, tokenizer, run):
    def rows(*prompts):
        inputs = tokenizer(prompts, padding=True, padding_side="right", return_tensors="pt")
        sampler = ts.Sampler(temperature=9, seed=1)
        return run(t5, sampler, inputs, by_prompt=True, num_return_sequences=2)

    assert rows("ab", "longer") == rows("ab") + rows("longer")


@both_ways
def test_by_prompt_needs_ids(model, run):
    inputs = {"inputs_embeds": torch.ones(1, 2, 32, dtype=torch.float64)}
    with pytest.raises(ValueError, match="by_prompt=True needs the token ids"):
        run(model, ts.Sampler(seed=1), inputs, by_prompt=True)


def test_by_prompt_gives_the_same_words_as_in_mlx_lm(model, encode):
    pytest.importorskip("mlx_lm")
    from tokensampler.mlx_lm import batch_generate

    def sampler():  # all letters are equally likely, whatever the model
        stages = [lambda tokens, scores: scores * 0, ts.AllowedTokens(range(97, 123))]
        return ts.Sampler(stages=stages, seed=1)

    prompts = [list(prompt.encode()) for prompt in PROMPTS]
    options = {"by_prompt": True, "max_tokens": STEPS, "return_token_ids": True}
    expected = batch_generate(*tiny_mlx_lm(), prompts, sampler(), **options).token_ids
    assert through_generate(model, sampler(), encode(*PROMPTS), by_prompt=True) == expected


def test_a_pickled_processor_keeps_its_options(model, encode):
    processor = hf.SamplerLogitsProcessor(ts.Sampler(seed=1), by_prompt=True, stream=2)
    copy = pickle.loads(pickle.dumps(processor))
    assert repr(copy).endswith("seed=1), by_prompt=True, stream=2)")
    output = model.generate(**encode("a"), logits_processor=[copy], max_new_tokens=STEPS)
    assert output[0, 1:].tolist() == by_prompt(model, "a", 2)


@both_ways
def test_stream_replays_one_sample_alone(model, encode, run):
    sampler = ts.Sampler(presence_penalty=1, seed=1)
    rows = run(model, sampler, encode("a", "bcd"), num_return_sequences=3)
    assert run(model, sampler, encode("bcd"), stream=4) == rows[4:5]
    assert run(model, sampler, encode("bcd"), stream=4, num_return_sequences=2) == rows[4:]
    assert run(model, sampler, encode("bcd", "a"), stream=[5, 1]) == [rows[5], rows[1]]


@pytest.mark.parametrize("options", [{}, {"by_prompt": True, "seeds": 5}, {"seeds": [1, 2]}])
def test_details_replay_each_row(model, encode, options):
    sampler, prompts = ts.Sampler(top_p=0.9), ["a", "bcd"]
    options = {"num_return_sequences": 2, "max_new_tokens": STEPS, **options}
    output, details = hf.generate(model, sampler, encode(*prompts), return_details=True, **options)
    assert len(details) == 4
    for row, each in enumerate(details):
        keys = {"seeds": [each.seed], "stream": each.stream}
        alone = through_generate(model, sampler, encode(prompts[row // 2]), **keys)
        assert alone == [output[row, -STEPS:].tolist()]


def test_a_processor_shows_the_seed_that_it_took(model, encode):
    processor = hf.SamplerLogitsProcessor(ts.Sampler())
    assert processor.seeds == processor.streams == []
    output = model.generate(**encode("a", "b"), logits_processor=[processor], max_new_tokens=STEPS)
    keys = {"seeds": processor.seeds, "stream": processor.streams}
    assert through_generate(model, ts.Sampler(), encode("a", "b"), **keys) == output[:, 1:].tolist()


def test_a_pipeline_reports_and_resumes(model, tokenizer):
    pipe = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
    sampler, options = ts.Sampler(allowed_tokens=[*b"abcdef"]), {"return_full_text": False}
    outputs, details = hf.generate(
        pipe, sampler, PROMPTS, batch_size=3, max_new_tokens=STEPS, return_details=True, **options
    )
    keys = {"seeds": [each.seed for each in details], "stream": [each.stream for each in details]}
    generated = [list(output["generated_text"].encode()[:3]) for (output,) in outputs]
    options |= {"max_new_tokens": STEPS - 3, "batch_size": 2}
    assert hf.generate(pipe, sampler, PROMPTS, generated=generated, **keys, **options) == outputs


@with_and_without_a_hook
def test_generated_resumes_rows_of_different_lengths(model, encode, hooks):
    sampler = ts.Sampler(stages=[*hooks, ts.FrequencyPenalty(-1), ts.TopP(0.9)], seed=1)
    inputs, options = encode("a", "bcd"), {"num_return_sequences": 2}
    rows = through_generate(model, sampler, inputs, **options)
    for nothing in [], None:
        generated = [row[:length] or nothing for length, row in enumerate(rows)]
        resumed = through_generate(model, sampler, inputs, 5, generated=generated, **options)
        assert resumed == [row[length : length + 5] for length, row in enumerate(rows)]


def test_generated_resumes_with_drafts_an_encoder_and_a_processor(model, t5, encode):
    sampler, inputs = ts.Sampler(temperature=3, presence_penalty=1, seed=1), encode("abab")
    (text,) = through_generate(t5, sampler, inputs)
    assert through_generate(t5, sampler, inputs, 5, generated=text[:3]) == [text[3:]]
    (text,) = through_generate(model, sampler, inputs)
    options = {"generated": torch.tensor([text[:3]]), "assistant_model": tiny_model(1)}
    assert through_generate(model, sampler, inputs, 5, **options) == [text[3:]]

    options = {"logits_processor": [hf.SamplerLogitsProcessor(sampler, generated=text[:3])]}
    output = model.generate(torch.tensor([[*b"abab", *text[:3]]]), max_new_tokens=5, **options)
    assert output[0, 4:].tolist() == text
    with pytest.raises(ValueError, match="the prompt followed by generated="):
        model.generate(**inputs, max_new_tokens=5, **options)


@pytest.mark.parametrize(
    ("kwargs", "error", "message"),
    [
        ({"stream": -1}, ValueError, "stream"),
        ({"stream": [0, 0.5]}, TypeError, "stream"),
        ({"stream": [0, 1, 2]}, ValueError, "stream must have one for each of the 2 prompts"),
        ({"generated": "text"}, TypeError, "generated"),
        ({"generated": [[1]]}, ValueError, "generated must have one for each of the 2 prompts"),
        ({"generated": [1], "position_ids": torch.zeros(2, 1)}, ValueError, "extend position_ids"),
        ({"generated": [1], "by_prompt": True, "seeds": 1}, ValueError, "generated= needs stream="),
        ({"by_prompt": 1}, TypeError, "by_prompt must be True or False"),
        ({"return_details": 1}, TypeError, "return_details must be True or False"),
    ],
)
def test_bad_arguments(model, encode, kwargs, error, message):
    with pytest.raises(error, match=message):
        through_generate(model, ts.Sampler(seed=1), encode("a", "b"), **kwargs)


@with_and_without_a_hook
def test_a_stage_with_memory_cannot_resume(model, encode, hooks):
    sampler = ts.Sampler(stages=[*hooks, ts.Mirostat(3)])
    with pytest.raises(ValueError, match="cannot resume"):
        through_generate(model, sampler, encode("a"), generated=[1])


def test_settings_that_are_off_are_accepted(model, encode):
    off = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "typical_p": 1.0}
    off |= {"epsilon_cutoff": 0.0, "eta_cutoff": 0.0, "top_h": 1.0, "penalty_alpha": 0}
    off |= {"do_sample": True, "num_beams": 1, "repetition_penalty": 1.0}
    sampler = ts.Sampler(temperature=0.7, top_k=9, seed=1)
    for kwargs in off, {"generation_config": transformers.GenerationConfig(**off)}:
        tokens = through_generate(model, sampler, encode("a"), **kwargs)
        assert tokens == [by_hand(model, sampler, b"a", STEPS)]


def test_the_models_own_penalty_is_pointed_out_once(encode):
    model = abc_model()
    model.generation_config.repetition_penalty = 1.1

    def chance_of_a(**kwargs):
        options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_scores": True}
        output = hf.generate(model, ts.Sampler(), **encode("a"), **options, **kwargs)
        return output.scores[0][0, 97].exp().item()

    with pytest.warns(UserWarning, match="repetition_penalty=None") as caught:
        assert chance_of_a() == pytest.approx(0.602, abs=1e-3)
    assert [each.filename for each in caught] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert chance_of_a(repetition_penalty=None) == pytest.approx(0.665, abs=1e-3)
        assert chance_of_a(repetition_penalty=1.1) == pytest.approx(0.602, abs=1e-3)


@both_ways
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("repetition_penalty", 1.1),
        ("no_repeat_ngram_size", 2),
        ("min_new_tokens", 2),
        ("sequence_bias", [[[97], 1.0]]),
        ("bad_words_ids", [[97, 98]]),
        ("suppress_tokens", [97]),
        ("begin_suppress_tokens", [97]),
    ],
)
def test_any_edit_that_only_the_model_asks_for_is_pointed_out(model, encode, run, name, value):
    setattr(model.generation_config, name, value)
    with pytest.warns(UserWarning, match=f"pass {name}=None") as caught:
        run(model, ts.Sampler(), encode("a"), 3)
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run(model, ts.Sampler(), encode("a"), 3, **{name: value})


def nothing_after_a_full_stop(input_ids, scores):
    return scores.masked_fill((input_ids == ord(".")).any(dim=1, keepdim=True), -torch.inf)


@both_ways
@with_and_without_a_hook
@pytest.mark.parametrize("ended_by", ["end token", "criterion", "stop string"])
def test_only_rows_still_generating_can_be_invalid(model, tokenizer, encode, run, hooks, ended_by):
    options = {
        "end token": {"eos_token_id": ord(".")},
        "criterion": {"stopping_criteria": [lambda ids, scores: ids[:, -1] == ord(".")]},
        "stop string": {"stop_strings": ".", "tokenizer": tokenizer},
    }[ended_by]
    options = {"eos_token_id": 0, **options, "logits_processor": [nothing_after_a_full_stop]}
    # The first row writes a full stop, and the second repeats its prompt.
    stages = [*hooks, ts.LogitBias({ord("."): 50}), ts.PresencePenalty([0, -100])]
    for policy in "raise", "warn":
        sampler = ts.Sampler(stages=stages, seed=1, on_invalid=policy)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            first, second = run(model, sampler, encode("a", "b"), 3, **options)
        assert first == [ord("."), EOS, EOS] and second == [*b"bbb"]

    def third_step_fails(input_ids, scores):
        return scores.fill_(torch.nan) if input_ids.shape[1] == 3 else scores

    options["logits_processor"] = [third_step_fails]
    with pytest.warns(ts.InvalidScoresWarning, match=r"row 1 .* NaN"):
        run(model, sampler, encode("a", "b"), 3, **options)
    with pytest.raises(ts.InvalidScoresError, match=r"row 1 .* NaN"):
        run(model, sampler.replace(on_invalid="raise"), encode("a", "b"), 3, **options)


@both_ways
def test_what_comes_after_a_drafted_end_token_cannot_be_invalid(model, encode, run):
    sampler = ts.Sampler(logit_bias={ord("."): 50}, on_invalid="raise")
    options = {"logits_processor": [nothing_after_a_full_stop], "eos_token_id": ord(".")}
    rows = run(model, sampler, encode("a"), assistant_model=tiny_model(1), **options)
    assert rows == [[*b"a."]]


def test_details_leave_out_draws_past_the_length_under_a_wrapper_such_as_pefts(model, encode):
    def wrapper(**kwargs):
        return type(model).generate(model, **kwargs)

    model.generate, sampler = wrapper, ts.Sampler(allowed_tokens=[ord("a")])
    options = {"prompt_lookup_num_tokens": 3, "return_logprobs": True, "return_kept": True}
    for length in range(1, 7):
        ids, (row,) = hf.generate(model, sampler, encode("a" * 6), max_new_tokens=length, **options)
        assert len(row.logprobs) == len(row.kept) == ids.shape[1] - 6


def test_details_and_scores_tell_which_rows_ended(model, encode):
    samplers = [ts.Sampler(allowed_tokens=[ord(letter)]) for letter in ".a"]
    options = {"return_dict_in_generate": True, "output_scores": True, "return_details": True}
    output, details = hf.generate(
        model, samplers, **encode("a", "b"), eos_token_id=ord("."), max_new_tokens=3, **options
    )
    assert [each.finished for each in details] == [True, False]
    assert not model.compute_transition_scores(output.sequences, output.scores).any()


@with_and_without_a_hook
@pytest.mark.parametrize("kind", ["batch", "assistant", "lookup"])
def test_details_give_each_tokens_logprob_and_kept_ids(model, encode, hooks, kind):
    stages = [ts.AllowedTokens([*b"abcdef."]), *hooks, ts.Temperature(3), ts.TopP(0.9)]
    sampler = ts.Sampler(stages=stages, seed=3)
    inputs, drafts = {
        "batch": (encode(*PROMPTS), {}),
        "assistant": (encode("abab"), {"assistant_model": tiny_model(1)}),
        "lookup": (encode("abcdefabcdef"), {"prompt_lookup_num_tokens": 3}),
    }[kind]
    options = {"max_new_tokens": STEPS, "eos_token_id": ord("."), **drafts}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    output, details = hf.generate(model, sampler, inputs, return_kept=True, **options)
    _, others = hf.generate(model, sampler, inputs, return_logprobs=True, **options)
    written = output.sequences[:, inputs["input_ids"].shape[1] :].tolist()
    assert kind != "batch" or len({len(each.kept) for each in details}) > 1
    for row, (ids, each, other) in enumerate(zip(written, details, others, strict=True)):
        ids = [token for token in ids if token != EOS]
        probs = [sampler.probs(scores[row], tokens=[]) for scores in output.logits[: len(ids)]]
        assert [kept.tolist() for kept in each.kept] == [p.nonzero()[0].tolist() for p in probs]
        chances = [p[token] for p, token in zip(probs, ids, strict=True)]
        assert torch.tensor(other.logprobs).exp().tolist() == pytest.approx(chances, rel=1e-5)
        assert each.logprobs is None and other.kept is None and each == other
