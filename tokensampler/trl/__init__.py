"""The sampler in TRL's GRPOTrainer and RLOOTrainer."""

from tokensampler.extras import needs_extra as _needs_extra

with _needs_extra("trl"):
    from tokensampler.trl.rollouts import attach

__all__ = ["attach"]
