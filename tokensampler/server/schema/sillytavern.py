"""SillyTavern's sampling fields, as the server's own.

It sends every slider that it has, under the names of several servers at once, and its user cannot
leave one out. So a field that no stage follows gets a warning here, and not a refusal.
"""

import dataclasses
import functools
import json
import logging
import reprlib
from collections.abc import Mapping
from typing import Any

from tokensampler.settings import SettingError, Settings
from tokensampler.settings.dialects import LLAMA_CPP, SERVER
from tokensampler.settings.values import STEP_NAMES, STEPS

# Each counts if the request lacks the server's own field, which comes with it as a rule.
_ALIASES = {
    **dict.fromkeys(["rep_pen_range", "repetition_penalty_range"], "penalty_window"),
    "rep_pen": "repetition_penalty",
    "typical": "typical_p",
    "nsigma": "top_n_sigma",
    "min_length": "min_tokens",
    "sampler_seed": "seed",
}
_ENDS = ("dynatemp_low", "dynatemp_high"), ("dynatemp_min", "dynatemp_max")
_ORDERS = ("sampler_priority", "sampler_order", "temperature_last")
# What no stage follows, with the values that mean off.
_LACKING: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(["skew", "smoothing_factor", "repetition_decay", "penalty_alpha"], (0,)),
    **dict.fromkeys(["tfs", "smoothing_curve", "encoder_repetition_penalty"], (1,)),
    **{"num_beams": (1,), "guidance_scale": (1,), "rep_pen_slope": (0, 1)},
    **{"negative_prompt": ("",), "grammar_string": ("",)},
}
MARKS = {*_ALIASES, *_ENDS[0], *_ENDS[1], *_ORDERS, *_LACKING}
MARKS |= {"api_type", "custom_token_bans", "do_sample"}
_REFUSED_TO_OTHERS = {
    name: SERVER.unsupported[name]
    for name in ("top_a", "tfs_z", "length_penalty", "early_stopping")
}
_WHERE_0_IS_ALL = ("ooba", "tabby", "aphrodite")  # to llama.cpp and KoboldCpp, that window is off
# The steps of text-generation-webui, Aphrodite and KoboldCpp, where llama.cpp's names differ.
_STEPS: dict[object, tuple[str, ...]] = {
    **{name: STEPS[letter] for name, letter in STEP_NAMES.items()},
    **{"top_nsigma": ("top_n_sigma",), "top_p_top_k": ("top_k", "top_p")},
    **{0: ("top_k",), 2: ("top_p", "min_p"), 4: ("typical_p",), 5: ("temperature",), 6: STEPS["e"]},
}
_EDITS = (*STEPS["e"], *STEPS["d"])
_CUTS = LLAMA_CPP.order[LLAMA_CPP.order.index("top_n_sigma") : LLAMA_CPP.order.index("mirostat")]

log = logging.getLogger(__name__)


def translated(body: Mapping[str, object]) -> Mapping[str, object]:
    """The body itself, unless it has a name or a form that only SillyTavern sends."""
    steps, breakers = body.get("samplers"), body.get("dry_sequence_breakers")
    lists_tfs = isinstance(steps, list) and "tfs_z" in steps
    if not (lists_tfs or isinstance(breakers, str) or any(body.get(n) is not None for n in MARKS)):
        return body
    fields: dict[str, Any] = dict(body)
    for name, off in (_LACKING | _REFUSED_TO_OTHERS).items():
        if (value := fields.pop(name, None)) not in (None, *off):
            _warn(name, reprlib.repr(value))
    for name in "mirostat", "mirostat_mode":
        if fields.get(name) == 1:
            _warn("mirostat", str(fields.pop(name)))
    _take_aliases(fields)
    _take_temperature(fields)
    _take_lists(fields)
    if lists_tfs:  # an old list, which has typical-p twice, or is from before it held the edits
        fields["samplers"] = _with_edits(list(_read(fields, "samplers", "samplers")))
    elif steps is None and (order := _order(fields)):
        fields["samplers"] = order
    if fields.get("api_type") == "ooba":
        for name in "epsilon_cutoff", "eta_cutoff":  # in units of 1e-4
            if fields.get(name) is not None:
                fields[name] = _read(fields, name, "temperature") * 1e-4
    if fields.get("api_type") in _WHERE_0_IS_ALL:
        fields |= {n: -1 for n in ("repeat_last_n", "dry_penalty_last_n") if fields.get(n) == 0}
    return fields


@functools.lru_cache(maxsize=256)
def _warn(name: str, value: str) -> None:
    """Once, and not for each message of a chat."""
    log.warning("No stage follows %s=%s, so it has no effect", name, value)


def _read(fields: Mapping[str, object], name: str, like: str) -> Any:
    """A field's value, checked like that setting."""
    dialect = dataclasses.replace(SERVER, names={name: like})
    return Settings.read({name: fields.get(name)}, dialect).get(like)


def _take_aliases(fields: dict[str, Any]) -> None:
    for alias, name in _ALIASES.items():
        own = [fields.get(each) for each, ours in SERVER.names.items() if ours == name]
        if fields.get(alias) is not None and own == [None] * len(own):
            value = _read(fields, alias, name)
            fields[name] = (value or -1) if name == "penalty_window" else fields[alias]


def _take_temperature(fields: dict[str, Any]) -> None:
    for ends in _ENDS:
        low, high = (_read(fields, name, "temperature") for name in ends)
        is_on = fields.get("dynamic_temperature", fields.get("dynatemp_mode", True))
        if is_on and None not in (low, high) and fields.get("dynatemp_range") is None:
            fields |= {"temperature": (low + high) / 2, "dynatemp_range": abs(high - low) / 2}
    if fields.get("do_sample") is False:
        fields |= {"temperature": 0, "dynatemp_range": 0, "xtc_probability": 0}


def _take_lists(fields: dict[str, Any]) -> None:
    """Its text boxes come as they were typed."""
    if isinstance(breakers := fields.get("dry_sequence_breakers"), str):
        parts = breakers.split(",") if "," in breakers or not breakers else breakers
        fields["dry_sequence_breakers"] = _json_or(breakers, parts)
    for name in "dry_sequence_breakers", "banned_strings":
        if isinstance(fields.get(name), list):
            fields[name] = [text for text in fields[name] if text != ""]
    if isinstance(ids := fields.get("custom_token_bans"), str):
        fields["custom_token_bans"] = _json_or(f"[{ids}]", ids)
    if banned := _read(fields, "custom_token_bans", "banned_tokens"):
        fields["banned_tokens"] = [
            *(_read(fields, "banned_tokens", "banned_tokens") or ()),
            *banned,
        ]


def _json_or(text: str, otherwise: object) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return otherwise


def _order(fields: Mapping[str, Any]) -> list[str] | None:
    """Unlike in `samplers`, a stage that these fields do not list still runs."""
    name = "sampler_order" if fields.get("sampler_priority") is None else "sampler_priority"
    given, is_last = fields.get(name), fields.get("temperature_last")
    if given is None and is_last is not False:
        return None
    given = ["temperature"] if given is None else given
    if not isinstance(given, list) or not all(isinstance(step, str | int) for step in given):
        raise SettingError(name, f"must be a list of steps, but is {reprlib.repr(given)}")
    names = [each for step in given for each in _STEPS.get(step, [step])]
    names = [each for each in (*names, *_CUTS) if each in (*_EDITS, *_CUTS)]
    if is_last:
        names = [*(each for each in names if each != "temperature"), "temperature"]
    return _with_edits([*names, "adaptive_target"])


def _with_edits(names: list[str]) -> list[str]:
    return list(dict.fromkeys([*(edit for edit in _EDITS if edit not in names), *names]))
