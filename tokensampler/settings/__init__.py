"""Settings in, stages out: for Sampler's keywords, the peers' dialects and every adapter.

`table` lists the settings, and `dialects` says how each peer names and orders them. `Settings.read`
checks a mapping against both, and `chain` makes its stages. `config` reads transformers' files.
"""

from collections.abc import Mapping
from typing import Any

from tokensampler.settings.chain import end_tokens, sampler_arguments
from tokensampler.settings.config import SAMPLING_SETTINGS, in_our_names
from tokensampler.settings.dialects import DIALECTS, TRANSFORMERS
from tokensampler.settings.reading import SettingError, Settings
from tokensampler.settings.vocabulary import eos_tokens, vocab_size
from tokensampler.typing import Tokenizer

__all__ = [
    "SAMPLING_SETTINGS",
    "SettingError",
    "Settings",
    "arguments_in",
    "end_tokens",
    "eos_tokens",
    "sampler_arguments",
    "vocab_size",
]


def arguments_in(
    dialect: str, given: Mapping[str, object], tokenizer: Tokenizer | None = None
) -> dict[str, Any]:
    """The arguments of Sampler that settings in a peer's dialect stand for."""
    if not isinstance(dialect, str) or dialect not in DIALECTS:
        names = ", ".join(map(repr, DIALECTS))
        raise ValueError(f"dialect must be one of {names}, but is {dialect!r:.60}")
    if not isinstance(given, Mapping):
        raise TypeError(f"settings must map names to values, but is {given!r:.60}")
    peer = DIALECTS[dialect]
    settings = Settings.read(in_our_names(given) if peer is TRANSFORMERS else given, peer)
    return sampler_arguments(settings, peer, tokenizer)
