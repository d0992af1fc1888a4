"""The sampling fields of a request, in the spellings of OpenAI, mlx-lm, vLLM and llama.cpp.

A field that one of those gives a meaning for sampling is read here or refused by name.
"""

import contextlib
import math
import reprlib
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, TypeAlias, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

MOST_IDS = 1 << 20  # in one list
MOST_PHRASES = 10_000
_HUGE = 1e300  # the stages take nothing larger

_F = TypeVar("_F", bound="Fields")


class FieldError(ValueError):
    """A field that cannot be honoured. The message starts with its name."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field} {problem}")
        self.field, self.problem = field, problem


def _encodable(text: str) -> str:
    text.encode()  # JSON lets half a surrogate pair in, and no tokenizer takes one
    return text


Text: TypeAlias = Annotated[str, AfterValidator(_encodable)]
Phrase: TypeAlias = Annotated[str, Field(min_length=1, max_length=1024), AfterValidator(_encodable)]
Breaker: TypeAlias = Annotated[str, Field(min_length=1, max_length=40), AfterValidator(_encodable)]
Id: TypeAlias = Annotated[int, Field(ge=0, lt=1 << 24)]
Ids: TypeAlias = Annotated[list[Id], Field(max_length=MOST_IDS, fail_fast=True)]
Amount: TypeAlias = Annotated[float, Field(allow_inf_nan=True)] | bool | str
BiasPair: TypeAlias = Annotated[tuple[Id | Phrase, Amount], Field(strict=False)]


def field(allowed: str, **limits: Any) -> Any:
    """An optional field. `allowed` describes it in an error and on the OpenAPI page."""
    return Field(None, description=allowed, **limits)


def flag() -> Any:
    return field("true or false")


def _share() -> Any:
    return field("from 0 to 1", ge=0, le=1)


def _amount() -> Any:
    return field("a finite number", ge=-_HUGE, le=_HUGE)


def _not_negative() -> Any:
    return field("a finite number, 0 or more", ge=0, le=_HUGE)


def _count(lowest: int = 0, meaning: str = "") -> Any:
    return field(f"a whole number, {lowest} or more{meaning}", ge=lowest, lt=1 << 64)


def _ids(**limits: Any) -> Any:
    return field("a list of token ids", **limits)


class Fields(BaseModel):
    """Fields of a JSON object. Null is as good as absent, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    SPELLINGS: ClassVar[dict[str, str]] = {}  # other names of the fields
    UNSUPPORTED: ClassVar[dict[str, tuple[object, ...]]] = {}  # each with the values that mean off

    _spelled: dict[str, str] = {}

    @classmethod
    def read(cls: type[_F], body: Mapping[str, object]) -> _F:
        """The checked fields. FieldError names the first at fault, as the body spells it."""
        values: dict[str, object] = {}
        spelled: dict[str, str] = {}
        known = cls.model_fields
        for spelling, value in body.items():
            name = cls.SPELLINGS.get(spelling, spelling)
            if value is None:
                continue
            if name in cls.UNSUPPORTED and value not in cls.UNSUPPORTED[name]:
                raise FieldError(spelling, "is not supported by this server: leave it out")
            if name not in known:
                continue
            if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
                value = int(value)
            if name in values and values[name] != value:
                raise FieldError(spelling, f"is another name for {spelled[name]}, but they differ")
            values[name], spelled[name] = value, spelling
        try:
            fields = cls.model_validate(values)
        except ValidationError as error:
            name = str(error.errors(include_input=False)[0]["loc"][0])
            given = reprlib.repr(values[name]) if name in values else "missing"
            problem = f"must be {known[name].description}, but is {given}"
            raise FieldError(spelled.get(name, name), problem) from None
        fields._spelled = spelled
        fields.check()
        return fields

    def check(self) -> None:
        """Refuse what the type of no single field rules out."""

    def error(self, name: str, problem: str) -> FieldError:
        return FieldError(self._spelled.get(name, name), problem)

    @contextlib.contextmanager
    def blaming(
        self, name: str, kinds: tuple[type[Exception], ...] = (TypeError, ValueError)
    ) -> Iterator[None]:
        """Report an error of these kinds inside as a fault of the field."""
        try:
            yield
        except FieldError:
            raise
        except kinds as error:
            raise self.error(name, f"cannot be used: {error!s:.1000}") from error


# llama.cpp's names for the steps of its chain, and the letter that stands for each.
SAMPLER_NAMES = {
    "penalties": "e",
    "dry": "d",
    "top_n_sigma": "s",
    "top_k": "k",
    **dict.fromkeys(["typ_p", "typical_p", "typical", "typ"], "y"),
    **dict.fromkeys(["top_p", "nucleus"], "p"),
    "min_p": "m",
    "xtc": "x",
    **dict.fromkeys(["temperature", "temp"], "t"),
    "adaptive_p": "a",
}


class SamplingFields(Fields):
    """What decides the next token. `sampling.make_sampler` turns it into a Sampler."""

    SPELLINGS: ClassVar[dict[str, str]] = {
        "typ_p": "typical_p",
        "min_keep": "min_tokens_to_keep",
        "repeat_penalty": "repetition_penalty",
        "repeat_last_n": "penalty_window",
        "mirostat_mode": "mirostat",
        "allowed_token_ids": "allowed_tokens",
        "min_new_tokens": "min_tokens",
        "end_tokens": "stop_token_ids",
        "thinking_token_budget": "thinking_budget",
        "thinking_budget_tokens": "thinking_budget",
        "reasoning_budget": "thinking_budget",
        "reasoning_budget_tokens": "thinking_budget",
    }
    UNSUPPORTED: ClassVar[dict[str, tuple[object, ...]]] = {
        "use_beam_search": (False,),
        "length_penalty": (1,),
        "early_stopping": (False,),
        "logits_processors": ([],),
        "repetition_detection": ({},),
        "watermarking": (False,),
        "vllm_xargs": ({},),
        "tfs_z": (1,),
        "top_a": (0,),
        "reasoning_budget_message": ("",),
    }

    seed: int | None = field("a whole number from -2^63 to 2^64 - 1", ge=-(1 << 63), lt=1 << 64)
    temperature: float | None = _not_negative()
    dynatemp_range: float | None = _not_negative()
    dynatemp_exponent: float | None = _not_negative()
    top_k: int | None = _count(-1)
    top_p: float | None = _share()
    min_p: float | None = _share()
    typical_p: float | None = field("above 0 and at most 1", gt=0, le=1)
    epsilon_cutoff: float | None = _share()
    eta_cutoff: float | None = _share()
    top_h: float | None = field("above 0 and at most 1, or 0 for off", ge=0, le=1)
    top_n_sigma: float | None = _amount()
    xtc_probability: float | None = _share()
    xtc_threshold: float | None = _share()
    min_tokens_to_keep: int | None = _count()
    samplers: list[str] | str | None = field(
        "llama.cpp's names for the steps of the chain, or a string of its letters", max_length=32
    )

    repetition_penalty: float | None = _not_negative()
    presence_penalty: float | None = _amount()
    frequency_penalty: float | None = _amount()
    repetition_context_size: int | None = _count(0, ", where 0 is all")
    presence_context_size: int | None = _count(0, ", where 0 is all")
    frequency_context_size: int | None = _count(0, ", where 0 is all")
    penalty_window: int | None = _count(-1, ", where -1 is all")
    penalize_prompt: bool | None = flag()
    repetition_normalized: bool | None = flag()
    dry_multiplier: float | None = _not_negative()
    dry_base: float | None = field("1 or more, or 0 for the default", ge=0, le=_HUGE)
    dry_allowed_length: int | None = _count()
    dry_penalty_last_n: int | None = _count(-1, ", where -1 is all")
    dry_sequence_breakers: list[Breaker] | None = field(
        "at most 64 strings of 1 to 40 characters", max_length=64
    )

    mirostat: int | None = field("2, or 0 for off", ge=0, le=2)
    mirostat_tau: float | None = field("from 0 to 1,000", ge=0, le=1000)
    mirostat_eta: float | None = field("from 0 to 1,000", ge=0, le=1000)
    adaptive_target: float | None = field("from 0 to 1, or negative for off", ge=-_HUGE, le=1)
    adaptive_decay: float | None = field("at least 0 and below 1", ge=0, lt=1)

    logit_bias: dict[Phrase, Amount] | list[BiasPair] | None = field(
        "an object or a list of pairs, from token ids or texts to numbers or false",
        max_length=MOST_IDS,
    )
    banned_tokens: Ids | None = _ids()
    allowed_tokens: Ids | None = field("a list of one token id or more", min_length=1)
    begin_suppress_tokens: Ids | None = _ids()
    banned_sequences: list[Annotated[Ids, Field(min_length=1)]] | None = field(
        f"at most {MOST_PHRASES:,} lists of one token id or more", max_length=MOST_PHRASES
    )
    bad_words: list[Phrase] | None = field(
        f"at most {MOST_PHRASES:,} strings of 1 to 1,024 characters", max_length=MOST_PHRASES
    )
    no_repeat_ngram_size: int | None = _count()
    no_repeat_ngram_window: int | None = _count(1)
    min_tokens: int | None = _count()
    thinking_budget: int | None = _count(-1, ", where -1 is no limit")
    ignore_eos: bool | None = flag()
    stop_token_ids: Ids | None = _ids()

    def check(self) -> None:
        if self.mirostat == 1:
            raise self.error("mirostat", "must be 2, or 0 for off, but is 1")
        if self.mirostat and self.adaptive_target is not None and self.adaptive_target >= 0:
            raise self.error("mirostat", "and adaptive_target each steer the draw: give only one")
        if self.xtc_probability and self.xtc_threshold == 0:
            raise self.error("xtc_threshold", "must be above 0 if xtc_probability is")
        if self.dry_base and self.dry_base < 1:
            raise self.error("dry_base", f"must be 1 or more, or 0, but is {self.dry_base}")
        if self.dry_multiplier and self.dry_allowed_length == 0:
            raise self.error("dry_allowed_length", "must be 1 or more if dry_multiplier is above 0")
        if (self.temperature or 0) + (self.dynatemp_range or 0) > _HUGE:
            raise self.error("dynatemp_range", f"and temperature must add up to at most {_HUGE}")
        self.biases()
        self.order()

    def with_defaults(self: _F, defaults: "SamplingFields") -> _F:
        absent = defaults.model_fields_set - self.model_fields_set
        if "penalty_window" in self.model_fields_set:  # a default window must not outrank it
            absent = {name for name in absent if not name.endswith("_context_size")}
        return self.model_copy(update={name: getattr(defaults, name) for name in absent})

    def biases(self) -> list[tuple[int | str, float]]:
        """Each token id or text of `logit_bias`, with its amount. -inf bans."""
        given = self.logit_bias or []
        pairs = [(_as_id(k), v) for k, v in given.items()] if isinstance(given, dict) else given
        biases = []
        for key, amount in pairs:
            if isinstance(key, int) and not 0 <= key < 1 << 24:
                raise self.error("logit_bias", f"must hold ids from 0 to 2^24 - 1, but holds {key}")
            try:
                number = -math.inf if amount is False else float(amount)
            except ValueError:
                number = math.nan
            if not (abs(number) <= _HUGE or number == -math.inf):
                problem = f"must hold finite numbers or false, but holds {reprlib.repr(amount)}"
                raise self.error("logit_bias", problem)
            biases.append((key, number))
        return biases

    def order(self) -> str | None:
        """`samplers` as llama.cpp's letters."""
        if self.samplers is None:
            return None
        letters = ""
        for name in self.samplers:
            spelled_out = isinstance(self.samplers, list)
            letter = SAMPLER_NAMES.get(name.replace("-", "_")) if spelled_out else name
            if letter is None or letter not in SAMPLER_NAMES.values():
                names = ", ".join(SAMPLER_NAMES)
                raise self.error(
                    "samplers", f"holds {reprlib.repr(name)}, which is none of {names}"
                )
            letters += letter
        return letters


def _as_id(key: str) -> int | str:
    try:
        return int(key)
    except ValueError:
        return key
