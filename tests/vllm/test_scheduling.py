"""A seed's tokens do not depend on how vLLM schedules the work."""

import pytest
from vllm.sampling_params import StructuredOutputsParams

import tokensampler as ts
from tests.support.tiny_models import EOS
from tests.vllm.engines import PROMPTS, SAMPLERS, counter, generate
from tokensampler.vllm import sampling_params


def test_chunked_prefill_and_preemption(model):
    """Two texts need four blocks and three are free, so the second gives way and comes back."""
    samplers = [SAMPLERS[0], SAMPLERS[2], SAMPLERS[1]]
    prompts = [PROMPTS[0], PROMPTS[2], PROMPTS[0]]
    params = [sampling_params(each, seed=7, max_tokens=20) for each in samplers]
    options = {"max_num_batched_tokens": 16, "max_model_len": 64, "enable_prefix_caching": False}
    with model.engine(block_size=32, num_gpu_blocks_override=4, **options) as llm:
        for pair in slice(0, 2), slice(1, 3):
            before = counter(llm, "num_preemptions")
            texts = generate(llm, prompts[pair], params[pair])
            assert counter(llm, "num_preemptions") > before
            cases = zip(samplers[pair], prompts[pair], strict=True)
            assert texts == [model.texts(sampler, prompt, 7, 20) for sampler, prompt in cases]


class TestSpeculation:
    @pytest.fixture(scope="class")
    @staticmethod
    def llm(model):
        drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
        with model.engine(speculative_config=drafts | {"prompt_lookup_min": 1}) as llm:
            yield llm

    def test_drafts_change_no_token(self, llm, model):
        """With so few letters, some drafts are right."""
        few = ts.AllowedTokens([97, 98])
        samplers = [
            ts.Sampler(stages=[few, ts.Temperature(4)]),
            ts.Sampler(stages=[few, ts.DRY(0.3), ts.XTC(0.3), ts.Temperature(4)]),
            ts.Sampler(stages=[few, ts.Temperature(4), ts.AdaptiveP(0.5, 0.5)]),
        ]
        params = [sampling_params(each, seed=7, max_tokens=20) for each in samplers]
        texts = generate(llm, PROMPTS, params)
        cases = zip(samplers, PROMPTS, strict=True)
        assert texts == [model.texts(sampler, prompt, 7, 20) for sampler, prompt in cases]
        accepted = counter(llm, "spec_decode_num_accepted_tokens")
        assert 0 < accepted < counter(llm, "spec_decode_num_draft_tokens")

    def test_with_structured_output(self, llm, model):
        def allowed(row, ids):
            return list(b"ab") if len(ids) < len(PROMPTS[2]) + 10 else [EOS]

        letters, sampler = StructuredOutputsParams(regex="[ab]{10}"), ts.Sampler(temperature=4)
        params = sampling_params(sampler, seed=7, max_tokens=12, structured_outputs=letters)
        [texts] = generate(llm, PROMPTS[2:], params)
        assert texts == model.texts(sampler, PROMPTS[2], 7, 12, prefix_allowed_tokens_fn=allowed)
