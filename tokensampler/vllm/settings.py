"""A request's settings as JSON text: the fields of `tokensampler serve`, or a list of stages."""

import dataclasses
import json
import reprlib
from typing import Any

import tokensampler as ts
from tokensampler.settings import SettingError, Settings, sampler_arguments, vocab_size
from tokensampler.settings.dialects import VLLM_PLUG_IN
from tokensampler.typing import Tokenizer
from tokensampler.vllm.tokenizers import ByteTokenizer

KEY = "tokensampler"
_LONGEST_TEXT = 1 << 22
_MOST_STAGES = 64
_STAGES: dict[str, Any] = {
    name: kind
    for name in dir(ts)
    if isinstance(kind := getattr(ts, name), type) and ts.Stage in kind.__mro__[1:]
}
_OPTIONS = ("vocab_size", "backend", "on_invalid")
_LEFT_TO_VLLM = {
    "ignore_eos": "ignore_eos",
    "stop_token_ids": "stop_token_ids",
    "thinking_budget": "thinking_token_budget",
}


@dataclasses.dataclass(frozen=True)
class Description:
    """Any Sampler without hooks: by the server's fields or by `stages`, and by its options."""

    settings: Settings
    stages: object
    options: dict[str, Any]

    def sampler(self, tokenizer: Tokenizer, backend: str = "auto") -> ts.Sampler:
        """An unseeded sampler, with this back end unless the options name one."""
        if self.stages is None:
            arguments = sampler_arguments(self.settings, VLLM_PLUG_IN, tokenizer)
            made = ts.Sampler(**arguments, vocab_size=vocab_size(tokenizer))
        else:
            with self.settings.blaming("stages"):
                made = _read_chain(
                    self.stages, None if isinstance(tokenizer, ByteTokenizer) else tokenizer
                )
        options = {"backend": backend, "on_invalid": "ignore", **self.options}
        try:
            made = made.replace(seed=None, **options)
            made.start()  # refuses settings for several rows
        except TypeError as error:  # vLLM answers only a ValueError with a 400
            raise ValueError(f"{error!s:.250}") from error
        except RuntimeError as error:
            raise SettingError("backend", f"cannot be used: {error}") from error
        return made


def read(text: object) -> Description:
    """The checked settings. A ValueError names the first at fault."""
    if not isinstance(text, str):
        raise SettingError(KEY, f"must be a JSON object as text, but is {reprlib.repr(text)}")
    if len(text) > _LONGEST_TEXT:
        raise SettingError(
            KEY, f"must be at most {_LONGEST_TEXT:,} characters, but is {len(text):,}"
        )
    try:
        body = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SettingError(KEY, f"must be a JSON object as text: {error}") from None
    if not isinstance(body, dict):
        raise SettingError(KEY, f"must be a JSON object as text, but is {reprlib.repr(text)}")
    stages = body.pop("stages", None)
    options = {name: value for name in _OPTIONS if (value := body.pop(name, None)) is not None}
    settings = Settings.read(body, VLLM_PLUG_IN)
    for name, own in _LEFT_TO_VLLM.items():
        if name in settings.values:
            raise settings.error(name, f"is left to vLLM: give the request {own} instead")
    if stages is not None and (others := settings.values.keys() - {"seed"}):
        raise settings.error(min(others), "cannot be given with stages, which is the whole chain")
    if options.get("backend", "auto") not in ("auto", "cpu", "cuda"):
        given = reprlib.repr(options["backend"])
        raise SettingError("backend", f'must be "auto", "cpu" or "cuda", but is {given}')
    return Description(settings, stages, options)


def write(sampler: ts.Sampler) -> dict[str, object]:
    """The object whose text `read` makes the same chain of."""
    options = {name: getattr(sampler, name) for name in _OPTIONS}
    if sampler.backend == "auto":  # the engine's own choice stands
        del options["backend"]
    return {"stages": list(map(_write_stage, sampler.stages)), **options}


def every_stage(sampler: ts.Sampler) -> list[object]:
    """With those that draw the thought."""
    inner = (stage.sampler for stage in sampler.stages if isinstance(stage, ts.Thinking))
    return [stage for each in (sampler, *filter(None, inner)) for stage in each.stages]


def _read_chain(written: object, tokenizer: Tokenizer | None, name: str = "stages") -> ts.Sampler:
    """Without a tokenizer, a control is only checked."""
    if not isinstance(written, list) or len(written) > _MOST_STAGES:
        allowed = f'at most {_MOST_STAGES} objects such as {{"stage": "TopK", "k": 40}}'
        raise ValueError(f"{name} must be {allowed}, but is {reprlib.repr(written)}")
    return ts.Sampler(stages=[_read_stage(each, tokenizer, name != "stages") for each in written])


def _read_stage(written: Any, tokenizer: Tokenizer | None, in_thought: bool) -> ts.Stage:
    arguments = dict(written)
    name = arguments.pop("stage", None)
    if not isinstance(name, str) or name not in _STAGES:
        raise ValueError(f"stage must be one of {', '.join(_STAGES)}, but is {reprlib.repr(name)}")
    kind, more = _STAGES[name], {}
    if kind is ts.Thinking and not in_thought and arguments.get("sampler") is not None:
        more["sampler"] = _read_chain(arguments.pop("sampler"), tokenizer, "Thinking's sampler")
    make = getattr(kind, "from_data", None)
    stage: ts.Stage = make(arguments, tokenizer, **more) if make else kind(**arguments)
    return stage


def _write_stage(stage: Any) -> dict[str, object]:
    name = type(stage).__name__
    if _STAGES.get(name) is not type(stage):
        what = "the hook" if callable(stage) else f"your own {name},"
        raise ValueError(f"a request to vLLM is data, so it cannot hold {what} {stage!r:.80}")
    if hasattr(stage, "as_data"):
        arguments = stage.as_data()
    else:
        arguments = {each.name: getattr(stage, each.name) for each in dataclasses.fields(stage)}
    if isinstance(stage, ts.LogitBias):
        arguments["bias"] = dict(arguments["bias"])
    if isinstance(stage, ts.Thinking) and stage.sampler is not None:
        arguments["sampler"] = list(map(_write_stage, stage.sampler.stages))
    return {"stage": name, **arguments}
