"""A request's settings as JSON text: the fields of `tokensampler serve`, or a list of stages."""

import dataclasses
import json
import reprlib
from typing import Any, Literal

import tokensampler as ts
from tokensampler.server.fields import FieldError, SamplingFields, field
from tokensampler.server.sampling import Tokenizer, make_sampler

KEY = "tokensampler"
_LONGEST_TEXT = 1 << 22
_MOST_STAGES = 64
_STAGES = {
    name: kind
    for name in ts.__all__
    if isinstance(kind := getattr(ts, name), type) and ts.Stage in kind.__mro__[1:]
}
_OPTIONS = ("vocab_size", "backend", "on_invalid")
_LEFT_TO_VLLM = {
    "ignore_eos": "ignore_eos",
    "stop_token_ids": "stop_token_ids",
    "thinking_budget": "thinking_token_budget",
}


class Settings(SamplingFields):
    """The server's fields, and what else it takes to describe any Sampler without hooks."""

    stages: list[dict[str, Any]] | None = field(
        f'at most {_MOST_STAGES} objects such as {{"stage": "TopK", "k": 40}}',
        max_length=_MOST_STAGES,
    )
    vocab_size: int | None = field("a whole number, 1 or more", ge=1)
    backend: Literal["auto", "cpu", "cuda"] | None = field('"auto", "cpu" or "cuda"')
    on_invalid: Literal["warn", "raise", "ignore"] | None = field('"warn", "raise" or "ignore"')

    def check(self) -> None:
        super().check()
        for name, own in _LEFT_TO_VLLM.items():
            if name in self.model_fields_set:
                raise self.error(name, f"is left to vLLM: give the request {own} instead")
        others = self.model_fields_set - {"stages", "seed", *_OPTIONS}
        if self.stages is not None and others:
            raise self.error(min(others), "cannot be given with stages, which is the whole chain")

    def sampler(self, tokenizer: Tokenizer, backend: str = "auto") -> ts.Sampler:
        """An unseeded sampler, with this back end unless the settings name one."""
        options: dict[str, Any] = {"backend": backend, "on_invalid": "ignore"}
        if self.stages is None:
            fields = self.with_defaults(SamplingFields(temperature=1.0))
            made = make_sampler(fields, tokenizer, 0)
        else:
            with self.blaming("stages"):
                made = ts.Sampler(stages=list(map(_read_stage, self.stages)))
                made.start()  # refuses settings for several rows
        options |= {name: value for name in _OPTIONS if (value := getattr(self, name))}
        with self.blaming("backend", (RuntimeError,)):
            return made.replace(seed=None, **options)


def read(text: object) -> Settings:
    """The checked settings. A ValueError names the first at fault."""
    if not isinstance(text, str):
        raise FieldError(KEY, f"must be a JSON object as text, but is {reprlib.repr(text)}")
    if len(text) > _LONGEST_TEXT:
        raise FieldError(KEY, f"must be at most {_LONGEST_TEXT:,} characters, but is {len(text):,}")
    try:
        body = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FieldError(KEY, f"must be a JSON object as text: {error}") from None
    if not isinstance(body, dict):
        raise FieldError(KEY, f"must be a JSON object as text, but is {reprlib.repr(text)}")
    known = {*Settings.model_fields, *Settings.SPELLINGS, *Settings.UNSUPPORTED}
    if unknown := body.keys() - known:
        raise FieldError(reprlib.repr(min(unknown)), f"is not a setting of {KEY}")
    return Settings.read(body)


def write(sampler: ts.Sampler, seed: int | None) -> str:
    """The text that `read` makes the same chain of."""
    options = {name: getattr(sampler, name) for name in _OPTIONS}
    if sampler.backend == "auto":  # the engine's own choice stands
        del options["backend"]
    stages = [_write_stage(stage) for stage in sampler.stages]
    return json.dumps({"stages": stages, "seed": seed, **options})


def _read_stage(written: dict[str, Any]) -> ts.Stage:
    settings = dict(written)
    name = settings.pop("stage", None)
    if not isinstance(name, str) or name not in _STAGES:
        raise ValueError(f"stage must be one of {', '.join(_STAGES)}, but is {reprlib.repr(name)}")
    stage: ts.Stage = _STAGES[name](**settings)
    return stage


def _write_stage(stage: ts.Stage | ts.Hook) -> dict[str, object]:
    name = type(stage).__name__
    if not isinstance(stage, ts.Stage) or _STAGES.get(name) is not type(stage):
        raise ValueError(f"a request to vLLM is data, so it cannot hold the hook {stage!r:.80}")
    settings = {each.name: getattr(stage, each.name) for each in dataclasses.fields(stage)}
    if isinstance(stage, ts.LogitBias):
        settings["bias"] = dict(settings["bias"])
    return {"stage": name, **settings}
