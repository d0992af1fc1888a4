"""The sampler inside vLLM: `--logits-processors tokensampler.vllm:Processor`."""

from tokensampler.vllm.params import sampling_params
from tokensampler.vllm.processor import Processor

__all__ = ["Processor", "sampling_params"]
