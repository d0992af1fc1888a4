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
from tokensampler.server.jobs import Delta, Job, Progress
from tokensampler.server.model import stock
from tokensampler.server.model.alone import Alone
from tokensampler.server.model.batch import Batched
from tokensampler.server.model.cache import PromptCache
from tokensampler.server.model.models import Loaded, ModelKey
from tokensampler.server.model.task import Task
from tokensampler.server.schema.bodies import ChatBody, CompletionBody

FIELDS = {"prompt": ["The ferry left", "A"], "n": 2, "temperature": 1, "max_tokens": 6}
SLIDING = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
SLIDING |= {"sliding_window": 4}
RECURRENT = {"model_type": "mamba", "state_size": 4, "conv_kernel": 3, "time_step_rank": 2}
RECURRENT |= {"use_bias": False, "use_conv_bias": True}


def load(folder, draft=None, step=5):
    parser = argparse.ArgumentParser()
    add_mlx_lm_flags(parser)
    own = argparse.Namespace(defaults="mlx-lm", given=[])
    flags = parser.parse_args([f"--prefill-step-size={step}"], own)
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
    assert choices(load(folder, step=2048), Batched) == alone  # no prompt is long


class Requests:
    """A batch, and the order in which it sends events."""

    def __init__(self, model):
        self.model, self.batch, self.sent = model, Batched(model, PromptCache(10, None)), []

    def add(self, name, **fields):
        kind = ChatBody if "messages" in fields else CompletionBody
        job = Job(name, self.model.key, kind.read({"ignore_eos": True} | fields), seed=1)
        task = Task(job, self.model, lambda *event: self.sent.append(event))
        self.batch.add(task)
        return task

    def finish(self, task):
        while not task.is_over:
            self.batch.step()
        return task

    def parts(self, name):
        return sum(to == name and isinstance(event, Progress) for to, event in self.sent)


def test_a_newcomer_waits_for_no_further_part_of_a_long_prompt(folders):
    requests = Requests(load(folders["random"]))
    long = requests.add("long", prompt="long " * 9, max_tokens=1)
    requests.batch.step()
    requests.batch.step(expects_more=True)
    requests.finish(requests.add("short", prompt="short", max_tokens=3))
    assert requests.parts("long") == 1
    for _ in range(18):  # requests that are never ready do not stop it
        requests.batch.step(expects_more=True)
    assert requests.parts("long") == 2
    requests.finish(long)


def test_long_prompts_take_turns_up_to_the_prompt_concurrency(folders):
    requests = Requests(load(folders["random"]))
    tasks = [requests.add(i, prompt=f"{i} " * 20, max_tokens=1) for i in range(9)]
    for _ in range(16):
        requests.batch.step()
    assert list(map(requests.parts, range(9))) == [2] * 8 + [0]
    tasks[0].is_over = True
    requests.finish(tasks[8])
    assert requests.parts(0) == 2


def test_a_long_system_message_is_kept_for_the_next_chat(folders):
    def cached(step):
        requests = Requests(load(folders["random"], step=step))
        system = {"role": "system", "content": "Be brief. " * 3}
        chats = [[system, {"role": "user", "content": text}] for text in ("One", "Two", "Two")]
        tasks = [requests.finish(requests.add(0, messages=chat, max_tokens=2)) for chat in chats]
        return [task.cached_tokens for task in tasks]

    assert cached(5) == cached(2048) == [0, 45, 58]
