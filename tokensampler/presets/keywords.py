"""The chain that Sampler's keywords stand for, in each peer's order."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tokensampler.stages import cuts, edits
from tokensampler.stages.base import Stage
from tokensampler.stages.settings import WINDOW
from tokensampler.stages.temperature import Temperature

# Each keyword's stage, and the values that leave the stage out.
_STAGES: dict[str, tuple[Any, tuple[Any, ...]]] = {
    "logit_bias": (edits.LogitBias, ()),
    "banned_tokens": (edits.BannedTokens, ()),
    "allowed_tokens": (edits.AllowedTokens, ()),
    "repetition_penalty": (edits.RepetitionPenalty, (1,)),
    "presence_penalty": (edits.PresencePenalty, (0,)),
    "frequency_penalty": (edits.FrequencyPenalty, (0,)),
    "temperature": (Temperature, (1,)),
    "top_n_sigma": (cuts.TopNSigma, (0,)),
    "top_h": (cuts.TopH, (0,)),
    "top_k": (cuts.TopK, (0, -1)),
    "top_p": (cuts.TopP, (1,)),
    "min_p": (cuts.MinP, (0,)),
    "typical_p": (cuts.Typical, (1,)),
    "epsilon_cutoff": (cuts.Epsilon, (0,)),
    "eta_cutoff": (cuts.Eta, (0,)),
    "xtc_probability": (cuts.XTC, (0,)),
}

_EDITS = (
    "logit_bias banned_tokens allowed_tokens repetition_penalty presence_penalty frequency_penalty"
)
_LATE_CUTS = "epsilon_cutoff eta_cutoff"

EDIT_KEYWORDS = (*_EDITS.split(), "penalty_window")
KEYWORDS = (*_STAGES, "penalty_window", "xtc_threshold", "min_tokens_to_keep")

# A stage that a peer lacks stands where it is among its neighbours in the peer that has it.
ORDERS = {
    "transformers": f"{_EDITS} temperature top_n_sigma top_h top_k top_p min_p typical_p "
    f"{_LATE_CUTS} xtc_probability",
    "mlx-lm": f"{_EDITS} top_n_sigma top_h top_p min_p typical_p {_LATE_CUTS} xtc_probability "
    "top_k temperature",
    "llama.cpp": f"{_EDITS} top_n_sigma top_h top_k typical_p top_p min_p {_LATE_CUTS} "
    "xtc_probability temperature",
    "vllm": f"{_EDITS} temperature top_n_sigma top_h min_p top_k top_p typical_p {_LATE_CUTS} "
    "xtc_probability",
}


def stages_from_keywords(order: str, keywords: Mapping[str, Any]) -> tuple[Stage, ...]:
    """Every value given is checked, also those of stages that are off and so left out."""
    if not isinstance(order, str) or order not in ORDERS:
        raise ValueError(f"order must be one of {', '.join(map(repr, ORDERS))}, but is {order!r}")
    options = {
        "window": WINDOW.check("penalty_window", keywords.get("penalty_window")),
        "min_tokens_to_keep": keywords.get("min_tokens_to_keep"),
        "threshold": keywords.get("xtc_threshold"),
    }
    options = {name: value for name, value in options.items() if value is not None}
    cuts.XTC(0, **{name: value for name, value in options.items() if name != "window"})

    chain = []
    for name in ORDERS[order].split():
        if keywords.get(name) is not None:
            kind, off = _STAGES[name]
            own = {key: value for key, value in options.items() if key in kind.__dataclass_fields__}
            stage = kind(keywords[name], **own)
            if not (off and np.isin(stage._step().settings[0], off).all()):
                chain.append(stage)
    return tuple(chain)
