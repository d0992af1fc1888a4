"""Cases for tokensampler.vllm, whose processor is called as vLLM's model runner calls it."""

import copy
import json
from types import SimpleNamespace

import numpy as np
import torch

import tokensampler as ts
from tests.released.answers import SECOND
from tests.released.core import KEYWORDS, SCORES
from tests.released.second import vllm_outline as vllm
from tests.released.second.fields import FIELDS, PROMPT
from tests.released.second.generations import CHAINS, NEW_STAGES
from tests.support.tiny_models import EOS

CONFIG = SimpleNamespace(
    additional_config={},
    watermark_config=None,
    speculative_config=None,
    parallel_config=SimpleNamespace(data_parallel_index=0),
    model_config=SimpleNamespace(seed=5, try_get_generation_config=lambda: {"eos_token_id": EOS}),
)


def generate(plug_in, requests, length=20):
    """The tokens of admitted requests that run in one batch. Ids from 257 on are padding."""
    rows, start = len(requests), len(PROMPT)
    ids = torch.tensor([[*PROMPT.encode(), *[0] * length]] * rows)
    lengths = SimpleNamespace(np=np.full(rows, start))
    state = vllm.LogitsProcRequestState(SimpleNamespace(gpu=ids), rows, lengths, lengths, 300)
    processor, slots = plug_in.Processor(CONFIG, state), torch.arange(rows)
    for slot, params in enumerate(requests.values()):
        assert processor.add_request(slot, params)
    for end in range(start, start + length):
        last = torch.full((rows,), end - 1)
        context = vllm.LogitsContext(slots, slots * 0, slots.numpy(), ids[:, end - 1], last)
        scores = torch.tensor(np.roll(SCORES[0], 7 * end)).repeat(rows, 1)
        ids[:, end] = processor.apply(scores, context).argmax(1)
    return dict(zip(requests, ids[:, start:].tolist(), strict=True))


def admitted(plug_in, settings, **others):
    params = vllm.SamplingParams(extra_args={"tokensampler": json.dumps(settings)}, **others)
    plug_in.Processor.validate_params(params)
    return params


@SECOND.case
def fields():
    with vllm.plug_in() as plug_in:
        requests = {name: admitted(plug_in, each, seed=7) for name, each in FIELDS.items()}
        return generate(plug_in, requests)


@SECOND.case
def seeds_and_options():
    written = [{"stage": "LogitBias", "bias": {"97": 4}}, {"stage": "TopK", "k": 4}]
    with vllm.plug_in() as plug_in:
        requests = {
            "defaults": admitted(plug_in, {}, seed=7),
            "own seed": admitted(plug_in, {"seed": 2**64 - 1}),
            "negative seed": admitted(plug_in, {}, seed=-5),
            "the engine's seed": admitted(plug_in, {}),
            "the engine's next seed": admitted(plug_in, {"seed": -1}),
            "options": admitted(plug_in, {"vocab_size": 99, "backend": "cpu"}, seed=7),
            "stages": admitted(plug_in, {"stages": written, "on_invalid": "raise"}, seed=7),
            "vLLM's stop tokens": admitted(
                plug_in, {"min_tokens": 4, "logit_bias": {"9": 30}}, seed=7, stop_token_ids=[9]
            ),
        }
        # vLLM admits a request with n > 1 once, and gives copy i the seed plus i.
        requests["second copy"] = copy.copy(admitted(plug_in, {}, seed=7, n=2))
        vars(requests["second copy"]).update(n=1, seed=8)
        return generate(plug_in, requests, 8)


@SECOND.case
def sampling_params():
    chains = {name: stages for name, stages in CHAINS.items() if name != "hook"}
    chains |= {name: [stage, ts.TopK(4)] for name, stage in NEW_STAGES.items()}
    samplers = {name: ts.Sampler(stages=stages, seed=7) for name, stages in chains.items()}
    samplers["keywords"] = ts.Sampler(**KEYWORDS, vocab_size=200, seed=2**64 - 1)
    with vllm.plug_in() as plug_in:
        requests = {name: plug_in.sampling_params(each) for name, each in samplers.items()}
        requests["another seed"] = plug_in.sampling_params(samplers["cuts"], seed=8, max_tokens=9)
        return [generate(plug_in, requests, 8), [params.seed for params in requests.values()]]
