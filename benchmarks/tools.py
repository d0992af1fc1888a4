"""Grammar.tools: what it costs, and how many of a small model's calls parse with and without it."""

import json
import time

import jsonschema
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tokensampler as ts
from benchmarks import report
from benchmarks.inputs import MODELS, SETTINGS, USUAL, Feed, model_rows
from benchmarks.options import Options
from benchmarks.report import at_most, microseconds
from benchmarks.timing import Contestant, race
from tokensampler import hf
from tokensampler.grammar import Grammar

MODEL = MODELS["SmolLM2-135M"]
FORMATS = "hermes", "qwen3_coder", "gemma4"
MAX_TOKENS = 56
CITIES = "Oslo Lima Cairo Perth Kyoto Quito Turin Accra Hanoi Leeds".split()  # noqa: SIM905
FORECAST = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer", "minimum": 1}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
ORDERS = (
    "You have one function, forecast(city: string, days: integer). Reply only with a call:\n"
    '<tool_call>\n{"name": "forecast", "arguments": {"city": "Rome", "days": 2}}\n</tool_call>'
)


def main(options: Options) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    report.heading("Tool calls")
    for part in options.select({"cost": _cost, "calls": _calls}).values():
        part(options, tokenizer)


def _tool(name: str, parameters: dict) -> dict:
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def _tools(count: int) -> list[dict]:
    """No two have the same names or bounds, so they share few rules."""

    def parameters(n: int) -> dict:
        place = {"type": "object", "properties": {f"x{n}": {"type": "number"}}}
        properties = {
            f"path{n}": {"type": "string", "description": "Where to look. " * 10},
            f"limit{n}": {"anyOf": [{"type": "integer", "maximum": 100 + n}, {"type": "null"}]},
            f"mode{n}": {"type": "string", "enum": [f"read{n}", "write", "append"]},
            f"places{n}": {"type": "array", "items": place},
            f"force{n}": {"type": "boolean"},
        }
        return {"type": "object", "properties": properties, "required": [f"path{n}"]}

    return [_tool(f"tool_{n}", parameters(n)) for n in range(count)]


def _cost(options: Options, tokenizer) -> None:
    feed, count = Feed(model_rows(Options(), MODEL)), options.size(4000, 16)
    sampler = ts.Sampler(stages=SETTINGS[USUAL], seed=0)
    Grammar.tools(_tools(1), tokenizer, format="hermes")  # it builds the tokenizer's tables
    contestants, seconds = {"plain": _stepping(sampler.start(), feed)}, {}
    for name in FORMATS:
        start = time.perf_counter()
        grammar = Grammar.tools(_tools(40), tokenizer, format=name)
        seconds[name] = time.perf_counter() - start
        contestants[name] = _stepping(sampler.start(grammar=grammar), feed)
    timings = race(contestants, count)
    plain = timings.pop("plain").median
    report.paragraph(
        f"A grammar for 40 tools, and the median of {count:,} steps of free text with {USUAL} on "
        f"SmolLM2-135M's rows. A plain `Generation.step` takes {microseconds(plain)} microseconds."
    )
    lines = [
        [name, at_most(seconds[name], 0.2), at_most(timing.median / plain, 1.5)]
        for name, timing in timings.items()
    ]
    report.table(["Format", "Seconds to make", "Step / plain"], lines)


def _stepping(generation: ts.Generation, feed: Feed) -> Contestant:
    scores = feed.scores[0]

    def prepare(index: int):
        if generation.finished:
            generation.rewind(1)
        feed.load(index)
        return lambda: generation.step(scores)

    return prepare


def _calls(options: Options, tokenizer) -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    questions = [f"Forecast {days} days for {city}." for city in CITIES for days in range(3, 8)]
    chats = [
        [{"role": "system", "content": ORDERS}, {"role": "user", "content": question}]
        for question in questions[: options.size(None, 1)]
    ]
    tokenizer.padding_side = "left"
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    )
    tools = [_tool("forecast", FORECAST)]
    free = Grammar.tools(tools, tokenizer, format="hermes", parallel=False, max_digits=2)
    required = Grammar.tools(
        tools, tokenizer, format="hermes", parallel=False, max_digits=2, required=True
    )
    report.paragraph(
        f"SmolLM2-135M-Instruct is shown one call and asked for {len(chats)}, with {USUAL} and up "
        f"to {MAX_TOKENS} tokens. A call is valid if `json` reads it and jsonschema accepts it."
    )
    lines = []
    for name, grammar in {"none": None, "free text": free, "required": required}.items():
        sampler = ts.Sampler(stages=SETTINGS[USUAL], seed=0)
        output = hf.generate(model, sampler, **inputs, grammar=grammar, max_new_tokens=MAX_TOKENS)
        texts = tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :])
        opened = sum("<tool_call>" in text for text in texts)
        lines.append([name, len(texts), opened, sum(map(_holds_a_valid_call, texts))])
    report.table(["Grammar", "Replies", "That open a call", "With a valid call"], lines)


def _holds_a_valid_call(text: str) -> bool:
    body, end, _ = text.partition("<tool_call>")[2].partition("</tool_call>")
    try:
        call = json.loads(body)
        jsonschema.validate(call["arguments"], FORECAST)
        return bool(end) and call["name"] == "forecast"
    except (KeyError, TypeError, ValueError, jsonschema.ValidationError):
        return False
