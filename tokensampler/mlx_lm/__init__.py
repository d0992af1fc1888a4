"""The sampler in mlx-lm's generation loops."""

from tokensampler.drop_in.installing import install, uninstall
from tokensampler.drop_in.sampler import make_sampler
from tokensampler.extras import needs_extra as _needs_extra

with _needs_extra("mlx"):
    from tokensampler.mlx_lm.batch import batch_generate
    from tokensampler.mlx_lm.pair import generation_kwargs

__all__ = ["batch_generate", "generation_kwargs", "install", "make_sampler", "uninstall"]
