"""On a GPU the server draws its batch as one, and builds each step while the last one runs."""

import contextlib
import itertools

import numpy as np
import pytest

from tests.emulator import emulated_device, metal_device
from tests.emulator.overlap import watched
from tests.server.models import END_THINK
from tests.server.test_loops import load
from tests.support.tiny_models import EOS
from tokensampler.backends.metal import device
from tokensampler.server.errors import ApiError
from tokensampler.server.jobs import Delta, Job
from tokensampler.server.model import logprobs
from tokensampler.server.model.alone import Alone
from tokensampler.server.model.batch import Batched
from tokensampler.server.model.cache import PromptCache
from tokensampler.server.model.task import Task
from tokensampler.server.schema.bodies import CompletionBody

pytestmark = pytest.mark.slow

LENGTH = 10
FIELDS = {"prompt": [[58]], "temperature": 1, "max_tokens": LENGTH, "ignore_eos": True}
REQUESTS = {
    "plain": {},
    "cuts": {"top_k": 20, "top_p": 0.9, "min_p": 0.01},
    "greedy": {"temperature": 0},
    "penalties": {"repetition_penalty": 2, "frequency_penalty": 0.5, "logit_bias": {"97": 1}},
    "min_tokens": {"min_tokens": 8, "ignore_eos": False, "max_tokens": 8},
    "grammar": {"guided_regex": "[a-c]{40}"},
    "thinking": {"thinking_budget": 2, "logit_bias": {str(END_THINK): -9}},
    "phrases": {"banned_strings": ["xy", "aa"]},
    "loops": {"repetition_detection": {"max_pattern_size": 2, "min_count": 3}}
    | {"ignore_eos": False, "logit_bias": {str(EOS): -99}},
    "the model's log-probabilities": {"logprobs": 2},
    "sampled log-probabilities": {"logprobs": 3, "logprobs_mode": "sampled", "top_k": 2},
    "fewer of them": {"logprobs": 0, "logprobs_mode": "sampled"},
}


@pytest.fixture(scope="module")
def model(folders):
    return load(folders["agent"])


@contextlib.contextmanager
def on_the_cpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device, "is_default", lambda: False)
        yield


def serve(model, loop, requests, after_each_step=lambda: None):
    """What each request is sent: its only delta, or its error. Request i has the seed i."""
    sent, cache = {}, PromptCache(0, None)

    def send(number, event):
        if isinstance(event, Delta):
            sent[number] = event._replace(calls=[call["function"] for call in event.calls])
        elif isinstance(event, ApiError):
            sent[number] = event

    bodies = [CompletionBody.read(FIELDS | fields) for fields in requests]
    tasks = [Task(Job(i, model.key, body, seed=i), model, send) for i, body in enumerate(bodies)]
    if loop is Alone:
        for task in tasks:
            list(Alone(task, model, cache).steps())
    else:
        batch = Batched(model, cache)
        for task in tasks:
            batch.add(task)
        while not all(task.is_over for task in tasks):
            batch.step()
            after_each_step()
    return [sent[number] for number in range(len(tasks))]


@pytest.mark.parametrize("loop", [Batched, Alone])
@pytest.mark.parametrize("name", REQUESTS)
def test_a_request_stays_one_token_behind(model, loop, name):
    with on_the_cpu():
        wanted = serve(model, loop, [REQUESTS[name]])
    with metal_device(), watched(model.provider.model) as queue:
        assert serve(model, loop, [REQUESTS[name]]) == wanted
    assert queue.stalls() == []
    assert len(queue.waits()) <= queue.passes - 3


def test_a_mixed_batch_stays_one_token_behind_and_each_gets_what_it_gets_alone(model):
    with on_the_cpu():
        wanted = serve(model, Alone, REQUESTS.values())
    with metal_device(), watched(model.provider.model) as queue:
        assert serve(model, Batched, REQUESTS.values()) == wanted
    # When a row leaves, mlx-lm's cache waits to learn how much padding it can drop.
    assert [wait for wait in queue.stalls() if not wait.where.startswith("filter")] == []


def test_a_planted_readback_is_seen(model, monkeypatch):
    monkeypatch.setattr(logprobs, "on_host", lambda array, row: np.array(array[row]))
    with metal_device(), watched(model.provider.model) as queue:
        serve(model, Batched, [{"logprobs": 1}])
    assert len(queue.stalls()) == queue.passes - 3


@pytest.mark.parametrize("others", [[], [{"mirostat": 2}]], ids=["all on the GPU", "one is not"])
def test_32_requests_take_at_most_10_dispatches_a_step(model, others):
    requests = [*others, *itertools.islice(itertools.cycle(REQUESTS.values()), 32 - len(others))]
    requests = [fields | {"max_tokens": 9} for fields in requests]
    with emulated_device() as emulator:
        serve(model, Batched, requests)  # in which each new variant of a kernel checks itself
        totals = [len(emulator.dispatches)]
        serve(model, Batched, requests, lambda: totals.append(len(emulator.dispatches)))
    counts = [after - before for before, after in itertools.pairwise(totals)]
    # mlx-lm takes in 8 prompts a step, and draws their first tokens in a call of their own.
    assert all(0 < count <= 10 for count in counts[4:-1]) and len(counts) > 9


def test_with_a_draft_a_request_without_controls_waits_only_where_mlx_lm_does(folders):
    model = load(folders["random"], folders["drafter"])
    names = "penalties", "the model's log-probabilities", "sampled log-probabilities"
    for fields in map(REQUESTS.get, names):
        with on_the_cpu():
            wanted = serve(model, Alone, [fields])
        with metal_device(), watched(model.provider.model, model.provider.draft_model) as queue:
            assert serve(model, Alone, [fields]) == wanted
        assert {wait.where.split(":")[0] for wait in queue.waits()} == {"speculative_generate_step"}


def test_an_error_fails_only_its_request_when_its_token_is_written(model):
    dead_end = {"guided_regex": "ab!", "banned_tokens": [ord("!")]}
    with metal_device():
        fine, failed, short = serve(model, Batched, [{}, dead_end, dead_end | {"max_tokens": 1}])
    assert (failed.status, failed.code) == (400, "no_token_left")
    assert (fine.finish_reason, short.finish_reason) == ("length", "length")
