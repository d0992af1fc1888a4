"""hf.generate against a generation loop written out."""

import copy
import inspect

import numpy as np
import pytest

import tokensampler as ts
from tests.hf.models import by_hand, tiny_model
from tests.support.tiny_models import tiny_tokenizer

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tokensampler import hf  # noqa: E402

STEPS = 16
REPEATS = "abcabcabbacbca"
SAMPLERS = {
    "plain": ts.Sampler(temperature=0.9, top_p=0.95),
    "penalties": ts.Sampler(
        repetition_penalty=1.5, frequency_penalty=0.3, allowed_tokens=[*b"abc"]
    ),
    "memory": ts.Sampler(stages=[ts.AllowedTokens([*b"abcd"]), ts.Mirostat(1.5, 0.5)]),
    "wrapped": ts.Sampler(
        stages=[hf.wrap(transformers.NoRepeatNGramLogitsProcessor(1)), ts.TopK(9)]
    ),
}
every_sampler = pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)


def new_tokens(model, sampler, inputs, **kwargs):
    return hf.generate(model, sampler, **inputs, max_new_tokens=STEPS, **kwargs)[
        :, -STEPS:
    ].tolist()


def count_calls(model):
    calls = []
    model.register_forward_hook(lambda *_: calls.append(1))
    return calls


def drafting(kind):
    return {
        "assistant": lambda: {"assistant_model": tiny_model(1)},
        "twin": lambda: {"assistant_model": tiny_model(0)},
        "lookup": lambda: {"prompt_lookup_num_tokens": 3},
        "early exit": lambda: {"assistant_early_exit": 1},
        "none": dict,
    }[kind]()


@every_sampler
def test_a_seeded_row_is_the_same_alone_and_padded_in_a_batch(model, encode, sampler):
    prompts, seeds = ["a", "The longest prompt", "bcd"], [1, 2**64 - 1, 3]
    batch = new_tokens(model, sampler, encode(*prompts), seeds=seeds)
    for prompt, seed, row in zip(prompts, seeds, batch, strict=True):
        assert row == by_hand(model, sampler, prompt.encode(), STEPS, seed=seed)
        assert [row] == new_tokens(model, sampler, encode(prompt), seeds=[seed])


def test_each_prompt_may_have_its_own_sampler(model, tokenizer, encode):
    samplers = [sampler.replace(seed=seed) for seed, sampler in enumerate(SAMPLERS.values())]
    prompts = ["a", "The longest prompt", "bcd", "a"]
    expected = [
        by_hand(model, sampler, prompt.encode(), STEPS, stream=n)
        for sampler, prompt in zip(samplers, prompts, strict=True)
        for n in range(2)
    ]
    assert new_tokens(model, samplers, encode(*prompts)) == expected[::2]
    assert new_tokens(model, samplers, encode(*prompts), num_return_sequences=2) == expected
    unseeded = list(SAMPLERS.values())
    assert new_tokens(model, unseeded, encode(*prompts), seeds=[0, 1, 2, 3]) == expected[::2]

    pipe = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
    options = {"batch_size": 3, "max_new_tokens": STEPS, "return_tensors": True}
    outputs = hf.generate(pipe, samplers, prompts, **options)
    assert [output["generated_token_ids"][-STEPS:] for (output,) in outputs] == expected[::2]


def test_unseeded_samplers_in_a_list_are_independent_and_follow_torch(model, encode):
    def run():
        torch.manual_seed(0)
        return new_tokens(model, [ts.Sampler()] * 2, encode("a", "a"))

    first, second = run()
    assert first != second and run() == [first, second]


def test_the_hooks_of_a_list_see_their_own_row(model, encode):
    shapes = []

    def hook(tokens, scores):
        shapes.append((tuple(tokens.shape), tuple(scores.shape)))
        return scores

    hf.generate(model, [ts.Sampler(stages=[hook])] * 2, **encode("a", "bcd"), max_new_tokens=1)
    assert shapes == [((1, 1), (1, 257)), ((1, 3), (1, 257))]


def test_bad_lists_of_samplers(model, encode):
    plain, inputs = ts.Sampler(), encode("a", "b")
    for samplers in [], [plain, 0.7]:
        with pytest.raises(TypeError, match="or a list with one for each prompt"):
            new_tokens(model, samplers, inputs)
    with pytest.raises(ValueError, match="sampler must have one for each of the 2 prompts"):
        new_tokens(model, [plain] * 3, inputs)
    with pytest.raises(ValueError, match="rows"):
        new_tokens(model, [plain, ts.Sampler(temperature=[1, 2])], inputs)
    model.generation_config.repetition_penalty = 1.1
    with pytest.raises(ValueError, match=r"only some of the samplers .* repetition_penalty=None"):
        new_tokens(model, [plain, ts.Sampler(repetition_penalty=1.2)], inputs)


@pytest.mark.parametrize("kind", ["none", "assistant", "lookup"])
def test_no_frame_is_read(model, encode, kind, monkeypatch):
    monkeypatch.setattr(inspect, "currentframe", lambda: pytest.fail("a frame was read"))
    tokens = new_tokens(model, SAMPLERS["penalties"], encode(REPEATS), seeds=[4], **drafting(kind))
    assert tokens == [by_hand(model, SAMPLERS["penalties"], REPEATS.encode(), STEPS, seed=4)]


def test_padding_without_a_mask_is_found_as_transformers_finds_it(model, encode):
    # The pad token is drawn first unless it counts as seen.
    sampler, ids = ts.Sampler(logit_bias={256: 100}, presence_penalty=200), encode("a", "bc")
    assert hf.generate(model, sampler, ids["input_ids"], max_new_tokens=1)[0, -1] == 256
    ends_too = {"max_new_tokens": 1, "eos_token_id": 256}  # then it is taken for text
    assert hf.generate(model, sampler, ids["input_ids"], **ends_too)[0, -1] != 256


def test_a_generate_that_runs_several_loops(model, encode):
    def in_two_parts(**kwargs):
        first = type(model).generate(model, **kwargs)
        return type(model).generate(model, **kwargs | {"input_ids": first[:, -2:]})

    sampler = ts.Sampler(temperature=0, presence_penalty=9)
    prompt = by_hand(model, sampler, b"ab", STEPS)[-2:]
    model.generate = in_two_parts
    assert new_tokens(model, sampler, encode("ab")) == [by_hand(model, sampler, prompt, STEPS)]


@every_sampler
@pytest.mark.parametrize("kind", ["assistant", "twin", "lookup", "early exit"])
def test_drafts_change_no_token(model, encode, sampler, kind):
    tokens = new_tokens(model, sampler, encode(REPEATS), seeds=[4], **drafting(kind))
    assert tokens == [by_hand(model, sampler, REPEATS.encode(), STEPS, seed=4)]


@pytest.mark.parametrize("kind", ["twin", "lookup"])
def test_drafts_are_accepted(model, encode, kind):
    calls = count_calls(model)
    sampler = ts.Sampler(allowed_tokens=[*b"ab"], logit_bias={ord("a"): 9})
    new_tokens(model, sampler, encode("aaaaaaaa"), seeds=[5], **drafting(kind))
    assert len(calls) <= STEPS // 2


def test_an_unsure_assistant_stops_drafting(model, encode):
    assistant = tiny_model(1)
    calls = count_calls(assistant)
    new_tokens(model, ts.Sampler(temperature=50, seed=0), encode("a"), assistant_model=assistant)
    assert 0 < len(calls) <= STEPS


def test_an_assistant_with_another_tokenizer(model, tokenizer, encode):
    sampler, other = ts.Sampler(allowed_tokens=[*b"abcdef"], seed=6), tiny_tokenizer()
    other.add_tokens(["abc"])
    assistant = tiny_model(1, len(other))
    options = {"assistant_model": assistant, "assistant_tokenizer": other, "tokenizer": tokenizer}
    tokens = new_tokens(model, sampler, encode(REPEATS), **options)
    assert tokens == [by_hand(model, sampler, REPEATS.encode(), STEPS)]


@pytest.mark.parametrize("kind", ["none", "assistant", "lookup"])
def test_scores_are_those_of_the_distribution_sampled(model, encode, kind):
    sampler = ts.Sampler(temperature=2, top_k=3, presence_penalty=1, logit_bias={97: 9}, seed=7)
    options = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    output = hf.generate(
        model, sampler, **encode(REPEATS), max_new_tokens=8, **options, **drafting(kind)
    )
    assert len(output.scores) == 8 and output["scores"] is output.scores
    for position, (scores, logits) in enumerate(zip(output.scores, output.logits, strict=True)):
        probs = sampler.probs(logits, tokens=output.sequences[:, : len(REPEATS) + position])
        np.testing.assert_allclose(scores.exp(), probs, rtol=1e-5)
    assert model.compute_transition_scores(output.sequences, output.scores).isfinite().all()


def test_a_stateful_stage_runs_once_a_step_and_refuses_drafts(model, encode):
    def watermark():
        return transformers.SynthIDTextWatermarkLogitsProcessor(2, [3, 1, 4], 64, 0, 8, "cpu")

    sampler = ts.Sampler(stages=[hf.wrap(watermark())], seed=8)
    expected = new_tokens(model, ts.Sampler(seed=8), encode("a"), logits_processor=[watermark()])
    options = {"return_dict_in_generate": True, "output_scores": True, "max_new_tokens": STEPS}
    for _ in range(2):
        assert hf.generate(model, sampler, **encode("a"), **options)[0][:, 1:].tolist() == expected
    with pytest.raises(ValueError, match="cannot rewind"):
        new_tokens(model, sampler, encode("a"), **drafting("assistant"))


@pytest.mark.parametrize("repeated_by_model", [False, True])
def test_num_return_sequences(model, encode, repeated_by_model):
    anything = (
        {"prefix_allowed_tokens_fn": lambda *_: list(range(257))} if repeated_by_model else {}
    )
    sampler = ts.Sampler(temperature=[0.8, 1.3], presence_penalty=1)
    rows = new_tokens(
        model, sampler, encode("a", "bcd"), seeds=[1, 2], num_return_sequences=3, **anything
    )
    assert rows == [
        by_hand(
            model, ts.Sampler(temperature=t, presence_penalty=1), prompt, STEPS, seed=seed, stream=n
        )
        for prompt, seed, t in [(b"a", 1, 0.8), (b"bcd", 2, 1.3)]
        for n in range(3)
    ]
    alone = new_tokens(model, ts.Sampler(seed=1), encode("a"), num_return_sequences=2, **anything)
    assert alone == [by_hand(model, ts.Sampler(seed=1), b"a", STEPS, stream=n) for n in range(2)]


def test_streamers_and_stop_strings(model, tokenizer, encode):
    sampler = ts.Sampler(allowed_tokens=[*b"abcdefgh"], seed=9)
    whole = bytes(by_hand(model, sampler, b"Go ", STEPS)).decode()
    stop = whole[5:8]
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True)
    options = {"streamer": streamer, "stop_strings": [stop], "tokenizer": tokenizer}
    output = hf.generate(model, sampler, **encode("Go "), max_new_tokens=STEPS, **options)
    assert "".join(streamer) == tokenizer.decode(output[0, 3:]) == whole[: whole.index(stop) + 3]


@pytest.mark.parametrize("kind", ["twin", "lookup", "early exit"])
@pytest.mark.parametrize("length", range(2, 6))
def test_drafts_do_not_run_past_a_stop_string(model, tokenizer, encode, kind, length):
    def next_letter(tokens, scores):
        return scores.index_fill(1, (tokens[:, -1] - 96) % 8 + 97, 100)

    options = {"stop_strings": "abcdefgh"[length - 1 : length + 1], "tokenizer": tokenizer}
    sampler, inputs = ts.Sampler(stages=[next_letter]), encode("abcdefgha")
    output = hf.generate(model, sampler, inputs, max_new_tokens=STEPS, **options, **drafting(kind))
    assert tokenizer.decode(output[0, 9:]) == "bcdefgh"[:length]


def test_rows_that_end_early_leave_the_others_alone(model, encode):
    sampler = ts.Sampler(presence_penalty=1)
    first, second = (by_hand(model, sampler, b"a", STEPS, seed=seed) for seed in (1, 2))
    end = next(token for token in first if token not in second)
    rows = new_tokens(model, sampler, encode("a", "a"), seeds=[1, 2], eos_token_id=end)
    assert rows[1] == second and set(rows[0][first.index(end) + 1 :]) == {256}


def test_an_encoder_decoder(t5, tokenizer, encode):
    sampler = ts.Sampler(temperature=3, repetition_penalty=1.2)
    inputs = tokenizer(["ab", "longer"], padding=True, padding_side="right", return_tensors="pt")
    rows = new_tokens(t5, sampler, inputs, seeds=[1, 2], num_return_sequences=2)

    def decoder(ids):
        return t5(**encode("ab"), decoder_input_ids=ids)

    assert rows[:2] == [by_hand(decoder, sampler, [256], STEPS, seed=1, stream=n) for n in (0, 1)]
    assert rows[2:3] == new_tokens(t5, sampler, encode("longer"), seeds=[2])
    assistant = copy.deepcopy(t5)
    assert rows[:1] == new_tokens(t5, sampler, encode("ab"), seeds=[1], assistant_model=assistant)


def test_ids_given_by_position_and_embeddings(model):
    sampler, ids = ts.Sampler(seed=3), torch.tensor([[*b"abc"]])
    expected = [by_hand(model, sampler, b"abc", STEPS)]
    assert hf.generate(model, sampler, ids, max_new_tokens=STEPS)[:, 3:].tolist() == expected
    assert new_tokens(model, sampler, {"inputs_embeds": model.model.embed_tokens(ids)}) == expected


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("seeds", [[1, 2, 3], 4])
def test_a_pipeline_gives_the_same_at_any_batch_size(model, tokenizer, batch_size, seeds):
    sampler, prompts = SAMPLERS["penalties"], ["a", "longer", "bc"]
    pipe = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
    options = {"batch_size": batch_size, "max_new_tokens": STEPS, "return_full_text": False}
    outputs = hf.generate(pipe, sampler, prompts, seeds=seeds, num_return_sequences=2, **options)
    for i, (prompt, output) in enumerate(zip(prompts, outputs, strict=True)):
        for n in range(2):
            keys = {"seed": 4, "stream": 2 * i + n} if seeds == 4 else {"seed": i + 1, "stream": n}
            expected = by_hand(model, sampler, prompt.encode(), STEPS, **keys)
            assert output[n]["generated_text"].encode() == bytes(expected)
    assert pipe.model is model and "generate" not in vars(model)


def test_a_pipeline_refuses_what_a_model_does(model, tokenizer):
    pipe = transformers.pipeline(
        "text-generation", model, tokenizer=tokenizer, device="cpu", top_k=5
    )
    with pytest.raises(ValueError, match="top_k=5"):
        hf.generate(pipe, ts.Sampler(), "a")
    for seeds in [1], [1, 2, 3]:
        with pytest.raises(ValueError, match="seeds must have one for each"):
            hf.generate(pipe, ts.Sampler(), ["a", "b"], seeds=seeds, top_k=None, max_new_tokens=1)


def test_the_sampler_replaces_the_models_defaults(model, encode):
    config = model.generation_config
    config.update(
        do_sample=True, temperature=0.8, repetition_penalty=1.8, sequence_bias=[[[97], 4.0]]
    )
    sampler = ts.Sampler.from_generation_config(config, seed=1)
    config.num_beams = 4
    before = copy.deepcopy(config)
    expected = [by_hand(model, sampler, REPEATS.encode(), STEPS)]
    assert new_tokens(model, sampler, encode(REPEATS)) == expected
    assert new_tokens(model, sampler, encode(REPEATS), generation_config=config) == expected
    assert config == before


def test_other_settings_of_transformers_still_apply(model, encode):
    config = transformers.GenerationConfig(
        no_repeat_ngram_size=1, repetition_penalty=2.0, max_new_tokens=9
    )
    output = hf.generate(model, ts.Sampler(temperature=0), **encode("ab"), generation_config=config)
    assert torch.equal(output, model.generate(**encode("ab"), generation_config=config))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[(name, 0.5) for name in ("temperature", "top_p", "min_p", "typical_p", "top_h")],
        *[(name, 0.5) for name in ("epsilon_cutoff", "eta_cutoff", "penalty_alpha")],
        ("top_k", 50),
        ("do_sample", False),
        ("num_beams", 2),
        ("length_penalty", 2.0),
        ("dola_layers", "high"),
        ("assistant_ensemble_weight", 0.5),
        ("watermarking_config", transformers.WatermarkingConfig()),
        ("cache_implementation", "paged"),
    ],
)
def test_what_would_be_ignored_is_refused_by_name(model, encode, name, value):
    calls = count_calls(model)
    for kwargs in (
        {name: value},
        {"generation_config": transformers.GenerationConfig(**{name: value})},
    ):
        with pytest.raises(ValueError, match=f"{name}="):
            new_tokens(model, ts.Sampler(), encode("a"), **kwargs)
    assert not calls


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("watermarking_config", transformers.WatermarkingConfig()),
        ("no_repeat_ngram_window_size", 9),
    ],
)
def test_a_default_of_the_model_that_would_act_after_the_draw_is_refused(
    model, encode, name, value
):
    sampler = ts.Sampler(seed=1)
    setattr(model.generation_config, name, value)
    with pytest.raises(ValueError, match=f"{name}=.* after the draw"):
        new_tokens(model, sampler, encode("a"))
    tokens = new_tokens(model, sampler, encode("a"), **{name: None})
    assert tokens == [by_hand(model, sampler, b"a", STEPS)]


def test_the_history_follows_a_processor_that_the_model_puts_last(model, encode):
    def b_at_first(input_ids, scores):
        is_first = input_ids.shape[1] == 1
        return scores.index_fill(1, torch.tensor([ord("b")]), 1) if is_first else scores

    class Overruling(type(model)):
        def _get_logits_processor(self, *args, **kwargs):
            processors = super()._get_logits_processor(*args, **kwargs)
            return transformers.LogitsProcessorList([*processors, b_at_first])

    # "a" is drawn until "b" has been seen, and "b" from then on.
    sampler = ts.Sampler(temperature=0, logit_bias={ord("b"): 50}, presence_penalty=-99)
    model.__class__ = Overruling
    assert new_tokens(model, sampler, encode("a")) == [[ord("b")] * STEPS]


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"seeds": [1]}, "one for each of the 2 prompts"),
        ({"seeds": [1, -1]}, "seeds: seed must be an integer"),
        ({"num_return_sequences": 0}, "num_return_sequences must be"),
        ({"custom_generate": print}, "custom_generate="),
        ({"logits_processor": [hf.SamplerLogitsProcessor(ts.Sampler())]}, "generate adds one"),
    ],
)
def test_bad_arguments(model, encode, kwargs, message):
    with pytest.raises(ValueError, match=message):
        new_tokens(model, ts.Sampler(), encode("a", "b"), **kwargs)


def test_a_generate_that_skips_the_sampler_is_noticed(model, encode):
    model.generate = lambda **kwargs: kwargs["input_ids"]
    with pytest.raises(ValueError, match="never called the sampler"):
        new_tokens(model, ts.Sampler(), encode("a"))


def test_inputs_that_are_not_tensors(model, tokenizer):
    for inputs in "text", [1, 2], tokenizer("text"):
        with pytest.raises(TypeError, match="return_tensors='pt'"):
            hf.generate(model, ts.Sampler(), inputs)


@pytest.mark.filterwarnings("error::UserWarning")
def test_what_a_sampler_took_from_the_config_is_applied_once(model, encode, monkeypatch):
    edits = {"no_repeat_ngram_size": 2, "bad_words_ids": [[97, 98], [99], [256]]}
    edits |= {"min_new_tokens": 3, "begin_suppress_tokens": [100]}
    model.generation_config.update(eos_token_id=256, sequence_bias=[[[256], 50.0]], **edits)
    sampler = ts.Sampler.from_generation_config(model.generation_config)
    stock = model.generate(**encode("a"), max_new_tokens=STEPS)
    assert stock.shape == (1, 5)

    seen, call = set(), transformers.LogitsProcessorList.__call__

    def note_and_call(processors, *arguments):
        seen.update(type(each).__module__.partition(".")[0] for each in processors)
        return call(processors, *arguments)

    monkeypatch.setattr(transformers.LogitsProcessorList, "__call__", note_and_call)
    assert torch.equal(hf.generate(model, sampler, **encode("a"), max_new_tokens=STEPS), stock)
    assert seen == {"tokensampler"}
    with pytest.warns(UserWarning, match=f"both apply sequence_bias and {' and '.join(edits)}"):
        processors = [hf.SamplerLogitsProcessor(sampler)]
        model.generate(**encode("a"), logits_processor=processors, max_new_tokens=STEPS)
