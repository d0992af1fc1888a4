"""Cases for `tokensampler serve`. A server takes seconds to start, so most of them share one."""

import functools
import json
import tempfile
from pathlib import Path

from tests.mlx_lm.servers import serving
from tests.released.answers import SECOND
from tests.released.commands import visible
from tests.released.second.commands import save_with_config
from tests.released.second.fields import BASE, BIAS, FIELDS, PROMPT
from tests.released.second.grammars import SCHEMA, SOURCES
from tests.server.models import CALL, END_THINK, agent, drafter
from tests.support.tiny_models import save_tiny_llama, tiny_llama, tiny_tokenizer

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now", "description": "It takes no arguments."}},
]
WEATHER = {"type": "function", "function": {"name": "weather"}}
CHOICES = {
    "required": {"tool_choice": "required"},
    "one call": {"tool_choice": "required", "parallel_tool_calls": False},
    "named": {"tool_choice": WEATHER},
    "allowed": {
        "tool_choice": {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "required", "tools": [WEATHER]},
        }
    },
}
# mlx-lm's name for the format, and the markers that are single tokens.
FORMATS = {
    "hermes": ("json_tools", ["<tool_call>", "</tool_call>"]),
    "hermes, with markers spelled out": ("json_tools", []),
    "mistral": ("mistral", ["[TOOL_CALLS]"]),
    "longcat": ("longcat", ["<longcat_tool_call>", "</longcat_tool_call>"]),
    "glm47": ("glm47", ["<tool_call>", "</tool_call>"]),
    "laguna": ("laguna", ["<tool_call>", "</tool_call>"]),
}


def save_caller(folder, parser, markers):
    """A random model whose tokenizer names a format of tool calls."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(markers)
    model = save_tiny_llama(folder, tiny_llama(vocab_size=len(tokenizer)))
    tokenizer.save_pretrained(folder)
    file = folder / "tokenizer_config.json"
    config = json.loads(file.read_bytes()) | {"tool_parser_type": parser}
    file.write_text(json.dumps(config), encoding="utf-8")
    return model


def post(server, route, **body):
    status, answer = server.send(route, {"seed": 7, **body})
    assert status == 200, answer
    return answer


def texts(server, **fields):
    answer = post(server, COMPLETIONS, **{"prompt": PROMPT, **fields})
    return [visible(choice["text"]) for choice in answer["choices"]]


def reply(server, **fields):
    """A chat's tokens, and what the server made of them."""
    body = {"messages": [{"role": "user", "content": "hello"}], "temperature": 1, "logprobs": True}
    choice = post(server, CHAT, **{"max_tokens": 200, **body, **fields})["choices"][0]
    tokens = [entry["id"] for entry in choice["logprobs"]["content"]]
    if choice["finish_reason"] == "length":  # the release lost the text of a call that was cut
        return {"tokens": tokens}
    message = choice["message"]
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    return {
        "tokens": tokens,
        "finish_reason": choice["finish_reason"],
        "texts": [visible(message.get(part) or "") for part in ("reasoning", "content")],
        "calls": [[call["name"], json.loads(call["arguments"])] for call in calls],
    }


def _fields(server, folder):
    return {name: texts(server, max_tokens=24, **fields)[0] for name, fields in FIELDS.items()}


def _choices_and_ends(server, folder):
    ending = {"logit_bias": {**BIAS, "256": 6}}
    requests = {
        "n": {"n": 3},
        "prompts": {"prompt": [PROMPT, "A soup", PROMPT], "n": 2},
        "ids": {"prompt": [97, 98, 99]},
        "negative seed": {"seed": -5},
        "stop": {"stop": ["cd", "e"]},
        "stop, included": {"stop": "e", "include_stop_str_in_output": True, "min_tokens": 5},
        "stop tokens": {"stop_token_ids": [101], "min_new_tokens": 5},
        "end token": ending,
        "ignore_eos": {**ending, "ignore_eos": True},
        "max_completion_tokens": {"max_completion_tokens": 4},
        "echo": {"echo": True},
        "draft": {"draft_model": drafter(folder / "drafter"), "frequency_penalty": 0.5},
    }
    return {n: texts(server, **{"max_tokens": 16, **BASE, **each}) for n, each in requests.items()}


def _structured(server, folder):
    wrapped = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
    requests = {
        "response_format": {"response_format": wrapped},
        "json_object": {"response_format": {"type": "json_object"}, "max_tokens": 8},
        "guided_json": {"guided_json": SCHEMA, "seed": 8},
        "guided_regex": {"guided_regex": SOURCES["regex"]},
        "guided_choice": {"guided_choice": SOURCES["choice"]},
        "structured_outputs": {"structured_outputs": {"lark": SOURCES["lark"]}},
    }
    return {name: reply(server, **fields) for name, fields in requests.items()}


def _thinking(server, folder):
    long_thought = {"logit_bias": {str(END_THINK): -9, str(CALL): -9}}
    requests = {
        "plain": {"banned_tokens": [CALL]},
        "budget": {"thinking_budget": 2, **long_thought},
        "no thought": {"reasoning_budget": 0, **long_thought},
        "opened": {"chat_template_kwargs": {"open_thinking": True}, "banned_tokens": [CALL]},
        "schema": {"json_schema": SCHEMA},
        "a call of its own": {"tools": TOOLS, "logit_bias": {str(CALL): 1}},
        "forced call": {"tools": TOOLS, "tool_choice": WEATHER},
    }
    model = agent(folder / "agent")
    return {name: reply(server, model=model, **fields) for name, fields in requests.items()}


def _forced_calls(server, folder):
    results = {}
    for number, (name, format_) in enumerate(FORMATS.items()):
        model = save_caller(folder / f"caller{number}", *format_)
        for place, (kind, fields) in enumerate(CHOICES.items()):
            key = {"seed": 10 * number + place, "temperature": 3, "max_tokens": 250}
            results[f"{name}: {kind}"] = reply(server, model=model, tools=TOOLS, **key, **fields)
    return results


def _routes(server, folder):
    routes = "/health", "/openapi.json", "/v1/models", "/v1/models/default_model"
    chat = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 8, **BASE}
    answer = post(server, "/chat/completions", **chat)
    return {
        "statuses": {route: server.send(route)[0] for route in routes},
        "chat without /v1": [answer["seed"], visible(answer["choices"][0]["message"]["content"])],
    }


@functools.cache
def _answers():
    parts = _routes, _fields, _structured, _choices_and_ends, _thinking, _forced_calls
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with serving(folder, "--model", save_tiny_llama(folder / "random")) as server:
            return {part: part(server, folder) for part in parts}


@SECOND.case
def routes():
    return _answers()[_routes]


@SECOND.case
def fields():
    return _answers()[_fields]


@SECOND.case
def choices_and_ends():
    return _answers()[_choices_and_ends]


@SECOND.case
def structured():
    return _answers()[_structured]


@SECOND.case
def thinking():
    return _answers()[_thinking]


@SECOND.case
def forced_calls():
    return _answers()[_forced_calls]


@SECOND.case
def the_models_defaults():
    requests = {
        "none": {},
        "cuts": {"temperature": 0.5, "top_k": 3, "max_tokens": 9},
        "OpenAI's penalties": {"presence_penalty": 2, "frequency_penalty": 0.5},
        "window": {"repeat_last_n": 2},
    }
    with tempfile.TemporaryDirectory() as name:
        flags = "--model", save_with_config(Path(name, "model")), "--defaults=model", "--top-p=0.8"
        with serving(Path(name), *flags) as server:
            return {name: texts(server, **fields)[0] for name, fields in requests.items()}
