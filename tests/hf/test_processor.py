"""SamplerLogitsProcessor in model.generate, in pipelines and in a loop of one's own."""

import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

import tokensampler as ts
from tests.hf.models import by_hand, tiny_model
from tests.support.tiny_models import EOS

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tokensampler import hf  # noqa: E402
from tokensampler.hf import caller  # noqa: E402

STEPS = 12


def run(model, processor, prompt, **kwargs):
    kwargs = {"do_sample": False, "max_new_tokens": STEPS, **kwargs}
    output = model.generate(torch.tensor([list(prompt)]), logits_processor=[processor], **kwargs)
    return output[0, len(prompt) :].tolist()


@pytest.mark.parametrize("do_sample", [False, True])
def test_the_tokens_are_the_samplers(model, do_sample):
    sampler = ts.Sampler(temperature=0.9, top_k=40, repetition_penalty=1.3, seed=1)
    tokens = run(model, hf.SamplerLogitsProcessor(sampler), b"Once", do_sample=do_sample)
    assert tokens == by_hand(model, sampler, b"Once", STEPS)
    assert sampler.position == 0


def test_every_call_starts_over_whatever_its_prompt(model):
    sampler = ts.Sampler(stages=[ts.Mirostat(4)], seed=2)
    processor = hf.SamplerLogitsProcessor(sampler)
    whole = [*b"Once", *run(model, processor, b"Once")]
    for prompt in whole, whole[:6], b"Once", b"Once ", b"O", b"Something longer than the rest":
        assert run(model, processor, prompt) == by_hand(model, sampler, prompt, STEPS)
    assert not processor._calls


def test_threads_share_a_processor(model):
    sampler = ts.Sampler(seed=3)
    processor, prompts = hf.SamplerLogitsProcessor(sampler), [b"a" * n for n in range(1, 7)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda prompt: run(model, processor, prompt), prompts))
    assert results == [by_hand(model, sampler, prompt, STEPS) for prompt in prompts]


def test_unseeded_follows_torch(model):
    processor = hf.SamplerLogitsProcessor(ts.Sampler())
    torch.manual_seed(0)
    first, second = run(model, processor, b"a"), run(model, processor, b"a")
    torch.manual_seed(0)
    assert run(model, processor, b"a") == first != second


def test_padding_is_not_penalized(model, encode):
    # The pad token is drawn first unless it counts as seen.
    sampler = ts.Sampler(logit_bias={EOS: 100}, presence_penalty=200, seed=[4, 5])
    processors = [hf.SamplerLogitsProcessor(sampler)]
    output = model.generate(**encode("a", "longer"), logits_processor=processors, max_new_tokens=2)
    assert output[:, -2].tolist() == [EOS, EOS] and EOS not in output[:, -1]


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_pipeline_reuses_the_processor(model, tokenizer, batch_size):
    sampler = ts.Sampler(frequency_penalty=0.5, seed=[6] * batch_size)
    prompts = ["ab", "abc", "a"]
    outputs = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")(
        prompts,
        logits_processor=[hf.SamplerLogitsProcessor(sampler)],
        do_sample=False,
        batch_size=batch_size,
        max_new_tokens=STEPS,
        return_tensors=True,
    )
    for prompt, (output,) in zip(prompts, outputs, strict=True):
        expected = by_hand(model, sampler, prompt.encode(), STEPS, seed=6)
        assert output["generated_token_ids"][-STEPS:] == expected


@pytest.mark.parametrize("do_sample", [False, True])
def test_an_assistant_changes_nothing(model, do_sample):
    sampler = ts.Sampler(temperature=0.7, seed=7)
    processor = hf.SamplerLogitsProcessor(sampler)
    tokens = run(model, processor, b"Once", assistant_model=tiny_model(1), do_sample=do_sample)
    assert tokens == by_hand(model, sampler, b"Once", STEPS)


def test_a_stage_with_memory_learns_from_the_token_after_a_wrong_draft(model):
    sampler = ts.Sampler(stages=[ts.Mirostat(3, 0.9)], seed=7)
    tokens = run(model, hf.SamplerLogitsProcessor(sampler), b"Once", assistant_model=tiny_model(1))
    assert tokens == by_hand(model, sampler, b"Once", STEPS)


@pytest.mark.parametrize(
    "setting", [{"num_beams": 2}, {"watermarking_config": transformers.WatermarkingConfig()}]
)
def test_what_would_be_meaningless_is_refused(model, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        run(model, hf.SamplerLogitsProcessor(ts.Sampler()), b"a", **setting)


def test_a_penalty_applied_twice_is_pointed_out(model):
    model.generation_config.repetition_penalty = 1.2
    with pytest.warns(UserWarning, match="both apply repetition_penalty"):
        run(model, hf.SamplerLogitsProcessor(ts.Sampler(repetition_penalty=1.2)), b"a")


def test_a_loop_of_ones_own_may_rewind_and_start_over():
    sampler, scores = ts.Sampler(seed=8), torch.ones(1, 1000)
    processor = pickle.loads(pickle.dumps(hf.SamplerLogitsProcessor(sampler)))
    calls = [([1, 2], 0), ([1, 2, 3], 1), ([1, 2, 3, 4], 2), ([1, 2, 9], 1), ([7, 7, 7, 7], 0)]
    for ids, position in calls:
        kept = processor(torch.tensor([ids]), scores)[0].isfinite().nonzero()
        assert kept.tolist() == [sampler.draw(scores, position=position).token.tolist()]
    assert (scores == 1).all()


def test_another_processor_may_call_it_only_now_and_then(model):
    sampler = ts.Sampler(presence_penalty=-3, seed=9)
    ours, expected = hf.SamplerLogitsProcessor(sampler), [*b"ab"]

    def at_odd_lengths(input_ids, scores):
        return ours(input_ids, scores) if input_ids.shape[1] % 2 else scores

    for position in range(STEPS):
        scores = model(torch.tensor([expected])).logits[0, -1]
        drawn = sampler.draw(scores, position=position, tokens=expected).token
        expected.append(int(drawn if position % 2 else scores.argmax()))
    assert run(model, at_odd_lengths, b"ab") == expected[2:]
    assert run(model, at_odd_lengths, b"ab", assistant_model=tiny_model(1)) == expected[2:]


def test_bad_arguments():
    with pytest.raises(TypeError, match="sampler must be"):
        hf.SamplerLogitsProcessor(0.7)
    processor = hf.SamplerLogitsProcessor(ts.Sampler())
    with pytest.raises(TypeError, match="must be torch tensors"):
        processor([[1]], torch.ones(1, 4))
    with pytest.raises(ValueError, match=r"scores \[rows, V\]"):
        processor(torch.tensor([[1]]), torch.ones(1, 1, 4))


def test_a_processor_after_it_is_refused(model):
    ours = hf.SamplerLogitsProcessor(ts.Sampler(seed=1))
    ban = transformers.SuppressTokensLogitsProcessor(range(EOS))
    ids, kwargs = torch.tensor([[1]]), {"do_sample": False, "max_new_tokens": 1}
    assert model.generate(ids, logits_processor=[ban, ours], **kwargs)[0, 1] == EOS
    with pytest.raises(ValueError, match=r"must be last .* SuppressTokensLogitsProcessor"):
        model.generate(ids, logits_processor=[ours, ban], **kwargs)


@pytest.mark.parametrize("renamed", ["input_ids", "model_kwargs", "generation_config"])
def test_a_generate_whose_variables_are_unknown_is_an_error(model, monkeypatch, renamed):
    generate = inspect.unwrap(transformers.GenerationMixin.generate)
    code = generate.__code__

    def changed(names):
        return tuple("renamed" if name == renamed else name for name in names)

    code = code.replace(
        co_varnames=changed(code.co_varnames), co_cellvars=changed(code.co_cellvars)
    )
    monkeypatch.setattr(generate, "__code__", code)
    monkeypatch.setattr(caller, "_GENERATE", code)
    with pytest.raises(
        RuntimeError, match=f"no variable '{renamed}'. Use tokensampler.hf.generate"
    ):
        run(model, hf.SamplerLogitsProcessor(ts.Sampler()), b"a")
