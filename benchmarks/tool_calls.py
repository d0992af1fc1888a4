"""How many of a small model's tool calls parse, with and without a grammar. Nothing is timed."""

import json
import os

import jsonschema
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tokensampler as ts
from benchmarks import report
from benchmarks.inputs import SETTINGS, USUAL
from benchmarks.options import Options
from benchmarks.real_rows import SMOLLM
from tokensampler import hf
from tokensampler.grammar import Grammar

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
    torch.set_num_threads(os.cpu_count())
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    length = options.size(MAX_TOKENS, 2)
    questions = [f"Forecast {days} days for {city}." for city in CITIES for days in range(3, 8)]
    chats = [
        [{"role": "system", "content": ORDERS}, {"role": "user", "content": question}]
        for question in questions[: options.size(None, 1)]
    ]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    )
    tools = [{"type": "function", "function": {"name": "forecast", "parameters": FORECAST}}]
    free = Grammar.tools(tools, tokenizer, format="hermes", parallel=False, max_digits=2)
    required = Grammar.tools(
        tools, tokenizer, format="hermes", parallel=False, max_digits=2, required=True
    )
    report.paragraph(
        f"SmolLM2-135M-Instruct is shown one call and asked for {len(chats)}, with {USUAL} and up "
        f"to {length} tokens. A call is valid if `json` reads it and jsonschema accepts it."
    )
    lines = []
    for name, grammar in {"none": None, "free text": free, "required": required}.items():
        sampler = ts.Sampler(stages=SETTINGS[USUAL], seed=0)
        output = hf.generate(model, sampler, **inputs, grammar=grammar, max_new_tokens=length)
        texts = tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :])
        opened = sum("<tool_call>" in text for text in texts)
        lines.append([name, opened, sum(map(_holds_a_valid_call, texts))])
    report.table(["Grammar", "Replies that open a call", "With a valid call"], lines)


def _holds_a_valid_call(text: str) -> bool:
    body, end, _ = text.partition("<tool_call>")[2].partition("</tool_call>")
    try:
        call = json.loads(body)
        jsonschema.validate(call["arguments"], FORECAST)
        return bool(end) and call["name"] == "forecast"
    except (KeyError, TypeError, ValueError, jsonschema.ValidationError):
        return False
