"""With every control on, a seed gives one text in each loop and under each way of going back."""

import functools
import pickle

import mlx.core as mx
import numpy as np
import pytest
import torch
from mlx_lm.tokenizer_utils import BPEStreamingDetokenizer, TokenizerWrapper

import tokensampler as ts
from tests.controls.scripts import THINKER
from tests.controls.test_combined import Only
from tests.controls.vocabularies import END, START
from tests.hf.models import tiny_model
from tests.mlx_lm.loops import streamed
from tests.support.tiny_models import EOS, tiny_llama
from tokensampler import hf
from tokensampler.mlx_lm import batch_generate, generation_kwargs

SIZE, LENGTH, SEEDS = len(THINKER), 30, [1, 2, 3]
PROMPTS = [[*b"abc", START], [*b"b", START, *b"ab"], [*b"no thought"]]
LETTERS = ts.AllowedTokens(list(b"abcd"))


def everything(has_memory):
    last = [ts.Mirostat(2, 0.3)] if has_memory else []
    inner = ts.Sampler(stages=[LETTERS, ts.FrequencyPenalty(0.2), ts.Temperature(3), *last])
    stages = [
        *(LETTERS, ts.FrequencyPenalty(0.3), ts.Temperature(2)),
        ts.BannedPhrases(["ab", "DcD"], THINKER),
        ts.RepetitionLimit(3, [EOS]),
        Only(list(b"bc")),
        *last,
    ]
    thinking = ts.Thinking(THINKER, budget=9, message="ok", sampler=inner)
    return ts.Sampler(stages=stages, thinking=thinking)


@pytest.fixture(params=[False, True], ids=["plain", "memory"])
def sampler(request):
    return everything(request.param)


def made_up(ids):
    return np.random.default_rng(ids).normal(size=SIZE).astype(np.float32)


def to_the_end(generation, model=made_up):
    while generation.position < LENGTH and EOS not in generation.tokens:
        generation.step(model(generation.prompt + generation.tokens))
    return generation.tokens


def texts(sampler, model=made_up):
    starts = zip(PROMPTS, SEEDS, strict=True)
    return [to_the_end(sampler.start(prompt, seed=seed), model) for prompt, seed in starts]


def rows_of(prompt, text):
    return np.stack([made_up(prompt + text[:i]) for i in range(len(text))])


def test_every_control_acts(sampler):
    generations = [sampler.start(PROMPTS[0], seed=seed) for seed in range(20)]
    written = [THINKER.decode(to_the_end(each)) for each in generations]
    assert all(text[0] in "bc" and "ok</think>" in text for text in written)
    assert not any("ab" in text or "dcd" in text for text in written)
    assert {"thinking", "answer"} <= {phase for each in generations for phase in each.looped}
    assert any(each.tokens.index(END) == 11 for each in generations)


@pytest.mark.parametrize("step", [ts.step, lambda *arguments: ts.draw_batch(*arguments).token])
@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, mx.array])
def test_a_batch(sampler, step, convert):
    generations = [sampler.start(p, seed=s) for p, s in zip(PROMPTS, SEEDS, strict=True)]
    for _ in range(LENGTH):
        step(generations, convert(np.stack([made_up(x.prompt + x.tokens) for x in generations])))
    for generation, wanted in zip(generations, texts(sampler), strict=True):
        assert generation.tokens[: len(wanted)] == wanted


def test_going_back_or_aside_at_any_position(sampler):
    wanted, whole = texts(sampler)[0], sampler.start(PROMPTS[0], seed=SEEDS[0])
    to_the_end(whole)
    for position in range(1, len(wanted)):
        rewound, followed = whole.fork(), whole.fork()
        rewound.rewind(len(wanted) - position)
        followed.follow([*wanted[:position], END, *b"cccc"])
        followed.follow(wanted[:position])
        for each in rewound.fork(), pickle.loads(pickle.dumps(rewound)), rewound, followed:
            assert each.phase == ("answer" if END in wanted[:position] else "thinking")
            assert (to_the_end(each), each.looped) == (wanted, whole.looped)
    assert whole.tokens == wanted


def test_a_sampler_s_copies(sampler):
    pickled = pickle.loads(pickle.dumps(sampler))
    for other in pickled, sampler.replace(seed=7), *sampler.split(2):
        assert texts(other) == texts(sampler)
    assert sampler.replace(thinking=None).thinking is None


def test_verify_and_explain(sampler):
    for prompt, seed, wanted in zip(PROMPTS, SEEDS, texts(sampler), strict=True):
        generation = sampler.start(prompt, seed=seed)
        while (at := generation.position) < len(wanted):
            draft = [*wanted[at : at + at % 5], ord("a")]
            generation.verify(draft, rows_of(prompt + wanted[:at], [*draft, 0]))
        assert generation.tokens[: len(wanted)] == wanted
        generation = sampler.start(prompt, seed=seed)
        explained = [generation.explain(row, tokenizer=THINKER) for row in rows_of(prompt, wanted)]
        assert [each.token for each in explained] == wanted
        assert all(map(str, explained))


def test_score_gives_what_the_draws_reported(sampler):
    scores, tokens = np.zeros((3, LENGTH, SIZE), np.float32), np.full((3, LENGTH), -1)
    reported = np.zeros((3, LENGTH))
    for row, (prompt, text) in enumerate(zip(PROMPTS, texts(sampler), strict=True)):
        generation, length = sampler.start(prompt, seed=SEEDS[row]), len(text)
        scores[row, :length], tokens[row, :length] = rows_of(prompt, text), text
        reported[row, :length] = [
            generation.draw(x, logprobs=0).logprob for x in scores[row, :length]
        ]
    np.testing.assert_allclose(
        sampler.score(scores, tokens, prompt=PROMPTS).logprob, reported, 1e-6
    )
    leaf = torch.tensor(scores, requires_grad=True)
    sampler.score(leaf, torch.tensor(tokens), prompt=PROMPTS).logprob.sum().backward()
    assert leaf.grad.isfinite().all()
    assert leaf.grad.any()
    assert not leaf.grad[tokens == END].any()


def test_the_pure_draw():
    sampler = everything(has_memory=False)
    for prompt, seed, wanted in zip(PROMPTS, SEEDS, texts(sampler), strict=True):
        for at, row in enumerate(rows_of(prompt, wanted)):
            draw = sampler.draw(row, seed=seed, position=at, tokens=prompt + wanted[:at])
            assert draw.token == wanted[at]


@pytest.mark.parametrize(
    "control",
    [ts.Thinking(THINKER), ts.BannedPhrases(["a"], THINKER), ts.RepetitionLimit(2, [1]), Only()],
)
def test_a_call_without_history_refuses_a_control_by_name(control):
    sampler, row = ts.Sampler(stages=[control], seed=1), made_up([0])
    target = functools.partial(sampler.sample_target, row_ids=[0], positions=[0])
    for call in sampler, sampler.draw, sampler.probs, sampler.explain, target:
        for scores in row[None], mx.array(row[None]), torch.tensor(row[None]):
            with pytest.raises(ValueError, match=type(control).__name__):
                call(scores)


def test_mlx_lm_with_drafts_and_batches(sampler):
    model, draft = tiny_llama(vocab_size=SIZE), tiny_llama(1, SIZE)
    lm = model, TokenizerWrapper(THINKER, BPEStreamingDetokenizer)
    wanted = texts(sampler, lambda ids: model(mx.array([ids]))[:, -1])
    wanted = [[token for token in text if token != EOS] for text in wanted]
    for prompt, seed, text in zip(PROMPTS, SEEDS, wanted, strict=True):
        for more in {}, {"draft_model": draft}, {"draft_model": model, "num_draft_tokens": 4}:
            kwargs = generation_kwargs(sampler, seed=seed, prompt=prompt)
            assert streamed(lm, prompt, LENGTH, **kwargs, **more) == text
    batch = batch_generate(*lm, PROMPTS, sampler, seeds=SEEDS, max_tokens=LENGTH)
    assert batch.texts == list(map(THINKER.decode, wanted))


def test_transformers_with_drafts_and_batches(sampler):
    model = tiny_model(vocab_size=SIZE)
    options = {"max_new_tokens": LENGTH, "eos_token_id": EOS}
    with torch.no_grad():
        wanted = texts(sampler, lambda ids: model(torch.tensor([ids])).logits[0, -1].float())
    width = max(map(len, PROMPTS))
    ids = torch.tensor([[EOS] * (width - len(prompt)) + prompt for prompt in PROMPTS])
    inputs = {"input_ids": ids, "attention_mask": ids != EOS}
    batch = hf.generate(model, sampler, **inputs, seeds=SEEDS, **options)[:, width:].tolist()
    assert [row[: len(text)] for row, text in zip(batch, wanted, strict=True)] == wanted
    options |= {"input_ids": torch.tensor(PROMPTS[:1]), "seeds": SEEDS[:1]}
    for more in {"assistant_model": tiny_model(1, SIZE)}, {"prompt_lookup_num_tokens": 3}:
        output = hf.generate(model, sampler, **options, **more)
        assert output[0, len(PROMPTS[0]) :].tolist() == wanted[0]


@pytest.mark.parametrize("sampler", [everything(False), ts.Sampler(repetition_penalty=2)])
def test_a_batch_of_no_sequences(sampler):
    scores, tokens = np.zeros((0, 3, SIZE)), np.zeros((0, 3), int)
    assert sampler.score(scores, tokens).logprob.shape == (0, 3)
    assert sampler.draw(scores[:, 0], tokens=tokens, logprobs=2).top_tokens.shape == (0, 2)


def test_score_pays_no_heed_to_the_positions_of_padding():
    sampler = ts.Sampler(thinking=ts.Thinking(THINKER, budget=0))
    tokens, position = [[-1, END]], [[9, 0]]
    scored = sampler.score(np.zeros((1, 2, SIZE)), tokens, prompt=PROMPTS[0], position=position)
    assert scored.logprob.tolist() == [[0, 0]]  # the end marker was forced
