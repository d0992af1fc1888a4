"""The processor, called as vLLM calls it, for what no engine on a CPU shows."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from vllm import SamplingParams
from vllm.config import ModelConfig
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext

import tokensampler as ts
from tests.emulator import emulated_cuda
from tests.support.tiny_models import EOS, VOCAB_SIZE
from tokensampler.vllm import Processor, sampling_params

PROMPT = [5, 6, 7]
SCORES = np.random.default_rng(0).normal(size=(3, VOCAB_SIZE)).astype(np.float32)
SAMPLER = ts.Sampler(temperature=0.8, top_k=40, repetition_penalty=1.3, seed=7)


@pytest.fixture(scope="module")
def make(model):
    model_config = ModelConfig(model.folder)

    def make(ids=PROMPT, **changes):
        """A processor with three slots, which all hold these ids."""
        config = {
            "model_config": model_config,
            "parallel_config": SimpleNamespace(data_parallel_index=0),
            "additional_config": {},
            "speculative_config": None,
            "watermark_config": None,
        }
        lengths = SimpleNamespace(np=np.full(3, len(PROMPT)))
        states = SimpleNamespace(max_num_reqs=3, prompt_len=lengths, prefill_len=lengths)
        states.all_token_ids = SimpleNamespace(gpu=torch.tensor([ids] * 3))
        return Processor(SimpleNamespace(**config | changes), states)

    return make


def step(processor, ids=PROMPT, device="cpu"):
    """The scores that vLLM's sampler gets."""
    slots, zeros = torch.arange(3).to(device), torch.zeros(3, dtype=torch.int64).to(device)
    context = LogitsContext(
        slots, slots, np.arange(3), zeros, zeros + ids[-1], zeros + len(ids) - 1, None
    )
    return processor.apply(torch.tensor(SCORES).to(device), context).cpu().numpy()


def left(scores):
    return np.flatnonzero(scores > -np.inf).tolist()


@pytest.mark.parametrize("asker", ["request", "engine", "nobody"])
def test_on_an_emulated_gpu(make, asker):
    own = {"tokensampler": {"backend": "cuda"}} if asker == "engine" else {}
    with emulated_cuda() as device, mock.patch.object(ts, "draw_batch", wraps=ts.draw_batch) as spy:
        processor = make(additional_config=own)
        sampler = SAMPLER.replace(backend="cuda" if asker == "request" else "auto")
        assert processor.add_request(1, sampling_params(sampler))
        assert not processor.add_request(2, SamplingParams())
        scores = step(processor, device="cuda")
        assert bool(device.dispatches) == (asker != "nobody")
    assert [call.args[1].shape for call in spy.call_args_list] == [(1, VOCAB_SIZE)]
    assert left(scores[1]) == [SAMPLER.start(PROMPT).step(SCORES[1])]
    assert np.array_equal(scores[[0, 2]], SCORES[[0, 2]])


def test_requests_for_two_back_ends_share_a_step(make):
    nothing_left = ts.Sampler(allowed_tokens=[5], banned_tokens=[5], on_invalid="raise")
    with emulated_cuda():
        processor = make()
        samplers = SAMPLER.replace(backend="cuda"), nothing_left, SAMPLER
        for slot, sampler in enumerate(samplers):
            processor.add_request(slot, sampling_params(sampler))
        scores = step(processor, device="cuda")
    first, last = (SAMPLER.start(PROMPT).step(SCORES[row]) for row in (0, 2))
    assert list(map(left, scores)) == [[first], [EOS], [last]]


def test_it_follows_a_token_that_vllm_wrote_in_place_of_ours(make):
    sampler = ts.Sampler(stages=[ts.BannedSequences([[9, 1]]), ts.AllowedTokens([1, 2])], seed=1)
    sampler = sampler.replace(stages=[*sampler.stages, ts.LogitBias({1: 50})])
    processor = make([*PROMPT, 9])
    processor.add_request(0, sampling_params(sampler))
    assert left(step(processor)[0]) == [1]
    assert left(step(processor, [*PROMPT, 9])[0]) == [2]


def test_memory_outlasts_the_loss_of_a_slot(make, caplog):
    sampler = ts.Sampler(stages=[ts.Mirostat(4, 100)], seed=2)
    generation = sampler.start(PROMPT)
    first, second = (int(generation.step(SCORES[row])) for row in (0, 1))
    processor = make([*PROMPT, first])
    processor.add_request(0, sampling_params(sampler))
    step(processor)
    processor.add_request(0, SamplingParams())
    processor.add_request(1, sampling_params(sampler))
    assert left(step(processor, [*PROMPT, first])[1]) == [second]
    assert "without the memory" not in caplog.text

    stranger = make([*PROMPT, first])
    stranger.add_request(1, sampling_params(sampler))
    assert left(step(stranger, [*PROMPT, first])[1]) != [second]
    assert "without the memory" in caplog.text


@pytest.mark.parametrize(
    "change",
    [
        {"additional_config": {"tokensampler": {"backend": "metal"}}},
        {"watermark_config": "any"},
        {"speculative_config": SimpleNamespace(rejection_sample_method="synthetic")},
    ],
    ids=min,
)
def test_an_engine_that_cannot_honour_its_settings_does_not_start(make, change):
    with pytest.raises(ValueError, match=f"{min(change)}|rejection_sample_method"):
        make(**change)
