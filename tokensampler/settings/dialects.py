"""How each peer names its settings, turns them off, and orders its stages."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

from tokensampler.settings.table import DECLARED, ENTRIES, KEYWORDS, PENALTIES

_HUGE = 1e300  # the stages take nothing larger
_TINY = math.ulp(0)  # as a cut's share, it keeps the least that the cut can


class Span(NamedTuple):
    """For these settings, a number from low to high stands for `means`.

    None turns a stage off, makes a window the whole history, and gives any other option its
    stage's default. A value that the stage refuses passes as long as that stage is off.
    """

    names: str
    low: float
    high: float
    means: float | None = None


@dataclasses.dataclass(frozen=True)
class Dialect:
    """How one peer reads its settings.

    Attributes:
        order: the settings that turn stages on, in the order in which those run.
        names: each name that it takes, with our own name for that setting.
        spans: its off values, and other numbers with a meaning of their own.
        defaults: for settings that are not given.
        fields: the stages' arguments that differ from their defaults, such as the rule for ties.
        unsupported: settings that no stage follows, each with the values that mean off.
        greedy_skips_cuts: at a temperature of 0, no cut runs.
        mirostat_runs_alone: under Mirostat, none of `samplers` runs but a plain temperature.
        tempers_p_less: p-less measures the tempered scores, though the temperature runs later.
        xtc_spares_newline: and the end tokens, both as the tokenizer has them.
        is_one_row: no setting may have a value for each row.
    """

    name: str
    order: tuple[str, ...]
    names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    spans: tuple[Span, ...] = ()
    defaults: Mapping[str, object] = dataclasses.field(default_factory=dict)
    fields: Mapping[str, Mapping[str, object]] = dataclasses.field(default_factory=dict)
    unsupported: Mapping[str, tuple[object, ...]] = dataclasses.field(default_factory=dict)
    greedy_skips_cuts: bool = False
    mirostat_runs_alone: bool = False
    tempers_p_less: bool = False
    xtc_spares_newline: bool = False
    is_one_row: bool = False


def _order(edits: str, cuts: str) -> tuple[str, ...]:
    """A stage that is not listed stands right after the one that its operation follows."""
    order = f"repetition_detection banned_strings {edits} {cuts} mirostat adaptive_target".split()
    for name, stage in DECLARED.items():
        if name not in order:
            order.insert(order.index(stage._op.follows) + 1, name)
    return tuple(order)


def _names(same: str = "", **aliases: str) -> dict[str, str]:
    """Every dialect takes the keywords of Sampler, and so the stages that its peer lacks."""
    return {name: name for name in (*KEYWORDS, "seed", *same.split())} | aliases


_MASKS = "sequence_bias logit_bias banned_tokens ban_eos_token allowed_tokens"
_PENALTIES = f"{' '.join(PENALTIES)} dry_multiplier"
_BANS = "banned_sequences bad_words no_repeat_ngram_size"
_EDITS = f"{_MASKS} {_PENALTIES} {_BANS} min_tokens begin_suppress_tokens"
# A stage that a peer lacks stands where it is among its neighbours in the peer that has it.
_CUTS = {
    "transformers": "temperature top_n_sigma top_k top_p min_p typical_p epsilon_cutoff "
    "xtc_probability",
    "mlx-lm": "top_n_sigma top_p min_p typical_p epsilon_cutoff xtc_probability top_k temperature",
    "llama.cpp": "top_n_sigma top_k typical_p top_p min_p epsilon_cutoff xtc_probability "
    "temperature",
    "vllm": "temperature top_n_sigma min_p top_k top_p typical_p epsilon_cutoff xtc_probability",
}
# Sampler's keywords have a peer's order, and nothing else of its dialect.
ORDERS = {peer: Dialect("Sampler", _order(_EDITS, cuts), _names()) for peer, cuts in _CUTS.items()}

_KEEP_TIES = {"keep_ties": True}
_CONTEXT_SIZES = "repetition_context_size presence_context_size frequency_context_size"
_LAST_20 = {name: {"window": 20} for name in PENALTIES}
_ANSWER_ONLY = {name: {"penalize_prompt": False} for name in PENALTIES[1:]}
_MLX_LM_FIELDS: dict[str, Mapping[str, object]] = {
    "top_p": _KEEP_TIES,
    "xtc_probability": _KEEP_TIES,
    **_LAST_20,
}

TRANSFORMERS = Dialect(
    "transformers",
    ORDERS["transformers"].order,
    _names("sequence_bias begin_suppress_tokens"),  # config.py translates its other names
    spans=(
        Span("top_p typical_p epsilon_cutoff eta_cutoff", 1, _HUGE),
        Span("top_p", 0, 0, _TINY),
    ),
    defaults={"top_k": 50},
    fields={"top_k": _KEEP_TIES, "typical_p": _KEEP_TIES},
    # The last rows are not transformers' own, but some configs carry them for other engines.
    unsupported={
        **dict.fromkeys(["num_beams", "num_beam_groups", "guidance_scale"], (1,)),
        **dict.fromkeys(["dola_layers", "constraints", "force_words_ids"], ([],)),
        **dict.fromkeys(["watermarking_config", "exponential_decay_length_penalty"], ()),
        **{"forced_bos_token_id": (), "forced_eos_token_id": (), "forced_decoder_ids": ([],)},
        **{"encoder_no_repeat_ngram_size": (0,), "encoder_repetition_penalty": (1,)},
        **{"penalty_alpha": (0,), "min_length": (0,)},  # min_length counts the prompt
        **dict.fromkeys(["mirostat", "mirostat_mode", "dry_multiplier", "dynatemp_range"], (0,)),
        **{"repeat_penalty": (1,), "tfs": (1,), "tfs_z": (1,), "top_a": (0,)},
    },
)
GENERATION_CONFIG = dataclasses.replace(TRANSFORMERS, spans=())  # it takes what the stages take

# The arguments of make_sampler and make_logits_processors. The cuts that only mlx-vlm has run
# first, as they do there.
MLX_LM = Dialect(
    "mlx-lm",
    _order(
        _EDITS, "top_n_sigma typical_p top_p min_p epsilon_cutoff xtc_probability top_k temperature"
    ),
    _names(
        f"{_CONTEXT_SIZES} xtc_special_tokens", temp="temperature", min_tokens_to_keep="min_p_keeps"
    ),
    spans=(
        Span("top_p top_k xtc_probability top_n_sigma typical_p", -math.inf, 0),
        Span("top_p typical_p", 1, math.inf),
        Span(f"repetition_penalty {_CONTEXT_SIZES}", 0, 0),
        Span("min_p_keeps", -math.inf, 0),
        Span("xtc_threshold", 0, 0, 2.0**-126),  # any probability that float32 tells from 0
    ),
    defaults={"temperature": 0},
    fields=_MLX_LM_FIELDS,
    greedy_skips_cuts=True,
    tempers_p_less=True,
)

_VLLM_UNSUPPORTED = {"watermarking": (False,), "logits_processors": ([],)}
VLLM = Dialect(
    "vllm",
    ORDERS["vllm"].order,
    _names(
        "bad_words stop_token_ids ignore_eos repetition_detection",
        allowed_token_ids="allowed_tokens",
        thinking_token_budget="thinking_budget",
    ),
    spans=(Span("seed thinking_budget", -1, -1), Span("temperature", _TINY, 0.01, 0.01)),
    fields=_ANSWER_ONLY,
    unsupported=_VLLM_UNSUPPORTED,
    greedy_skips_cuts=True,
)

_LLAMA_CPP_ALIASES = {
    "typ_p": "typical_p",
    "min_keep": "min_tokens_to_keep",
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "penalty_window",
    **dict.fromkeys(["thinking_budget_tokens", "reasoning_budget"], "thinking_budget"),
    "reasoning_budget_tokens": "thinking_budget",
}
_LLAMA_CPP_SPANS = (
    Span("seed penalty_window dry_penalty_last_n thinking_budget", -1, -1),
    Span("top_n_sigma adaptive_target", -_HUGE, -_TINY),
    Span("min_tokens_to_keep dry_base", 0, 0),
    Span("dry_allowed_length", 0, 0, 0),
)
LLAMA_CPP = Dialect(
    "llama.cpp",
    ORDERS["llama.cpp"].order,
    _names(
        "samplers dynatemp_range dynatemp_exponent mirostat mirostat_tau mirostat_eta "
        "adaptive_target adaptive_decay dry_multiplier dry_base dry_allowed_length "
        "dry_penalty_last_n dry_sequence_breakers reasoning_budget_message",
        temp="temperature",
        ignore_eos="ban_eos_token",
        **_LLAMA_CPP_ALIASES,
    ),
    spans=(
        *_LLAMA_CPP_SPANS,
        Span("seed", 2**32 - 1, 2**32 - 1),
        Span("top_k min_p xtc_probability dynatemp_range", -_HUGE, 0),
        Span("top_p typical_p", 1, _HUGE),
        Span("top_p typical_p xtc_threshold", -_HUGE, 0, _TINY),
        Span("temperature", -_HUGE, 0, 0),
    ),
    defaults={"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "penalty_window": 64},
    unsupported={"tfs_z": (1,), "grammar": ("",)},
    mirostat_runs_alone=True,
)

# `tokensampler serve` has mlx-lm's defaults and ties, and takes the names of every server.
_NOT_SERVED = {"sequence_bias", "min_p_keeps", "xtc_special_tokens"}
SERVER = Dialect(
    "tokensampler",
    _order(
        f"{_MASKS} {_BANS} {_PENALTIES} begin_suppress_tokens min_tokens",
        _CUTS["mlx-lm"],
    ),
    _names(
        " ".join(name for name in ENTRIES if name not in _NOT_SERVED),
        mirostat_mode="mirostat",
        allowed_token_ids="allowed_tokens",
        min_new_tokens="min_tokens",
        end_tokens="stop_token_ids",
        thinking_token_budget="thinking_budget",
        **_LLAMA_CPP_ALIASES,
    ),
    spans=(
        *_LLAMA_CPP_SPANS,
        Span(f"top_p top_h repetition_penalty {_CONTEXT_SIZES}", 0, 0),
        Span("xtc_threshold", 0, 0, 0),
    ),
    defaults={"temperature": 0},
    fields=_MLX_LM_FIELDS,
    unsupported={
        **_VLLM_UNSUPPORTED,
        **{"use_beam_search": (False,), "length_penalty": (1,), "early_stopping": (False,)},
        **{"vllm_xargs": ({},), "tfs_z": (1,), "top_a": (0,)},
    },
    greedy_skips_cuts=True,
    xtc_spares_newline=True,
    is_one_row=True,
)
# With `--defaults model`, the presence and frequency penalties have OpenAI's meaning.
OPENAI_SERVER = dataclasses.replace(SERVER, fields=_MLX_LM_FIELDS | _ANSWER_ONLY)
# The plug-in leaves the thinking budget to vLLM, which cannot write our message before the end.
VLLM_PLUG_IN = dataclasses.replace(
    SERVER, defaults={}, unsupported={**SERVER.unsupported, "reasoning_budget_message": ("",)}
)


def named(name: str) -> Dialect:
    peers = MLX_LM, VLLM, LLAMA_CPP, TRANSFORMERS
    if found := [peer for peer in peers if peer.name == name]:
        return found[0]
    names = ", ".join(repr(peer.name) for peer in peers)
    raise ValueError(f"dialect must be one of {names}, but is {name!r:.60}")
