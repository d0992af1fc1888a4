"""The sampler in transformers' `generate`, and transformers' processors outside it."""

from tokensampler.hf.generation import generate
from tokensampler.hf.processor import SamplerLogitsProcessor
from tokensampler.hf.wrapped import wrap

__all__ = ["SamplerLogitsProcessor", "generate", "wrap"]
