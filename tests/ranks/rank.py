"""What each of two gloo ranks draws."""

from unittest import mock

import torch
import transformers
from torch import distributed
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import tokensampler as ts
from tokensampler import hf

SAMPLER = ts.Sampler(temperature=1.2, top_p=0.95, repetition_penalty=1.3)
PROMPTS = torch.tensor([[1, 2, 3], [4, 5, 6]])
SCORES = torch.randn(3, 101, generator=torch.Generator().manual_seed(0))  # the shards are uneven
HISTORY = [5, 60, 5]


def generate(model, seed):
    return hf.generate(model, SAMPLER.replace(seed=seed), PROMPTS, max_new_tokens=12)


def halve(tokens, scores):
    return scores * torch.full(scores.shape, 0.5)  # this fails for a DTensor


def calls(scores):
    """What each way into the sampler gives for these scores."""
    seeded = SAMPLER.replace(seed=7)
    draw = seeded.draw(scores, tokens=HISTORY, logprobs=2, model_logprob=True)
    generations = [seeded.start(HISTORY, stream=row) for row in range(3)]
    return {
        "call": seeded(scores, tokens=HISTORY),
        "draw": [draw.token, draw.logprob, draw.model_logprob],
        "bfloat16": ts.Sampler(seed=7)(scores.bfloat16()),
        "last": ts.Sampler(seed=7)(scores[None], last=True),
        "hook": ts.Sampler(stages=[ts.TopK(50), halve], seed=7)(scores),
        "probs": torch.from_numpy(seeded.probs(scores, tokens=HISTORY)),
        "explain": torch.tensor(seeded.explain(scores, tokens=HISTORY, row=1).token),
        "step": [ts.step(generations, scores), generations[0].step(scores[0])],
        "verify": torch.tensor(seeded.start(HISTORY).verify([3, 4], scores)),
        "score": seeded.score(scores, [3, 4, 5], prompt=HISTORY).logprob,
        "kept": seeded.kept_mask(scores, prompt=HISTORY),
        "categorical": ts.categorical(scores, seed=7),
    }


def unseeded_calls(scores):
    sampler = ts.Sampler()
    return [
        sampler(scores),
        ts.Sampler(stages=[halve])(scores),
        sampler.start().step(scores[0]),
        ts.step([sampler.start() for _ in range(3)], scores),
        ts.categorical(scores),
    ]


def gradient(scores):
    scores = scores.detach().requires_grad_()
    ts.Sampler(temperature=0.7).score(scores, [3, 4, 5]).logprob.sum().backward()
    return scores.grad


def main(folder, rank):
    mesh = distributed.device_mesh.init_device_mesh("cpu", (2,))
    layouts = {
        "vocabulary": distribute_tensor(SCORES, mesh, [Shard(1)]),
        "rows": distribute_tensor(SCORES, mesh, [Shard(0)]),
        "replicated": distribute_tensor(SCORES, mesh, [Replicate()]),
        "partial": DTensor.from_local(SCORES / 2, mesh, [Partial()]),
    }
    results = {name: calls(scores) for name, scores in layouts.items()}
    results["gradient"] = gradient(layouts["vocabulary"]).full_tensor()
    torch.manual_seed(rank)
    results["unseeded"] = unseeded_calls(layouts["vocabulary"])

    sharded = transformers.DistributedConfig(tp_size=2)
    # transformers shards onto torch's accelerator, and refuses to if that is a Mac's.
    with mock.patch.object(torch._C, "_get_accelerator", lambda: torch.device("cpu")):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder / "model", distributed_config=sharded
        )
    weight = model.model.layers[0].mlp.up_proj.weight
    results["shard"] = (weight.to_local() if isinstance(weight, DTensor) else weight).detach()
    results["generate"] = generate(model, 7)
    torch.manual_seed(rank)
    results["generate unseeded"] = generate(model, None)
    return results
