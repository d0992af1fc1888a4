"""The sampler in mlx-lm's generation loops."""

from tokensampler.extras import needs_extra as _needs_extra

with _needs_extra("mlx"):
    from tokensampler.mlx_lm.batch import batch_generate
    from tokensampler.mlx_lm.pair import generation_kwargs
    from tokensampler.mlx_lm.presets import make_sampler

__all__ = ["batch_generate", "generation_kwargs", "make_sampler"]
