"""The Sampler that a request's fields stand for."""

import secrets
from collections.abc import Iterable

import tokensampler as ts
from tokensampler import settings
from tokensampler.server.schema.fields import SamplingFields
from tokensampler.settings.dialects import OPENAI_SERVER, SERVER
from tokensampler.typing import Tokenizer


def chosen_seed(fields: SamplingFields) -> int:
    """The request's seed, or a new one that JavaScript can send back without rounding it."""
    seed: int | None = fields.settings.get("seed")
    return secrets.randbits(53) if seed is None else seed


def make_sampler(
    fields: SamplingFields,
    tokenizer: Tokenizer,
    seed: int,
    *,
    openai_penalties: bool = False,
    first: Iterable[ts.Stage] = (),
) -> ts.Sampler:
    """The sampler, which leaves it to its caller to read each draw's status.

    It masks the ids beyond the tokenizer's, on which mlx-lm's detokenizer fails.

    Args:
        openai_penalties: unless the fields say otherwise, the presence and frequency penalties
            count the whole answer and not the prompt.
        first: stages to run before the request's own.
    """
    dialect = OPENAI_SERVER if openai_penalties else SERVER
    arguments = settings.sampler_arguments(fields.settings, dialect, tokenizer)
    arguments |= {"stages": [*first, *arguments["stages"]], "seed": seed % (1 << 64)}
    return ts.Sampler(**arguments, vocab_size=settings.vocab_size(tokenizer), on_invalid="ignore")
