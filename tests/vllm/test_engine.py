"""One engine with vLLM's default scheduling."""

import json
import re

import pytest
import torch
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

import tokensampler as ts
from tests.support.tiny_models import EOS, tiny_tokenizer
from tests.vllm.engines import PROMPTS, SAMPLERS, generate
from tokensampler.vllm import sampling_params


@pytest.fixture(scope="module")
def llm(model):
    with model.engine() as llm:
        yield llm


def with_fields(fields, **kwargs):
    return SamplingParams(extra_args={"tokensampler": json.dumps(fields)}, **kwargs)


def test_alone_and_in_a_batch(llm, model):
    params = [sampling_params(each, seed=7, max_tokens=12) for each in SAMPLERS]
    expected = [model.texts(s, p, 7, 12) for s, p in zip(SAMPLERS, PROMPTS, strict=True)]
    assert generate(llm, PROMPTS[:1], params[0]) == expected[:1]
    assert generate(llm, PROMPTS, params) == expected


@pytest.mark.parametrize("seed", [7, 2**64 - 1])
def test_copies_are_those_of_num_return_sequences(llm, model, seed):
    params = sampling_params(SAMPLERS[0], seed=seed, n=3, max_tokens=6)
    [copies] = generate(llm, PROMPTS[:1], params)
    assert copies == model.texts(SAMPLERS[0], PROMPTS[0], seed, 6, n=3)
    assert len(set(map(tuple, copies))) == 3


def test_params_can_be_changed_and_used_again(llm, model):
    params = sampling_params(SAMPLERS[0], seed=7, n=2, max_tokens=4)
    params.n, params.seed = 1, 20
    assert generate(llm, PROMPTS[:1], params) == [model.texts(SAMPLERS[0], PROMPTS[0], 20, 4)]


def test_unseeded_requests_and_copies_differ(llm):
    params = sampling_params(ts.Sampler(temperature=2), n=2, max_tokens=6)
    first, second = generate(llm, [PROMPTS[0]] * 2, params)
    assert len(set(map(tuple, first + second))) == 4


def test_other_requests_are_untouched(llm, model):
    ours = sampling_params(SAMPLERS[0], seed=7, max_tokens=6)
    greedy = SamplingParams(temperature=0, max_tokens=6)
    seeded = SamplingParams(temperature=0.9, seed=1, max_tokens=6, extra_args={"other": 1})
    generate(llm, PROMPTS, ours)  # so that the others get slots that were ours
    alone = generate(llm, PROMPTS[:2], [greedy, seeded])
    assert alone[0] == model.texts(ts.Sampler(temperature=0), PROMPTS[0], 0, 6)
    assert generate(llm, PROMPTS, [greedy, seeded, ours])[:2] == alone


def test_the_fields_of_the_server_use_the_models_tokenizer(llm, model):
    fields = {"dry_multiplier": 3, "dry_allowed_length": 1, "dry_sequence_breakers": ["c"]}
    fields |= {"logit_bias": {"a": 12, "b": 12, "c": 12, str(EOS): 30}, "min_tokens": 10}
    stages = [ts.LogitBias({97: 12, 98: 12, 99: 12, EOS: 30})]
    stages += [ts.DRY(3, allowed_length=1, breakers=[99]), ts.MinTokens(10, [EOS])]
    [texts] = generate(llm, PROMPTS[2:], with_fields(fields, seed=3, max_tokens=12))
    assert texts == model.texts(ts.Sampler(stages=stages), PROMPTS[2], 3, 12)
    assert texts[0][10:] == [EOS]


def test_our_controls_use_the_models_tokenizer(llm, model):
    tokenizer, prompt = tiny_tokenizer(), list(b"Hi[")
    inner = ts.Sampler(allowed_tokens=list(b"xyzXYZ"), temperature=9)
    thinking = ts.Thinking(tokenizer, budget=5, message="ok", sampler=inner, markers=("[", "]"))
    controls = [ts.BannedPhrases(["x", "ab"], tokenizer), ts.RepetitionLimit(3, [EOS])]
    sampler = ts.Sampler(stages=[thinking, *controls, ts.AllowedTokens(list(b"aB"))])
    [[tokens]] = generate(llm, [prompt], sampling_params(sampler, seed=7, max_tokens=20))
    assert re.fullmatch(b"[yzYZ]{3,5}ok]B*a*", bytes(tokens[:-1]))
    assert tokens[-1] == EOS
    generation = sampler.start(prompt, seed=7)
    for token in tokens:
        ids = torch.tensor([[*prompt, *generation.tokens]])
        assert generation.step(model.llama(ids).logits[0, -1].detach()) == token

    fields = {"banned_strings": ["B"], "allowed_tokens": list(b"ab")}
    fields |= {"repetition_detection": {"min_count": 3, "max_pattern_size": 2}}
    assert generate(llm, [prompt], with_fields(fields, max_tokens=9)) == [[[*b"aaa", EOS]]]


def test_structured_output(llm, model):
    def allowed(row, ids):
        return list(b"abcdef") if len(ids) < len(PROMPTS[0]) + 8 else [EOS]

    letters = StructuredOutputsParams(regex="[a-f]{8}")
    params = sampling_params(SAMPLERS[1], seed=7, max_tokens=12, structured_outputs=letters)
    [texts] = generate(llm, PROMPTS[:1], params)
    assert texts == model.texts(SAMPLERS[1], PROMPTS[0], 7, 12, prefix_allowed_tokens_fn=allowed)
    assert re.fullmatch(b"[a-f]{8}", bytes(texts[0][:-1]))


def test_a_setting_of_vllm_without_a_twin_acts_first(llm, model):
    params = sampling_params(ts.Sampler(), seed=7, max_tokens=6, allowed_token_ids=[0, 1, 2])
    [texts] = generate(llm, PROMPTS[:1], params)
    assert texts == model.texts(ts.Sampler(allowed_tokens=[0, 1, 2]), PROMPTS[0], 7, 6)
    assert 0 in texts[0]  # which is also what a row with nothing left gives


@pytest.mark.parametrize(
    ("params", "name"),
    [(with_fields({"top_p": 7}), "top_p"), (with_fields({}, top_k=5), "top_k=5")],
)
def test_a_bad_request_is_refused_when_it_arrives(llm, params, name):
    with pytest.raises(VLLMValidationError, match=name):
        generate(llm, PROMPTS[:1], params)


def test_a_request_that_cannot_go_on_ends_by_itself(llm, model):
    nothing_left = ts.Sampler(allowed_tokens=[5], banned_tokens=[5])
    digit = StructuredOutputsParams(regex="[0-9]")
    params = [
        with_fields({"allowed_tokens": [100_000]}),
        sampling_params(nothing_left),
        sampling_params(nothing_left.replace(on_invalid="raise")),
        sampling_params(ts.Sampler(allowed_tokens=[5]), structured_outputs=digit),
        sampling_params(SAMPLERS[0], seed=7, max_tokens=6),
    ]
    *ended, against_grammar, good = llm.generate(
        [{"prompt_token_ids": PROMPTS[0]}] * 5, params, use_tqdm=False
    )
    assert [list(each.outputs[0].token_ids) for each in ended] == [[EOS]] * 3
    assert against_grammar.outputs[0].finish_reason == "error"
    assert [list(good.outputs[0].token_ids)] == model.texts(SAMPLERS[0], PROMPTS[0], 7, 6)
