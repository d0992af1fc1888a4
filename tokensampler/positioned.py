"""Draws for mlx-vlm, which tells a sampler the sequence and the position of each row."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tokensampler.arrays import Array, framework_of
from tokensampler.stages.temperature import Temperature

if TYPE_CHECKING:
    from tokensampler.sampler import Sampler


def sample_target(
    sampler: "Sampler", scores: Array, row_ids: Sequence[int], positions: Sequence[int]
) -> Array:
    framework_of(scores)
    if len(scores.shape) != 2 or not scores.shape[0] == len(row_ids) == len(positions):
        raise ValueError(
            f"row_ids and positions must each have one entry for each row of scores [rows, V], but "
            f"have {len(row_ids)} and {len(positions)} for scores of shape {tuple(scores.shape)}"
        )
    if stage := sampler._chain.memory or sampler._chain.reads_history:
        raise ValueError(
            f"{stage} follows one sequence, which sample_target cannot do: pass "
            "**tokensampler.mlx_lm.generation_kwargs(sampler) instead of sampler="
        )
    if isinstance(sampler.seed, list):
        raise ValueError(
            f"seed must be one integer, since mlx-vlm's rows come and go, but is {sampler.seed}"
        )
    if sampler.seed is None:
        # A batch can give all its rows the id 0. Unseeded rows must be independent even so.
        return sampler.draw(scores).token
    return sampler.draw(scores, position=positions, stream=row_ids).token


def proposer_for(sampler: "Sampler") -> "Sampler":
    # The columns are a drafter's candidates and not token ids, so a ban or a bias would hit the
    # wrong ones. Whatever is proposed, the text is that of sample_target.
    stages = [stage for stage in sampler.stages if isinstance(stage, Temperature)]
    return sampler._replace(stages=stages, vocab_size=None)
