"""Settings of a generation config that change the scores before the sampler sees them."""

from collections.abc import Mapping, Sequence

from transformers import GenerationConfig, PreTrainedModel

import tokensampler as ts
from tokensampler.caller import warn

# Each has the value that turns it off. Forced first and last tokens are a model's format, and no
# matter of taste, so they are not here.
_EDITS: dict[str, object] = {
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("sequence_bias", "bad_words_ids", "exponential_decay_length_penalty")),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens")),
}
_WHISPERS_FORMAT = ("suppress_tokens", "begin_suppress_tokens")


def applied_twice(config: GenerationConfig, sampler: ts.Sampler) -> list[str]:
    """Edits in the config that the sampler makes too, as one from `from_generation_config` does."""
    names, stages = [], sampler.stages
    penalizes = any(isinstance(stage, ts.RepetitionPenalty) for stage in stages)
    if penalizes and config.repetition_penalty not in (None, 1):
        names.append("repetition_penalty")
    if bias := config.sequence_bias:
        pairs = list(bias.items() if isinstance(bias, Mapping) else bias)
        single = {ids[0]: amount for ids, amount in pairs if len(ids) == 1}
        if len(single) == len(pairs) and ts.LogitBias(single) in stages:
            names.append("sequence_bias")
    if config.no_repeat_ngram_size and any(isinstance(s, ts.NoRepeatNGram) for s in stages):
        names.append("no_repeat_ngram_size")
    sequences = {tuple(x) for s in stages if isinstance(s, ts.BannedSequences) for x in s.sequences}
    words = set(_bad_words(config)) - {(token,) for token in _banned_tokens(sampler)}
    if words and words <= sequences:
        names.append("bad_words_ids")
    held_back = [set(stage.end_tokens) for stage in stages if isinstance(stage, ts.MinTokens)]
    if config.min_new_tokens and _ends(config) in held_back:
        names.append("min_new_tokens")
    # With a forced first token, transformers suppresses these at the second and our stage at the
    # first, so the two do not overlap.
    first = None if config.forced_bos_token_id is not None else config.begin_suppress_tokens
    if first and any(tokens.issuperset(first) for tokens in held_back):
        names.append("begin_suppress_tokens")
    return names


def applied_unseen(model: PreTrainedModel, sampler: ts.Sampler) -> list[str]:
    """Edits in the model's own config that the sampler does not make."""
    config = model.generation_config
    known = applied_twice(config, sampler)
    if getattr(getattr(model, "config", None), "model_type", None) == "whisper":
        known += _WHISPERS_FORMAT
    banned = _banned_tokens(sampler)
    if banned.issuperset(config.suppress_tokens or ()):
        known.append("suppress_tokens")
    if all(len(ids) == 1 and ids[0] in banned for ids in _bad_words(config)):
        known.append("bad_words_ids")
    settings = {name: getattr(config, name, None) for name in _EDITS if name not in known}
    return [name for name, value in settings.items() if value and value != _EDITS[name]]


def warn_of_unseen(config: GenerationConfig, names: Sequence[str]) -> None:
    settings = " and ".join(f"{name}={getattr(config, name)!r:.40}" for name in names)
    warn(
        f"the model's generation config has {settings}, which transformers applies before the "
        f"sampler: pass {', '.join(f'{name}=None' for name in names)} to turn that off, or pass "
        "the value to keep it"
    )


def _banned_tokens(sampler: ts.Sampler) -> set[int]:
    return {i for s in sampler.stages if isinstance(s, ts.BannedTokens) for i in s.ids}


def _bad_words(config: GenerationConfig) -> list[tuple[int, ...]]:
    """transformers leaves out any that is just an end token."""
    ends, words = _ends(config), map(tuple, config.bad_words_ids or ())
    return [ids for ids in words if len(ids) != 1 or ids[0] not in ends]


def _ends(config: GenerationConfig) -> set[int]:
    ends = config.eos_token_id
    return set(ends if isinstance(ends, list | tuple) else [ends])
