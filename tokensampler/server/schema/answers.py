"""A request's events in the shapes of OpenAI's answers and chunks."""

import json
import time
import uuid

from tokensampler.server.jobs import Delta, Job, Logprob, Usage
from tokensampler.server.model.models import DEFAULT
from tokensampler.server.schema.bodies import ChatBody, Json


class Answer:
    def __init__(self, job: Job, fingerprint: str) -> None:
        self._body = job.body
        self._is_chat, self._is_stream = isinstance(job.body, ChatBody), bool(job.body.stream)
        chat = "chat.completion.chunk" if self._is_stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4()}",
            "object": chat if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": DEFAULT if job.body.model is None else job.body.model,
            "system_fingerprint": fingerprint,
            "seed": job.seed,
        }

    def json(self, deltas: list[Delta], usage: Usage | None = None) -> str:
        """A whole answer, or one chunk of a stream."""
        answer = {**self._head, "choices": [self._choice(delta) for delta in deltas]}
        if usage is not None:
            answer["usage"] = {
                "prompt_tokens": usage.prompt,
                "completion_tokens": usage.completion,
                "total_tokens": usage.prompt + usage.completion,
                "prompt_tokens_details": {"cached_tokens": usage.cached},
                "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
            }
        return _encode(answer)

    def openings(self) -> list[str]:
        """A chat's first chunks. Clients expect the choices in order, and each role only once."""
        choice: Json = {"finish_reason": None, "delta": {"role": "assistant", "content": ""}}
        if self._body.alternatives is not None:
            choice["logprobs"] = {"content": []}
        indices = range(self._body.n or 1) if self._is_chat else ()
        return [_encode({**self._head, "choices": [{"index": i, **choice}]}) for i in indices]

    def _choice(self, delta: Delta) -> Json:
        parts: Json = {}
        if delta.reasoning:
            parts["reasoning"] = delta.reasoning
        if delta.calls:
            parts["tool_calls"] = delta.calls if self._is_stream else _unnumbered(delta.calls)
        choice: Json = {"index": delta.choice, "finish_reason": delta.finish_reason}
        if not self._is_chat:
            choice |= {"text": delta.text, **parts}
        elif not self._is_stream:
            choice["message"] = {"role": "assistant", "content": delta.text or None, **parts}
        else:
            choice["delta"] = {"content": delta.text, **parts} if delta.text else parts
        if delta.entries is not None:
            choice["logprobs"] = {"content": delta.entries}
            if not self._is_chat:
                choice["logprobs"] |= _columns(delta.entries)
        return choice


def _encode(answer: Json) -> str:
    """json calls back for each log-probability, and so lets other threads have the GIL."""
    return json.dumps(answer, allow_nan=False, separators=(",", ":"), default=_entry)


def _unnumbered(calls: list[Json]) -> list[Json]:
    return [{key: value for key, value in call.items() if key != "index"} for call in calls]


def _token(entry: Logprob) -> Json:
    text = entry.spelling.decode(errors="replace")
    return {"id": entry.id, "token": text, "bytes": list(entry.spelling), "logprob": entry.logprob}


def _entry(entry: Logprob) -> Json:
    return {**_token(entry), "top_logprobs": [_token(other) for other in entry.alternatives]}


def _columns(entries: list[Logprob]) -> Json:
    """The shape of a completion's log-probabilities, whose alternatives have the token too."""
    return {
        "tokens": [_name(entry) for entry in entries],
        "token_logprobs": [entry.logprob for entry in entries],
        "top_logprobs": [_by_name(entry) for entry in entries],
        "text_offset": [entry.offset for entry in entries],
    }


def _by_name(entry: Logprob) -> dict[str, float]:
    logprobs: dict[str, float] = {}
    for other in *entry.alternatives, entry:
        if other is not entry or all(each.id != entry.id for each in entry.alternatives):
            logprobs.setdefault(_name(other), other.logprob)
    return logprobs


def _name(entry: Logprob) -> str:
    """OpenAI spells out the bytes of part of a character, so that the keys of a mapping differ."""
    try:
        return entry.spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.spelling)
