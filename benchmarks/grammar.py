"""JSON under a schema from a real model: whether it is valid, and what a step costs."""

import json
import time
from collections.abc import Iterator

import jsonschema
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tokensampler as ts
from benchmarks import report
from benchmarks.inputs import SETTINGS, USUAL, Feed, model_rows
from benchmarks.options import Options
from benchmarks.real_rows import SMOLLM
from benchmarks.report import at_most, microseconds
from tokensampler import hf
from tokensampler.grammar import Grammar

MAX_TOKENS = 160


def record(**properties: dict) -> dict:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def several(items: dict, fewest: int, most: int) -> dict:
    return {"type": "array", "items": items, "minItems": fewest, "maxItems": most}


TEXT = {"type": "string", "maxLength": 24}
SMALL = {"type": "integer", "minimum": 1, "maximum": 99}
PARENT = {"$ref": "#/$defs/parent"}
SCHEMAS = {
    "a person": record(name=TEXT, age=SMALL, married={"type": "boolean"}),
    "a shopping list": several(record(item=TEXT, count=SMALL), 1, 3),
    "a booking": record(
        date={"type": "string", "format": "date"},
        code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
        price={"type": "number", "minimum": 0, "maximum": 500, "multipleOf": 0.25},
    ),
    "a tool call": {
        "anyOf": [
            record(tool={"const": "weather"}, city=TEXT, unit={"enum": ["°C", "°F", None]}),
            record(tool={"const": "add"}, terms=several(SMALL, 2, 4)),
        ]
    },
    "a family": {
        **record(mother=PARENT, father={"anyOf": [{"type": "null"}, PARENT]}),
        "$defs": {"parent": record(name=TEXT, age=SMALL)},
    },
}


def main(options: Options) -> None:
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    count = options.size(20, 1)
    report.heading("Structured output")
    report.paragraph(
        f"SmolLM2-135M through `hf.generate` with {USUAL}: for each schema, a batch of {count} "
        f"texts of up to {MAX_TOKENS} tokens. jsonschema checks those that finish. Then they "
        "are stepped through again on real rows, beside a seeded call with no grammar. The times "
        "are medians in microseconds. The mask is llguidance's part of the step: computing the "
        "mask and taking the token."
    )
    header = ["Schema", "Cut short", "Finished", "Valid", "Bare call", "Mask", "Rest of the step"]
    report.table([*header, "Rest / bare call"], _lines(options, model, tokenizer, count))


def _lines(options: Options, model, tokenizer, count: int) -> Iterator[list[object]]:
    schemas = list(options.select(SCHEMAS).items())[: options.size(None, 1)]
    feed = Feed(model_rows(Options(), SMOLLM))
    for name, schema in schemas:
        grammar = Grammar.json_schema(schema, tokenizer)
        messages = [{"role": "user", "content": f"Make up {name}, as JSON."}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        ids, end = torch.tensor([prompt] * count), tokenizer.eos_token_id
        sampler = ts.Sampler(stages=SETTINGS[USUAL], seed=0)
        arguments = {"attention_mask": torch.ones_like(ids), "max_new_tokens": MAX_TOKENS}
        output = hf.generate(model, sampler, input_ids=ids, grammar=grammar, **arguments)
        texts = [row[: row.index(end)] for row in output[:, len(prompt) :].tolist() if end in row]
        valid = sum(_is_valid(tokenizer.decode(text), schema) for text in texts)
        bare, mask, rest = np.median([t for text in texts for t in _steps(feed, grammar, text)], 0)
        times = map(microseconds, (bare, mask, rest))
        yield [name, count - len(texts), len(texts), valid, *times, at_most(rest / bare, 2)]


def _is_valid(text: str, schema: dict) -> bool:
    try:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


class TimedParser:
    """Stands in for a matcher's llguidance parser, and adds up the time spent inside it."""

    def __init__(self, parser: object) -> None:
        self.seconds = 0.0
        self.is_error, self.is_accepting = parser.is_error, parser.is_accepting
        self.rollback, self.compute_ff_bytes = parser.rollback, parser.compute_ff_bytes
        self.consume_tokens = self._timed(parser.consume_tokens)
        self.validate_tokens = self._timed(parser.validate_tokens)
        self.unsafe_compute_mask_ptr = self._timed(parser.unsafe_compute_mask_ptr)

    def _timed(self, call):
        def timed(*arguments: int) -> object:
            start = time.perf_counter()
            result = call(*arguments)
            self.seconds += time.perf_counter() - start
            return result

        return timed


class TimedGrammar:
    """Serves one request."""

    def __init__(self, grammar: Grammar) -> None:
        self._matcher = grammar.matcher()
        self.parser = self._matcher._parser = TimedParser(self._matcher._parser)

    def matcher(self, prompt: list[int]) -> object:
        return self._matcher


def _steps(feed: Feed, grammar: Grammar, text: list[int]) -> Iterator[tuple[float, float, float]]:
    """At each position: the seconds of a bare call, of llguidance, and of the rest of the step."""
    sampler, timed = ts.Sampler(stages=SETTINGS[USUAL], seed=1), TimedGrammar(grammar)
    generation, clock = sampler.start(grammar=timed), time.perf_counter
    for index, token in enumerate(text):
        seconds = []
        for call in sampler, generation.step:
            feed.load(index)
            timed.parser.seconds, start = 0.0, clock()
            call(feed.scores)
            seconds.append(clock() - start)
        yield seconds[0], timed.parser.seconds, seconds[1] - timed.parser.seconds
        generation.rewind(1)
        generation.append(token)
