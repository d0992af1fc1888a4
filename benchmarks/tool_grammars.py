"""What Grammar.tools costs: to make, and for a step of free text."""

import time

from transformers import AutoTokenizer

import tokensampler as ts
from benchmarks import report
from benchmarks.contestants import stepping
from benchmarks.inputs import SETTINGS, USUAL, Feed
from benchmarks.options import Options
from benchmarks.real_rows import SMOLLM, real_rows
from benchmarks.report import at_most
from benchmarks.timing import race
from tokensampler.grammar import Grammar

FORMATS = "hermes", "qwen3_coder", "gemma4"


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

    functions = ({"name": f"tool_{n}", "parameters": parameters(n)} for n in range(count))
    return [{"type": "function", "function": function} for function in functions]


def main(options: Options) -> None:
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    feed, count = Feed(real_rows(SMOLLM)), options.size(4000, 16)
    sampler = ts.Sampler(stages=SETTINGS[USUAL], seed=0)
    Grammar.tools(_tools(1), tokenizer, format="hermes")  # it builds the tokenizer's tables
    contestants, seconds = {"plain": stepping(feed, sampler.start())}, {}
    for name in FORMATS:
        start = time.perf_counter()
        grammar = Grammar.tools(_tools(40), tokenizer, format=name)
        seconds[name] = time.perf_counter() - start
        contestants[name] = stepping(feed, sampler.start(grammar=grammar))
    timings = race(contestants, count)
    plain = timings.pop("plain").median
    report.paragraph(
        "`Grammar.tools` for 40 tools, once the tokenizer's tables are built, and the same steps "
        "while the model writes free text."
    )
    lines = [
        [name, at_most(seconds[name], 0.2), at_most(timing.median / plain, 1.5)]
        for name, timing in timings.items()
    ]
    report.table(["Format", "Seconds to make", "Over a plain step"], lines)
