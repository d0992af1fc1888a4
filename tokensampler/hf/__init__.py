"""The sampler in transformers' `generate`, and transformers' processors outside it."""

from tokensampler.hf.wrapped import wrap

__all__ = ["wrap"]
