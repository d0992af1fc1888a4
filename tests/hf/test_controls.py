"""A sampler's controls give a Generation's text in every loop of transformers."""

import itertools

import numpy as np
import pytest

import tokensampler as ts
from tests.hf.models import tiny_model
from tests.support.tiny_models import EOS, VOCAB_SIZE

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tokensampler import hf  # noqa: E402

STEPS = 12
LETTERS = ts.AllowedTokens([*b"abc<>", EOS])


class NoLetterTwice:
    """A user's control, which is its own matcher. It refuses what it forbids, as a grammar does."""

    finished = False

    def __init__(self, text=()):
        self.text = list(text)

    def matcher(self, prompt):
        return NoLetterTwice()

    def mask(self):
        allowed = np.ones(-(-VOCAB_SIZE // 32) * 32, bool)
        allowed[self.text[-1:]] = False
        return np.packbits(allowed, bitorder="little").view(np.int32)

    def append(self, ids):
        text = self.text + ids
        if any(first == second for first, second in itertools.pairwise(text)):
            raise ValueError("a letter twice")
        self.text = text

    def rewind(self, count):
        del self.text[len(self.text) - count :]

    def copy(self):
        return NoLetterTwice(self.text)


def favour_a(tokens, scores):
    assert tokens.ndim == scores.ndim
    return scores + 4 * (torch.arange(VOCAB_SIZE) == ord("a"))


@pytest.fixture(params=["own", "phrases", "loops", "thinking"])
def control(request, tokenizer):
    thought = ts.Sampler(stages=[favour_a, ts.AllowedTokens([*b"ad"])])
    return {
        "own": NoLetterTwice,
        "phrases": lambda: ts.BannedPhrases(["aa", "b"], tokenizer),
        "loops": lambda: ts.RepetitionLimit(2, [EOS]),
        "thinking": lambda: ts.Thinking(tokenizer, budget=4, sampler=thought, markers=("<", ">")),
    }[request.param]()


def alone(model, sampler, prompt, **keys):
    generation = sampler.start(list(prompt.encode()), **keys)
    while generation.position < STEPS and EOS not in generation.tokens:
        with torch.no_grad():
            ids = torch.tensor([generation.prompt + generation.tokens])
            generation.step(model(ids).logits[0, -1])
    return generation.tokens


def through_generate(model, sampler, **kwargs):
    return hf.generate(model, sampler, **kwargs)


def through_processor(model, sampler, **kwargs):
    return model.generate(logits_processor=[hf.SamplerLogitsProcessor(sampler)], **kwargs)


def through_another_processor(model, sampler, **kwargs):
    ours = hf.SamplerLogitsProcessor(sampler)
    return model.generate(logits_processor=[lambda ids, scores: ours(ids, scores)], **kwargs)


def texts(run, model, sampler, inputs, **kwargs):
    output = run(model, sampler, **inputs, max_new_tokens=STEPS, eos_token_id=EOS, **kwargs)
    rows = output[:, inputs["input_ids"].shape[1] :]
    rows = rows[:, :STEPS].tolist()  # prompt lookup in transformers 4 can write one too many
    return [row[: row.index(EOS) + 1] if EOS in row else row for row in rows]


@pytest.mark.parametrize("run", [through_generate, through_processor])
@pytest.mark.parametrize("hooks", [[], [favour_a]], ids=["", "hook"])
def test_each_row_of_a_padded_batch(model, encode, run, control, hooks):
    plain, prompts = ts.Sampler(stages=[*hooks, LETTERS], seed=1), ["<", "abc<"]
    sampler = plain.replace(stages=[control, *plain.stages])
    expected = [alone(model, sampler, prompt, stream=n) for n, prompt in enumerate(prompts)]
    assert texts(run, model, sampler, encode(*prompts)) == expected
    assert expected != [alone(model, plain, prompt, stream=n) for n, prompt in enumerate(prompts)]


@pytest.mark.parametrize("run", [through_generate, through_processor, through_another_processor])
@pytest.mark.parametrize("kind", ["assistant", "lookup"])
def test_drafts_change_no_token(model, encode, run, control, kind):
    sampler, prompt = ts.Sampler(stages=[control, favour_a, LETTERS], seed=2), "aaaabaacaa<"
    drafts = {"assistant_model": tiny_model(1)}
    if kind == "lookup":
        drafts = {"prompt_lookup_num_tokens": 3}
    assert texts(run, model, sampler, encode(prompt), **drafts) == [alone(model, sampler, prompt)]


def test_a_loop_of_ones_own_may_write_other_tokens_and_rewind():
    sampler = ts.Sampler(stages=[NoLetterTwice(), ts.Temperature(0)])
    processor, scores = hf.SamplerLogitsProcessor(sampler), -torch.arange(VOCAB_SIZE)[None].float()
    calls = [[9], [9, 0], [9, 0, 5], [9, 0, 5, 0], [9, 7], [9, 0]]
    chosen = [int(processor(torch.tensor([ids]), scores).argmax()) for ids in calls]
    assert chosen == [0, 1, 0, 1, 0, 1]


def test_a_control_is_started_once_for_each_row(model, encode):
    prompts = []

    class Noted(NoLetterTwice):
        def matcher(self, prompt):
            prompts.append(bytes(prompt))
            return super().matcher(prompt)

    sampler = ts.Sampler(stages=[Noted()], seed=1)
    texts(through_generate, model, sampler, encode("a", "bc"), by_prompt=True)
    assert prompts == [b"a", b"bc"]


def test_details_tell_which_row_ended_in_a_loop(model, encode):
    limit = ts.RepetitionLimit(3, [EOS])
    samplers = [ts.Sampler(stages=[limit, ts.AllowedTokens(ids)]) for ids in ([97], range(99))]
    options = {"seeds": [1, 2], "max_new_tokens": 6, "eos_token_id": EOS, "return_details": True}
    output, details = hf.generate(model, samplers, encode("x", "y"), **options)
    assert output[0, 1:5].tolist() == [*b"aaa", EOS]
    assert [each.looped for each in details] == [("answer",), ()]
