"""Cases for tokensampler.hf."""

import functools

import torch
import transformers

import tokensampler as ts
from tests.hf.models import tiny_model
from tests.released.answers import case
from tests.released.core import KEYWORDS, SCORES, after_global_seed
from tests.support.tiny_models import VOCAB_SIZE, tiny_tokenizer
from tokensampler import hf

PROMPTS = ["The ferry left", "A", "abcabcab"]
model = functools.cache(tiny_model)


@functools.cache
def tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    return tokenizer


def encode(prompts):
    return tokenizer()(prompts, padding=True, return_tensors="pt")


def generate(sampler, prompts=PROMPTS, length=8, **kwargs):
    output = hf.generate(model(), sampler, **encode(prompts), max_new_tokens=length, **kwargs)
    return output[:, -length:]


def with_processor(processor, prompts=PROMPTS, length=8, **kwargs):
    options = {"do_sample": False, "logits_processor": [processor], "max_new_tokens": length}
    return model().generate(**encode(prompts), **options | kwargs)[:, -length:]


def in_own_loop(processor):
    ids = torch.tensor([[30, 60], [19, 30], [49, 49]])
    for _ in range(5):
        ids = torch.cat([ids, processor(ids, torch.tensor(SCORES)).argmax(1, keepdim=True)], 1)
    return ids


def through_pipeline(sampler, length=6, **kwargs):
    pipe = transformers.pipeline("text-generation", model(), tokenizer=tokenizer(), device="cpu")
    options = {"batch_size": 2, "max_new_tokens": length, "return_tensors": True}
    outputs = hf.generate(pipe, sampler, PROMPTS, **options, **kwargs)
    return [[each["generated_token_ids"][-length:] for each in output] for output in outputs]


@case
def seeds():
    sampler = ts.Sampler(**KEYWORDS, seed=7)
    return {
        "seeds": generate(sampler, seeds=[1, 2, 3]),
        "one seed": generate(sampler),
        "copies, one seed": generate(sampler, num_return_sequences=2),
        "copies, seeds": generate(sampler, seeds=[1, 2, 3], num_return_sequences=2),
        "copies, row seeds": generate(sampler, seeds=[1, 2, 3, 4, 5, 6], num_return_sequences=2),
    }


@case
def settings_for_each_row():
    three = ts.Sampler(temperature=[0, 1, 2], top_k=[None, 5, 50], seed=7)
    six = ts.Sampler(temperature=[0, 0.5, 1, 1.5, 2, 3], seed=7)
    return [generate(three), *(generate(s, num_return_sequences=2) for s in (three, six))]


@case
def padding_and_memory():
    # This penalty favours what it has seen, so it would soon write padding that it counted.
    penalty = ts.Sampler(frequency_penalty=-1, repetition_penalty=1.5, seed=7)
    return [generate(penalty), generate(ts.Sampler(stages=[ts.Mirostat(3, 0.5)], seed=7))]


@case
def drafts():
    sampler, assistant = ts.Sampler(**KEYWORDS, repetition_penalty=1.5, seed=7), tiny_model()
    assistant.lm_head.weight.data += 0.3 * tiny_model(seed=1).lm_head.weight.data
    processor = hf.SamplerLogitsProcessor(sampler)
    return [
        generate(sampler, PROMPTS[2:], assistant_model=assistant),
        generate(sampler, PROMPTS[2:], prompt_lookup_num_tokens=2),
        with_processor(processor, PROMPTS[2:], assistant_model=assistant),
    ]


@case
def pipeline():
    sampler = ts.Sampler(**KEYWORDS, seed=7)
    return [
        through_pipeline(sampler, seeds=[1, 2, 3]),
        through_pipeline(sampler, num_return_sequences=2),
    ]


@case
def hook_on_the_whole_batch():
    shapes = []

    def follow_the_row_above(tokens, scores):
        shapes.append([tokens.shape, scores.shape])
        above = torch.nn.functional.one_hot(tokens[:, -1].roll(1), VOCAB_SIZE)
        return scores - scores.mean(dim=0) + 4.0 * above + 0.1 * (tokens < 0).sum() * above.roll(1)

    sampler = ts.Sampler(stages=[follow_the_row_above, ts.TopK(20)], seed=7)
    return {
        "one seed": generate(sampler, length=5),
        "seeds and copies": generate(sampler, length=5, seeds=[1, 2, 3], num_return_sequences=2),
        "processor": with_processor(hf.SamplerLogitsProcessor(sampler), length=5),
        "shapes": shapes,
    }


@case
def wrapped_processor():
    no_repeats = hf.wrap(transformers.NoRepeatNGramLogitsProcessor(1))
    return generate(ts.Sampler(stages=[no_repeats, ts.PresencePenalty(-5), ts.TopK(5)], seed=7))


@case
def logits_processor():
    one = hf.SamplerLogitsProcessor(ts.Sampler(**KEYWORDS, frequency_penalty=-1, seed=7))
    each = hf.SamplerLogitsProcessor(ts.Sampler(temperature=[0, 1, 2], seed=[1, 2, 3]))
    return {
        "twice": [with_processor(one), with_processor(one)],
        "per row": with_processor(each),
        "copies": with_processor(each, do_sample=True, num_return_sequences=2),
        "own loop": [in_own_loop(one), in_own_loop(one)],
    }


@case
def global_seed():
    model()  # making it seeds the generator
    warm, greedy = ts.Sampler(**KEYWORDS), ts.Sampler(temperature=0)
    processor = hf.SamplerLogitsProcessor(warm)
    calls = {
        "generate": lambda: generate(warm, length=4),
        "greedy": lambda: generate(greedy, length=2),
        "copies": lambda: generate(warm, length=3, num_return_sequences=2),
        "seeded": lambda: generate(warm, length=2, seeds=[1, 2, 3]),
        "pipeline": lambda: through_pipeline(warm, 3),
        "processor": lambda: with_processor(processor, length=4),
        "greedy processor": lambda: with_processor(hf.SamplerLogitsProcessor(greedy), length=2),
        "own loop": lambda: in_own_loop(processor),
    }
    return after_global_seed("torch", calls)
