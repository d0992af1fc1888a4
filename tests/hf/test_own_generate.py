"""Whisper and BLIP, which have a generate of their own."""

import pytest

import tokensampler as ts
from tests.hf.models import with_fixed_scores

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tokensampler import hf  # noqa: E402

WORDS = range(10, 40)
END, START, EARLIER, NO_SPEECH, NO_TIMES, TIME_ZERO = range(50, 56)
FRAMES, STEPS = 16, 6  # of one window
SIZES = {"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "num_mel_bins": 4}
SIZES |= {
    f"{side}_{part}": 1 for side in ("encoder", "decoder") for part in ("layers", "attention_heads")
}


def tiny_whisper(scores=None):
    """By default it finds all words equally likely, so only the draws tell texts apart."""
    ids = {"eos_token_id": END, "pad_token_id": END, "bos_token_id": END}
    ids["decoder_start_token_id"] = START
    config = transformers.WhisperConfig(
        vocab_size=TIME_ZERO + 1, max_source_positions=FRAMES // 2, **SIZES, **ids
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(
        **ids,
        no_timestamps_token_id=NO_TIMES,
        prev_sot_token_id=EARLIER,
        is_multilingual=False,
        suppress_tokens=[START, EARLIER],
        max_new_tokens=STEPS,
    )
    return with_fixed_scores(model, scores or dict.fromkeys(WORDS, 0))


def clips(*windows):
    mask = torch.arange(max(windows) * FRAMES) < torch.tensor(windows)[:, None] * FRAMES
    return torch.zeros(len(windows), 4, mask.shape[1]), mask.long()


def through_generate(model, sampler, features, **kwargs):
    return hf.generate(model, sampler, features, **kwargs)


def through_processor(model, sampler, features, **kwargs):
    if "logprob_threshold" in kwargs:
        kwargs.setdefault("temperature", 0.0)
    processor = hf.SamplerLogitsProcessor(sampler)
    return model.generate(features, logits_processor=[processor], **kwargs)


both_ways = pytest.mark.parametrize("run", [through_generate, through_processor])


def transcribe(run, sampler, *windows, model=None, **kwargs):
    """The words of each window of each clip."""
    features, mask = clips(*windows)
    options = {"attention_mask": mask, "return_timestamps": True, "return_segments": True}
    output = run(model or tiny_whisper(), sampler, features, **options, **kwargs)
    return [[tuple(part["tokens"].tolist()[1:]) for part in clip] for clip in output["segments"]]


@both_ways
@pytest.mark.filterwarnings("error::UserWarning")
def test_each_window_has_its_own_words(run):
    sampler = ts.Sampler(seed=1)
    (windows,) = transcribe(run, sampler, 3)
    assert len(set(windows)) == 3
    assert transcribe(run, sampler, 3) == [windows]
    scores = torch.full((TIME_ZERO + 1,), -torch.inf).index_fill(0, torch.tensor(WORDS), 0)
    assert windows[0] == tuple(int(sampler.draw(scores, position=n).token) for n in range(1, STEPS))


@both_ways
@pytest.mark.parametrize("hooks", [[], [lambda tokens, scores: scores]], ids=["", "hook"])
@pytest.mark.parametrize("options", [{}, {"condition_on_prev_tokens": True}])
def test_each_clip_keeps_its_seed_and_settings_when_the_batch_shrinks(run, hooks, options):
    def sampler(top_k, seed):
        return ts.Sampler(stages=[*hooks, ts.PresencePenalty(1), ts.TopK(top_k)], seed=seed)

    lengths, top_k, seeds = (1, 3, 2), [9, 20, 15], [1, 2, 3]
    together = transcribe(run, sampler(top_k, seeds), *lengths, **options)
    assert together == [
        transcribe(run, sampler(k, seed), length, **options)[0]
        for length, k, seed in zip(lengths, top_k, seeds, strict=True)
    ]


@both_ways
def test_copies_of_a_clip_are_its_streams(run):
    rows = transcribe(run, ts.Sampler(seed=[1, 2]), 1, 2, num_return_sequences=2, do_sample=True)
    assert rows[3] == transcribe(through_generate, ts.Sampler(seed=2), 2, stream=1)[0] != rows[2]


@both_ways
def test_an_assistant_changes_no_window(run):
    sampler = ts.Sampler(seed=1)
    decoder = transformers.WhisperForCausalLM(tiny_whisper().config).eval()
    assistant = with_fixed_scores(decoder, dict.fromkeys(WORDS[1:], 0))
    assert transcribe(run, sampler, 2, assistant_model=assistant) == transcribe(run, sampler, 2)


@both_ways
def test_without_a_seed_each_window_takes_one_from_torch(run):
    model = tiny_whisper()
    torch.manual_seed(0)
    together = transcribe(run, ts.Sampler(), 1, 2, model=model)
    torch.manual_seed(0)
    first, second = (transcribe(run, ts.Sampler(), *w, model=model) for w in [(1, 1), (1,)])
    assert together == [first[0], first[1] + second[0]]


def test_the_seed_that_was_taken_replays_all_windows():
    model, (features, mask), progress = tiny_whisper(), clips(1, 2), []
    options = {"attention_mask": mask, "return_timestamps": True}
    output, details = hf.generate(
        model,
        ts.Sampler(),
        features,
        return_details=True,
        monitor_progress=progress.append,
        **options,
    )
    assert len(progress) == 2
    assert torch.equal(
        output, hf.generate(model, ts.Sampler(seed=details[0].seed), features, **options)
    )


@both_ways
@pytest.mark.parametrize(("threshold", "windows"), [(-3.0, 2), (-2.5, 0)])
def test_silence_is_skipped_as_without_a_sampler(run, threshold, windows):
    # After the timestamp, which is certain, a word's log-probability is -3.43. The mean is -2.86.
    model = tiny_whisper(dict.fromkeys([*WORDS, NO_SPEECH], 0))
    options = {"model": model, "logprob_threshold": threshold, "no_speech_threshold": 0.01}

    def stock(model, sampler, features, **kwargs):
        return model.generate(features, temperature=0.0, **kwargs)

    assert len(transcribe(stock, None, 2, **options)[0]) == windows
    assert len(transcribe(run, ts.Sampler(top_k=2, seed=1), 2, **options)[0]) == windows


@both_ways
def test_the_temperature_fallback_is_refused_with_the_way_round(run):
    with pytest.raises(ValueError, match=r"temperature=\(0.0, 0.4\).*with a hotter Sampler"):
        transcribe(run, ts.Sampler(), 2, temperature=(0.0, 0.4), compression_ratio_threshold=1.3)
    with pytest.raises(ValueError, match=r"temperature.* to the Sampler"):
        transcribe(run, ts.Sampler(), 2, temperature=0.4, logprob_threshold=-1.0)


def test_what_needs_a_prompt_of_ids_is_refused():
    for name, value in ("by_prompt", True), ("generated", [10]):
        with pytest.raises(ValueError, match=f"{name}=.* needs .*token ids"):
            transcribe(through_generate, ts.Sampler(seed=1), 1, **{name: value})


def tiny_blip():
    sizes = {"hidden_size": 16, "intermediate_size": 16}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 1, "initializer_range": 0.5}
    ids = {"vocab_size": 60, "bos_token_id": START, "sep_token_id": END, "pad_token_id": 0}
    config = transformers.BlipConfig(
        text_config=sizes | ids, vision_config=sizes | {"image_size": 8, "patch_size": 4}
    )
    torch.manual_seed(0)
    return transformers.BlipForConditionalGeneration(config).eval()


@pytest.mark.parametrize("make", [tiny_whisper, tiny_blip])
def test_the_first_input_may_be_given_by_position(make):
    model, options = make(), {"max_new_tokens": STEPS}
    inputs = clips(1, 1)[0] if make is tiny_whisper else torch.randn(2, 3, 8, 8)
    output = hf.generate(model, ts.Sampler(temperature=0), inputs, **options)
    assert torch.equal(output, model.generate(inputs, **options))
    sampler = ts.Sampler(temperature=9, allowed_tokens=WORDS)
    output = hf.generate(model, sampler, inputs, seeds=[1, 2], **options)
    assert torch.equal(output[1:], hf.generate(model, sampler, inputs[1:], seeds=[2], **options))


def test_blip_ends_a_row_at_its_separator():
    def nothing_after_the_end(input_ids, scores):
        return scores.masked_fill((input_ids == END).any(dim=1, keepdim=True), -torch.inf)

    samplers = [ts.Sampler(allowed_tokens=[token], on_invalid="raise") for token in (END, 10)]
    options = {"logits_processor": [nothing_after_the_end], "return_details": True}
    images = torch.zeros(2, 3, 8, 8)
    output, details = hf.generate(tiny_blip(), samplers, images, max_new_tokens=3, **options)
    assert output[:, 1:].tolist() == [[END, 0, 0], [10, 10, 10]]
    assert [each.finished for each in details] == [True, False]


@both_ways
def test_an_older_whisper_is_refused(run, monkeypatch):
    model = tiny_whisper()
    older = "tokensampler.hf.settings.transformers.WhisperForConditionalGeneration"
    monkeypatch.setattr(older, transformers.LlamaForCausalLM)  # with no monitor_progress
    with pytest.raises(ValueError, match="upgrade to transformers 5"):
        transcribe(run, ts.Sampler(seed=1), 1, model=model)


def test_details_run_on_through_the_windows():
    features, mask = clips(1, 2)
    options = {"attention_mask": mask, "return_timestamps": True, "return_logprobs": True}
    _, details = hf.generate(tiny_whisper(), ts.Sampler(seed=1), features, **options)
    assert [len(each.logprobs) for each in details] == [STEPS, 2 * STEPS]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("CsmForConditionalGeneration", "depth decoder"),
        ("DiaForConditionalGeneration", "drops the logits processors"),
        ("DiffusionGemmaForBlockDiffusion", "denoises"),
    ],
)
def test_a_loop_that_cannot_take_a_sampler_is_refused_with_the_reason(name, reason):
    kind = getattr(transformers, name)
    config = kind.config_class()
    if "Diffusion" in name:  # its default config has no experts, which its layers need
        config.text_config.update(
            {"num_experts": 2, "top_k_experts": 1, "moe_intermediate_size": 8}
        )
    with torch.device("meta"):
        model = kind(config)
    with pytest.raises(ValueError, match=f"cannot run in {name}: .*{reason}"):
        hf.generate(model, ts.Sampler(), torch.tensor([[1, 2]]), max_new_tokens=2)


@both_ways
def test_musicgen_runs_without_guidance_and_says_so_with_it(run):
    sizes = {"hidden_size": 8, "ffn_dim": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.MusicgenDecoderConfig(
        vocab_size=50, num_codebooks=2, pad_token_id=50, bos_token_id=50, **sizes
    )
    model, start = transformers.MusicgenForCausalLM(config).eval(), torch.full((2, 1), 50)
    model.generation_config.update(decoder_start_token_id=50, num_return_sequences=1)
    sampler = ts.Sampler(allowed_tokens=[7])
    assert run(model, sampler, start, guidance_scale=1, max_new_tokens=4).unique().tolist() == [7]
    with pytest.raises(ValueError, match="pass guidance_scale=1"):
        run(model, sampler, start, guidance_scale=3, max_new_tokens=4)
