"""Cases for the arguments that tokensampler.mlx_lm and tokensampler.hf gained."""

import tokensampler as ts
from tests.released import in_mlx_lm, in_transformers
from tests.released.answers import SECOND
from tests.released.core import KEYWORDS
from tests.released.second.grammars import SOURCES
from tests.support.tiny_models import tiny_tokenizer
from tokensampler import hf
from tokensampler.grammar import Grammar
from tokensampler.mlx_lm import batch_generate, generation_kwargs

GENERATED = [[97, 98], [99], [100, 101, 102]]


def sampler():
    return ts.Sampler(**KEYWORDS, frequency_penalty=-0.5, seed=7)


def grammar(kind="regex"):
    return getattr(Grammar, kind)(SOURCES[kind], tiny_tokenizer())


def in_a_batch(run):
    counting = sampler()
    samplers = [sampler(), ts.Sampler(temperature=0), ts.Sampler(stages=[ts.Mirostat(3)], seed=8)]
    return {
        "samplers": run(samplers),
        "first stream": run(sampler(), stream=4),
        "streams": run(sampler(), seeds=[1, 2, 3], stream=[2, 0, 9]),
        "generated": run(sampler(), generated=GENERATED),
        "by_prompt": [run(counting, by_prompt=True), run(counting, by_prompt=True)],
        "grammar": run(sampler(), grammar=grammar()),
        "grammars": run(sampler(), grammar=[grammar("choice"), None, grammar("lark")]),
    }


@SECOND.case
def mlx_lm_pair():
    def run(length=12, loop=None, **kwargs):
        pair = generation_kwargs(sampler(), prompt=in_mlx_lm.PROMPT, **kwargs)
        tokens = in_mlx_lm.stream(length, **pair, **loop or {})
        return [tokens, pair["sampler"].seed, pair["sampler"].finished]

    return {
        "stream": run(stream=3),
        "grammar": run(80, grammar=grammar("json_schema")),
        "grammar, cut short": run(2, grammar=grammar()),
        "grammar, draft": run(20, in_mlx_lm.drafting(), grammar=grammar()),
    }


@SECOND.case
def mlx_lm_batches():
    def run(sampler, **kwargs):
        options = {"max_tokens": 12, "return_token_ids": True, **kwargs}
        result = batch_generate(*in_mlx_lm.lm(), in_mlx_lm.PROMPTS, sampler, **options)
        seeds = None if isinstance(sampler, list) else result.seeds  # the greedy one has none
        return [result.token_ids, seeds, result.streams, result.finish_reasons]

    processors = [[in_mlx_lm.favour_history], [], []]
    return in_a_batch(run) | {"processors": run(sampler(), logits_processors=processors)}


@SECOND.case
def transformers_batches():
    inputs = in_transformers.encode(in_transformers.PROMPTS)

    def run(sampler, **kwargs):
        options = {"max_new_tokens": 12, "return_details": True, **inputs, **kwargs}
        output, details = hf.generate(in_transformers.model(), sampler, **options)
        seeds = None if isinstance(sampler, list) else [each.seed for each in details]
        return [output[:, 14:], seeds, [[each.stream, each.finished] for each in details]]

    copies = run(sampler(), by_prompt=True, num_return_sequences=2)
    return in_a_batch(run) | {"by_prompt, copies": copies}


@SECOND.case
def transformers_processor():
    def run(**kwargs):
        processor = hf.SamplerLogitsProcessor(sampler(), **kwargs)
        calls = [in_transformers.with_processor(processor, length=6) for _ in range(2)]
        return [calls, processor.seeds, processor.streams]

    return {
        "stream": run(stream=4),
        "by_prompt": run(by_prompt=True),
        "generated": run(generated=[list(b"ft"), [], list(b"cab")]),
    }
