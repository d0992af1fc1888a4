"""The Sampler that a request's fields stand for. It has mlx-lm's order and rules for ties."""

import collections
import functools
import secrets
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Protocol

import tokensampler as ts
from tokensampler.server.fields import SamplingFields

_CONTEXT_SIZE = 20  # mlx-lm's window for each penalty
_DEFAULT_BREAKERS = ("\n", ":", '"', "*")
# The letter of each kind of stage in llama.cpp's `samplers`. Other stages always run.
_LETTERS: dict[type, str] = {
    **dict.fromkeys([ts.RepetitionPenalty, ts.PresencePenalty, ts.FrequencyPenalty], "e"),
    **{ts.DRY: "d", ts.TopNSigma: "s", ts.TopK: "k", ts.Typical: "y", ts.TopP: "p"},
    **{ts.MinP: "m", ts.XTC: "x", ts.Temperature: "t", ts.DynamicTemperature: "t"},
}


class Tokenizer(Protocol):
    """What is used here of mlx-lm's wrapper around a tokenizer of transformers."""

    eos_token_ids: Collection[int]
    think_start_tokens: Sequence[int] | None
    think_end_tokens: Sequence[int] | None

    def __len__(self) -> int: ...
    def __hash__(self) -> int: ...
    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]: ...
    def decode(self, token_ids: list[int], /) -> str: ...
    def batch_decode(self, sequences: list[list[int]]) -> list[str]: ...


def chosen_seed(fields: SamplingFields) -> int:
    """The request's seed, or a new one that JavaScript can send back without rounding it."""
    return secrets.randbits(53) if fields.seed in (None, -1) else fields.seed


def end_tokens(fields: SamplingFields, tokenizer: Tokenizer) -> frozenset[int]:
    """The ids at which the request's text ends."""
    own = () if fields.ignore_eos else tokenizer.eos_token_ids
    return frozenset([*own, *(fields.stop_token_ids or ())])


@functools.lru_cache(maxsize=1)
def vocab_size(tokenizer: Tokenizer) -> int:
    """A model's ids beyond its tokenizer's have no text, and mlx-lm's detokenizer fails on them."""
    return max(len(tokenizer), *(token + 1 for token in tokenizer.eos_token_ids), 1)


def make_sampler(
    fields: SamplingFields,
    tokenizer: Tokenizer,
    seed: int,
    *,
    openai_penalties: bool = False,
    first: Iterable[ts.Stage] = (),
) -> ts.Sampler:
    """The sampler, which leaves it to its caller to read each draw's status.

    Args:
        openai_penalties: unless the fields say otherwise, the presence and frequency penalties
            count the whole answer and not the prompt.
        first: stages to run before the request's own.
    """
    scaling = _temperature(fields)
    stages = [*first, *_bans(fields, tokenizer), *_penalties(fields, openai_penalties)]
    stages += [*_dry(fields, tokenizer), *_lengths(fields, tokenizer)]
    memory = _memory(fields)
    if (order := fields.order()) is not None:
        stages = _ordered([*stages, *_cuts(fields, tokenizer), scaling], order)
        memory = [s for s in memory if "a" in order or not isinstance(s, ts.AdaptiveP)]
    elif scaling == ts.Temperature(0):  # greedy whatever the cuts, as in mlx-lm
        stages.append(scaling)
    else:
        stages += [*_cuts(fields, tokenizer), scaling]
    return ts.Sampler(
        stages=[*stages, *memory],
        seed=seed % (1 << 64),
        vocab_size=vocab_size(tokenizer),
        on_invalid="ignore",
    )


def _given(**settings: object) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _ordered(stages: list[ts.Stage], order: str) -> list[ts.Stage]:
    always = [stage for stage in stages if type(stage) not in _LETTERS]
    return always + [s for letter in order for s in stages if _LETTERS.get(type(s)) == letter]


def _bans(fields: SamplingFields, tokenizer: Tokenizer) -> list[ts.Stage]:
    stages: list[ts.Stage] = []
    bias: dict[int, float] = collections.defaultdict(float)
    for key, amount in fields.biases():
        ids = [key] if isinstance(key, int) else tokenizer.encode(key, add_special_tokens=False)
        for token in ids:
            bias[token] += amount
    if bias:
        stages.append(ts.LogitBias(bias))
    if fields.banned_tokens:
        stages.append(ts.BannedTokens(fields.banned_tokens))
    if fields.allowed_tokens:
        if (lowest := min(fields.allowed_tokens)) >= vocab_size(tokenizer):
            raise fields.error(
                "allowed_tokens",
                f"must hold an id below {vocab_size(tokenizer)}, the size of the vocabulary, but "
                f"its lowest is {lowest}",
            )
        stages.append(ts.AllowedTokens(fields.allowed_tokens))
    if fields.banned_sequences:
        with fields.blaming("banned_sequences"):
            stages.append(ts.BannedSequences(fields.banned_sequences))
    if fields.bad_words:
        with fields.blaming("bad_words"):
            stages.append(ts.BannedSequences.from_phrases(fields.bad_words, tokenizer))
    if fields.no_repeat_ngram_size:
        with fields.blaming("no_repeat_ngram_size"):
            stages.append(
                ts.NoRepeatNGram(fields.no_repeat_ngram_size, fields.no_repeat_ngram_window)
            )
    return stages


def _penalties(fields: SamplingFields, openai: bool) -> list[ts.Stage]:
    def history(context_size: int | None, whole_answer: bool) -> dict[str, Any]:
        if context_size is not None:
            window = context_size or None
        elif fields.penalty_window is not None:
            window = None if fields.penalty_window == -1 else fields.penalty_window
        else:
            window = None if whole_answer else _CONTEXT_SIZE
        prompt = not whole_answer if fields.penalize_prompt is None else fields.penalize_prompt
        return {"window": window, "penalize_prompt": prompt}

    stages: list[ts.Stage] = []
    if penalty := fields.repetition_penalty:
        options = history(fields.repetition_context_size, False)
        normalized = bool(fields.repetition_normalized)
        stages.append(ts.RepetitionPenalty(penalty, normalized=normalized, **options))
    if penalty := fields.presence_penalty:
        stages.append(ts.PresencePenalty(penalty, **history(fields.presence_context_size, openai)))
    if penalty := fields.frequency_penalty:
        options = history(fields.frequency_context_size, openai)
        stages.append(ts.FrequencyPenalty(penalty, **options))
    return stages


def _dry(fields: SamplingFields, tokenizer: Tokenizer) -> list[ts.Stage]:
    if not fields.dry_multiplier:
        return []
    texts = fields.dry_sequence_breakers
    settings = _given(
        base=fields.dry_base or None,
        allowed_length=fields.dry_allowed_length,
        window=None if fields.dry_penalty_last_n == -1 else fields.dry_penalty_last_n,
        penalize_prompt=fields.penalize_prompt,
        breakers=_breakers(tokenizer, _DEFAULT_BREAKERS if texts is None else tuple(texts)),
    )
    return [ts.DRY(fields.dry_multiplier, **settings)]


def _lengths(fields: SamplingFields, tokenizer: Tokenizer) -> list[ts.Stage]:
    stages: list[ts.Stage] = []
    if fields.begin_suppress_tokens:
        stages.append(ts.MinTokens(1, fields.begin_suppress_tokens))
    if fields.min_tokens and (ends := end_tokens(fields, tokenizer)):
        stages.append(ts.MinTokens(fields.min_tokens, ends))
    if fields.thinking_budget is not None and fields.thinking_budget >= 0:
        start, end = tokenizer.think_start_tokens, tokenizer.think_end_tokens
        if not start or not end:
            raise fields.error("thinking_budget", "needs a model with tokens that mark thinking")
        stages.append(ts.ThinkingBudget(fields.thinking_budget, start=start, end=end))
    return stages


def _cuts(fields: SamplingFields, tokenizer: Tokenizer) -> list[ts.Stage]:
    """A setting of 0 is off for each of these, in every server that has it."""
    cuts: list[ts.Stage] = []
    fewest = fields.min_tokens_to_keep or 1
    if fields.top_n_sigma and fields.top_n_sigma > 0:
        cuts.append(ts.TopNSigma(fields.top_n_sigma))
    if fields.top_h:
        cuts.append(ts.TopH(fields.top_h))
    if fields.top_p and fields.top_p < 1:
        cuts.append(ts.TopP(fields.top_p, min_tokens_to_keep=fewest, keep_ties=True))
    if fields.min_p:
        cuts.append(ts.MinP(fields.min_p, min_tokens_to_keep=fewest))
    if fields.typical_p and fields.typical_p < 1:
        cuts.append(ts.Typical(fields.typical_p, min_tokens_to_keep=fewest))
    if fields.epsilon_cutoff:
        cuts.append(ts.Epsilon(fields.epsilon_cutoff, min_tokens_to_keep=fewest))
    if fields.eta_cutoff:
        cuts.append(ts.Eta(fields.eta_cutoff, min_tokens_to_keep=fewest))
    if fields.xtc_probability:
        spared = [*tokenizer.encode("\n"), *tokenizer.eos_token_ids, *(fields.stop_token_ids or ())]
        settings = _given(threshold=fields.xtc_threshold, min_tokens_to_keep=fewest)
        cuts.append(
            ts.XTC(fields.xtc_probability, keep_ties=True, special_tokens=spared, **settings)
        )
    if fields.top_k and fields.top_k > 0:
        cuts.append(ts.TopK(fields.top_k))
    return cuts


def _temperature(fields: SamplingFields) -> ts.Stage:
    middle, spread = fields.temperature or 0, fields.dynatemp_range
    if not spread:
        return ts.Temperature(middle)
    exponent = _given(exponent=fields.dynatemp_exponent)
    return ts.DynamicTemperature(max(middle - spread, 0), middle + spread, **exponent)


def _memory(fields: SamplingFields) -> list[ts.Stage]:
    if fields.mirostat:
        return [ts.Mirostat(**_given(tau=fields.mirostat_tau, eta=fields.mirostat_eta))]
    if fields.adaptive_target is not None and fields.adaptive_target >= 0:
        return [ts.AdaptiveP(fields.adaptive_target, **_given(decay=fields.adaptive_decay))]
    return []


@functools.lru_cache(maxsize=1)
def _token_texts(tokenizer: Tokenizer) -> list[str]:
    return tokenizer.batch_decode([[token] for token in range(len(tokenizer))])


@functools.lru_cache(maxsize=8)
def _breakers(tokenizer: Tokenizer, breakers: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
    """Every token whose text holds a breaker, and the ids that each breaker is encoded as."""
    texts = _token_texts(tokenizer)
    holding = ((token,) for b in breakers for token, text in enumerate(texts) if b in text)
    encoded = (tuple(tokenizer.encode(b, add_special_tokens=False)) for b in breakers)
    return (*holding, *filter(None, encoded))
