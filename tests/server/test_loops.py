"""The server's two loops without HTTP: on a GPU, and on models with other kinds of cache."""

import argparse
import json
import shutil

import mlx.core as mx
import pytest
from mlx_lm.models import llama, mamba

from tests.emulator import metal_device
from tests.support.tiny_models import CONFIG, VOCAB_SIZE
from tokensampler.backends.metal import device
from tokensampler.cli.serve import add_mlx_lm_flags
from tokensampler.server.jobs import Delta, Job
from tokensampler.server.model import stock
from tokensampler.server.model.alone import Alone
from tokensampler.server.model.batch import Batched
from tokensampler.server.model.cache import PromptCache
from tokensampler.server.model.models import Loaded, ModelKey
from tokensampler.server.model.task import Task
from tokensampler.server.schema.bodies import CompletionBody

FIELDS = {"prompt": ["The ferry left", "A"], "n": 2, "temperature": 1, "max_tokens": 6}
SLIDING = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
SLIDING |= {"sliding_window": 4}
RECURRENT = {"model_type": "mamba", "state_size": 4, "conv_kernel": 3, "time_step_rank": 2}
RECURRENT |= {"use_bias": False, "use_conv_bias": True}


def load(folder, draft=None):
    parser = argparse.ArgumentParser()
    add_mlx_lm_flags(parser)
    own = argparse.Namespace(defaults="mlx-lm", given=[])
    flags = parser.parse_args(["--prefill-step-size=5"], own)
    return Loaded(stock.make_provider(flags), ModelKey(str(folder), None, draft), flags)


def choices(model, loop, cache=None, **fields):
    """Each choice's ids."""
    events, cache = [], cache or PromptCache(10, None)
    job = Job(0, model.key, CompletionBody.read(FIELDS | fields | {"logprobs": 0}), seed=1)
    task = Task(job, model, lambda _, event: events.append(event))
    if loop is Alone:
        list(Alone(task, model, cache).steps())
    else:
        batch = Batched(model, cache)
        batch.add(task)
        while not task.is_over:
            batch.step()
    deltas = sorted((e for e in events if isinstance(e, Delta)), key=lambda delta: delta.choice)
    return [tuple(entry.id for entry in delta.entries) for delta in deltas]


@pytest.mark.parametrize("loop", [Batched, Alone])
def test_a_gpu_gives_the_same_tokens(folders, loop):
    model, fields = load(folders["random"]), {"top_k": 20, "repetition_penalty": 2}
    on_cpu = choices(model, loop, **fields)
    with metal_device() as emulator:
        assert device.available()
        assert choices(model, loop, **fields) == on_cpu
        assert emulator is None or emulator.dispatches
    assert len(set(on_cpu)) == 4


@pytest.mark.parametrize(("family", "settings"), [(llama, SLIDING), (mamba, RECURRENT)])
def test_caches_that_cannot_be_trimmed(folders, tmp_path, family, settings):
    folder = shutil.copytree(folders["random"], tmp_path / "model")
    config = {**CONFIG, "vocab_size": VOCAB_SIZE, **settings}
    mx.random.seed(0)
    weights = family.Model(family.ModelArgs.from_dict(config))
    weights.apply(lambda w: 8 * w if w.ndim > 1 else w)  # so that the context matters
    weights.save_weights(str(folder / "model.safetensors"))
    (folder / "config.json").write_text(json.dumps(config))

    model, cache = load(folder), PromptCache(10, None)
    alone = choices(model, Alone)
    assert len(set(alone)) == 4
    for loop in Batched, Batched, Alone:  # the last two find the prompts in the cache
        assert choices(model, loop, cache) == alone
