"""A drop-in for the make_sampler of mlx-lm and of mlx-vlm."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, cast

import tokensampler as ts
from tokensampler.drop_in.tally import TALLY
from tokensampler.typing import Array, ArrayT, Ids, Mask

_STAGE_OF = {
    "min_tokens_to_keep": "min_p",
    "xtc_threshold": "xtc_probability",
    "xtc_special_tokens": "xtc_probability",
}


class MadeSampler(ts.Sampler):
    """Also has make_sampler's arguments as attributes, by which programs tell what it does."""

    _shown: dict[str, object]
    temp: float
    top_p: float
    min_p: float
    top_k: int

    @classmethod
    def showing(cls, sampler: ts.Sampler, shown: dict[str, object]) -> "MadeSampler":
        """Change a new sampler's class. A copy would lose the state that `replace` shares."""
        sampler.__class__ = cls
        vars(sampler).update(shown, _shown=shown)
        return cast(MadeSampler, sampler)

    def __setattr__(self, name: str, value: object) -> None:
        # Some programs set attributes such as .temp on mlx-lm's sampler, to record what they asked
        # for. So setting the same value is allowed.
        if name not in vars(self).get("_shown", ()):
            super().__setattr__(name, value)
        elif value != self._shown[name]:
            raise AttributeError(f"a Sampler's {name} cannot be changed: call make_sampler again")

    def __call__(
        self,
        scores: ArrayT,
        *,
        tokens: Ids | None = None,
        mask: Mask | None = None,
        last: bool = False,
    ) -> ArrayT:
        drawn: ArrayT = super().__call__(scores, tokens=tokens, mask=mask, last=last)
        if TALLY.is_on:
            self._count(scores, drawn)
        return drawn

    def sample_target(
        self, logprobs: ArrayT, *, row_ids: Sequence[int], positions: Sequence[int]
    ) -> ArrayT:
        drawn: ArrayT = super().sample_target(logprobs, row_ids=row_ids, positions=positions)
        if TALLY.is_on:
            self._count(logprobs, drawn)
        return drawn

    def _count(self, scores: Array, drawn: Array) -> None:
        """Count tokens by their array's shape, since reading them would wait for a GPU."""
        TALLY.add(self.backend_for(scores).name, math.prod(drawn.shape))

    def replace(self, **arguments: object) -> ts.Sampler:
        other = super().replace(**arguments)
        return other if "stages" in arguments else self.showing(other, self._shown)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"shown": self._shown}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        super().__setstate__(saved)
        self.showing(self, saved["shown"])


def make_sampler(
    temp: float = 0.0,
    top_p: float = 0.0,
    min_p: float = 0.0,
    min_tokens_to_keep: int = 1,
    top_k: int = 0,
    xtc_probability: float = 0.0,
    xtc_threshold: float = 0.1,
    xtc_special_tokens: list[int] | None = None,
    *,
    top_n_sigma: float = 0.0,
    p_less: bool = False,
    typical_p: float = 1.0,
    seed: int | None = None,
) -> MadeSampler:
    """A Sampler with the distribution of mlx-lm's for these arguments, which it has as attributes.

    The order is top-n-sigma, p-less and typical, which are mlx-vlm's, and then top-p, min-p, XTC,
    top-k and the temperature. As in mlx-lm, `temp=0` is greedy whatever else is set, `top_p` counts
    only between 0 and 1, `top_k` only above 0, and `min_tokens_to_keep` only for min-p.

    Args:
        seed: the sampler's own. Without one, `mx.random.seed` seeds it.
    """
    others: dict[str, object] = {
        "top_p": top_p,
        "min_p": min_p,
        "min_tokens_to_keep": min_tokens_to_keep,
        "top_k": top_k,
        "xtc_probability": xtc_probability,
        "xtc_threshold": xtc_threshold,
        "xtc_special_tokens": xtc_special_tokens,
        "top_n_sigma": top_n_sigma,
        "p_less": p_less,
        "typical_p": typical_p,
    }
    temperature = ts.Temperature(1 if temp is None else temp).value
    read = {} if temperature == 0 else _without_idle_options(others)
    sampler = ts.Sampler.from_settings({"temp": temperature, "seed": seed, **read}, "mlx-lm")
    return MadeSampler.showing(sampler, {"temp": temperature, **others})


def _without_idle_options(settings: dict[str, object]) -> dict[str, object]:
    """mlx-lm never looks at the options of a stage that is off, so programs pass anything there."""
    off = {name for name, value in settings.items() if isinstance(value, Real) and value <= 0}
    return {name: value for name, value in settings.items() if _STAGE_OF.get(name) not in off}
