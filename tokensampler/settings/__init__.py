"""Settings in, stages out: for Sampler's keywords, the peers' dialects and every adapter.

`table` lists the settings, and `dialects` says how each peer names and orders them. `Settings.read`
checks a mapping against both, and `chain` makes its stages. `config` reads transformers' files.
"""

from collections.abc import Mapping
from typing import Any

from tokensampler.settings.chain import end_tokens, sampler_arguments
from tokensampler.settings.config import SAMPLING_SETTINGS, in_our_names
from tokensampler.settings.dialects import TRANSFORMERS, Dialect
from tokensampler.settings.reading import SettingError, Settings
from tokensampler.settings.values import plain_copy
from tokensampler.settings.vocabulary import eos_tokens, vocab_size
from tokensampler.stages.settings import token_ids
from tokensampler.typing import Tokenizer

__all__ = [
    "SAMPLING_SETTINGS",
    "SettingError",
    "Settings",
    "arguments_in",
    "end_tokens",
    "eos_tokens",
    "sampler_arguments",
    "token_ids",
    "vocab_size",
]


def arguments_in(
    dialect: Dialect, given: Mapping[str, object], tokenizer: Tokenizer | None = None
) -> dict[str, Any]:
    """The arguments of Sampler that settings in a peer's dialect stand for."""
    if not isinstance(given, Mapping):
        raise TypeError(f"settings must map names to values, but is {given!r:.60}")
    given = {name: plain_copy(value) for name, value in given.items()}
    if dialect.name == TRANSFORMERS.name:
        given = in_our_names(given)
    return sampler_arguments(Settings.read(given, dialect), dialect, tokenizer)
