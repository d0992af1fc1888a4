"""`score(..., kept=)`: the ids that a rollout kept take the place of the cuts and masks."""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokensampler.arrays import find_framework, to_numpy
from tokensampler.engine.chain import Chain
from tokensampler.engine.engine import Engine
from tokensampler.operations import Kind
from tokensampler.stages import AdaptiveP, DynamicTemperature, controls, edits
from tokensampler.stages.base import Stage

_MASKS = (
    *(edits.AllowedTokens, edits.BannedTokens, controls.BannedSequences),
    *(controls.NoRepeatNGram, controls.MinTokens, controls.ThinkingBudget),
)
_FORM = "kept must hold the ids that were left at each token of each sequence"


def without_cuts(engines: Sequence[Engine]) -> list[Engine]:
    """With only the stages that reweight. A Thinking stays if it tells two chains' turns apart."""
    result = []
    for engine in engines:
        chain, stages = engine.chain, []
        for stage in chain.links:
            # The kept ids are applied first, so no stage may look at the scores of the others.
            is_whole = isinstance(stage, DynamicTemperature | AdaptiveP)
            if is_whole or not isinstance(stage, Stage) or getattr(stage, "normalized", False):
                raise ValueError(
                    f"{stage!r} reads the whole row, so it cannot be scored under kept=: leave it "
                    "out of the sampler"
                )
            if stage._op.kind in (Kind.EDIT, Kind.TEMPERATURE) and not isinstance(stage, _MASKS):
                stages.append(stage)
        thinking = chain.thinking if len(engines) > 1 else None
        result.append(engine.with_parts(chain=Chain(stages, chain.vocab_size, thinking)))
    return result


class KeptIds:
    """A sparse copy of `kept`, since a backward pass may come after the caller has changed it.

    Args:
        sequences: for each, its sets of ids. It has one for each position, or for each real token.
        real: [sequences, positions]: which tokens are not padding.
    """

    def __init__(self, sequences: Any, real: NDArray[np.bool_], size: int) -> None:
        self._rows, self._size = len(real), size
        self._sets: dict[tuple[int, int], NDArray[np.int32]] = {}
        if _length(sequences) != len(real):
            raise ValueError(f"{_FORM}, but has {len(sequences)} for {len(real)} sequences")
        for row, sets in enumerate(sequences):
            places = np.flatnonzero(real[row]).tolist()
            if _length(sets) == real.shape[1]:
                sets = [sets[t] for t in places]
            if len(sets) != len(places):
                raise ValueError(
                    f"{_FORM}, but has {len(sets)} sets for the {len(places)} tokens of "
                    f"sequence {row}"
                )
            self._sets.update({(row, t): self._ids(x) for t, x in zip(places, sets, strict=True)})

    def mask_at(self, t: int) -> NDArray[np.int32]:
        """The bitmask [sequences, words] of one position."""
        flags = np.zeros((self._rows, -(-self._size // 32) * 32), bool)
        for row, own in enumerate(flags):
            own[self._sets.get((row, t), slice(None))] = True
        return np.packbits(flags, axis=1, bitorder="little").view("<i4")

    def _ids(self, given: Any) -> NDArray[np.int32]:
        ids = to_numpy(given)
        # A row of `kept_mask`, perhaps cast: as ids, so many zeros and ones would only repeat.
        is_row = ids.shape == (self._size,)
        if is_row and (ids.dtype == bool or (self._size > 2 and ((ids == 0) | (ids == 1)).all())):
            ids = np.flatnonzero(ids)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise TypeError(f"{_FORM}, but one set has shape {ids.shape} and dtype {ids.dtype}")
        if not 0 <= (highest := int(ids.max()) if ids.size else -1) < self._size:
            raise ValueError(
                f"kept must have an id at each token, and all below V, which is {self._size}, but "
                + (f"holds {highest}" if highest >= 0 else "one set is empty")
            )
        return ids[ids >= 0].astype(np.int32)


def on_host(kept: object) -> object:
    """One array is read back whole, and not a set at a time."""
    return to_numpy(kept) if find_framework(kept) else kept


def _length(values: object) -> int:
    if not isinstance(values, Sized) or getattr(values, "shape", None) == ():
        raise TypeError(f"{_FORM}, but has {values!r:.60} in place of a list")
    return len(values)
