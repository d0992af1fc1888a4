"""The sampler in transformers' `generate`, and transformers' processors outside it."""

from tokensampler.extras import needs_extra as _needs_extra

with _needs_extra("hf"):
    from tokensampler.hf.call import Details
    from tokensampler.hf.generation import generate
    from tokensampler.hf.processor import SamplerLogitsProcessor
    from tokensampler.hf.wrapped import wrap

__all__ = ["Details", "SamplerLogitsProcessor", "generate", "wrap"]
