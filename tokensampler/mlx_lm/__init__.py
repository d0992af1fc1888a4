"""The sampler in mlx-lm's generation loops."""

from tokensampler.mlx_lm.presets import make_sampler

__all__ = ["make_sampler"]
