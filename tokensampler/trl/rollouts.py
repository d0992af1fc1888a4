"""A trainer's rollouts, drawn by a sampler that is made afresh for each global step."""

import hashlib

import numpy as np
import torch
from transformers import GenerationConfig, PreTrainedModel, TrainerState

import tokensampler as ts
from tokensampler import hf
from tokensampler.caller import warn
from tokensampler.trl import seam
from tokensampler.trl.settings import removes_tokens, sampler_for, without_sampling

_WIDE = 8192  # ids at one token. From here on, padding to them rivals the rest of a step's memory


def attach(trainer: seam.Trainer, sampler: ts.Sampler | None = None) -> None:
    """Have a sampler write the rollouts of TRL's GRPOTrainer or RLOOTrainer.

    GRPO's update then scores each token under the ids that its rollout kept. A rollout depends on
    the seed, the global step, the rank and the prompt, so a resumed run goes on as if unbroken.
    What would bypass the sampler, and a stage that the update cannot score, raise ValueError.

    Args:
        sampler: with the trainer's temperature, and any cuts and masks. By default it has the
            trainer's own settings. Without a seed, it takes the trainer's.
    """
    seam.check(trainer)
    seam.route_rollouts(trainer, _RolloutWriter(trainer, sampler_for(trainer, sampler)))


class _RolloutWriter:
    def __init__(self, trainer: seam.Trainer, sampler: ts.Sampler) -> None:
        self._trainer, self._sampler = trainer, sampler
        self._keeps = seam.scores_under_kept(trainer) and removes_tokens(sampler)
        self._current: tuple[TrainerState, int, ts.Sampler] | None = None
        self._has_warned = False

    def __call__(
        self, model: PreTrainedModel, /, generation_config: GenerationConfig, **inputs: object
    ) -> tuple[torch.Tensor, seam.Kept | None]:
        sequences, details = hf.generate(
            model,
            self._for_training() if model.training else self._for_step("evaluation"),
            inputs | without_sampling(generation_config),
            by_prompt=True,
            return_details=True,
            return_kept=self._keeps,
        )
        if not self._keeps:
            return sequences, None
        kept = [[ids.astype(np.int64) for ids in row.kept] for row in details]
        self._warn_if_wide(kept)
        return sequences, kept

    def _for_training(self) -> ts.Sampler:
        """One sampler serves a whole step, so that a prompt that comes up again in it gets new
        samples. Each call of `train` has a state of its own."""
        state, current = self._trainer.state, self._current
        if not current or current[0] is not state or current[1] != state.global_step:
            current = self._current = state, state.global_step, self._for_step("training")
        return current[2]

    def _for_step(self, purpose: str) -> ts.Sampler:
        step, rank = self._trainer.state.global_step, self._trainer.accelerator.process_index
        key = f"{self._sampler.seed} {step} {rank} {purpose}".encode()
        seed = int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little")
        sampler = self._sampler.replace(seed=seed)
        sampler.reset()  # or it would share its count of the prompts seen with earlier steps
        return sampler

    def _warn_if_wide(self, kept: seam.Kept) -> None:
        widest = max(len(ids) for row in kept for ids in row)
        if widest > _WIDE and not self._has_warned:
            self._has_warned = True
            size = len(kept) * max(map(len, kept)) * widest * 8
            warn(
                f"a token kept {widest:,} ids, and TRL pads every token's to the widest: that is "
                f"{size / 2**20:,.0f} MiB for this batch, which the update copies several times. "
                "Add a top_k, such as 512, to bound it"
            )
