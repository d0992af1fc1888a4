"""What Thinking, RepetitionLimit and BannedPhrases add to a step, alone and all at once."""

import json
import time
import tracemalloc

import numpy as np
from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import tokensampler as ts
from benchmarks import report
from benchmarks.contestants import stepping
from benchmarks.inputs import SETTINGS, USUAL, Feed
from benchmarks.options import Options
from benchmarks.real_rows import SMOLLM, XLMR, real_rows
from benchmarks.report import NOT_RUN, at_most, microseconds
from benchmarks.timing import race, summarise
from tokensampler.grammar import Grammar

MARKERS = "<issue_start>", "<issue_closed>"  # two tokens that this model has to spare
PLAIN, EVERYTHING = "plain", "everything on"
TARGETS = {"Thinking": 1.3, "RepetitionLimit": 1.3, "1,000 phrases": 2.5, EVERYTHING: 4}
LARGE_VOCABULARY = 150_000


def _record(**properties: dict) -> dict:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


PARENT = _record(
    name={"type": "string", "maxLength": 24}, age={"type": "integer", "minimum": 1, "maximum": 99}
)
FAMILY = _record(mother=PARENT, father={"anyOf": [{"type": "null"}, PARENT]})


def main(options: Options) -> None:
    tokenizer, feed = AutoTokenizer.from_pretrained(SMOLLM), Feed(real_rows(SMOLLM))
    count, phrases = options.size(4000, 16), _phrases(tokenizer)
    controls = {
        "Thinking": ts.Thinking(tokenizer, budget=10 * count, markers=MARKERS),
        "RepetitionLimit": ts.RepetitionLimit(8, [tokenizer.eos_token_id]),
        "1,000 phrases": ts.BannedPhrases(phrases, tokenizer),
    }
    prompt = tokenizer.encode(MARKERS[0], add_special_tokens=False)
    contestants = {
        name: stepping(feed, ts.Sampler(stages=[*own, *SETTINGS[USUAL]], seed=0).start(prompt))
        for name, own in {PLAIN: [], **{name: [x] for name, x in controls.items()}}.items()
    }
    stages = [*controls.values(), ts.RepetitionPenalty(1.1), *SETTINGS[USUAL]]
    everything = Everything(stages, Grammar.json_schema(FAMILY, tokenizer), feed)
    timings = race({**contestants, EVERYTHING: everything.prepare}, count)
    timings[EVERYTHING] = summarise(everything.seconds)

    report.paragraph(
        f"{count:,} steps of `Generation.step` with {USUAL} on SmolLM2-135M's rows. No mask of the "
        "phrases is known at the start, so the means include making them. Everything on is the "
        "three controls, a repetition penalty and a JSON schema, less the time inside llguidance."
    )
    plain = timings.pop(PLAIN)
    lines = [[PLAIN, microseconds(plain.median), NOT_RUN, NOT_RUN]]
    for name, (median, mean) in timings.items():
        ratios = (at_most(x, TARGETS[name]) for x in (median / plain.median, mean / plain.mean))
        lines.append([name, microseconds(median), *ratios])
    report.table(["Step", "µs", "Over a plain step", "The same, of means"], lines)

    size = options.size(LARGE_VOCABULARY, 2000)
    seconds, megabytes = _preparation(phrases, size)
    report.paragraph(
        f"Setting up the phrases for a new tokenizer, of {size:,} of xlm-roberta-base's ids: "
        f"seconds {at_most(seconds, 1)}, peak MB {at_most(megabytes, 100)}."
    )


def _phrases(tokenizer) -> list[str]:
    """Of one to three words, from the tokenizer's commonest. None is only a short word."""
    generator = np.random.default_rng(0)
    words = [tokenizer.decode([token]) for token in range(300, 8000)]
    words = [word for word in words if word[0] == " " and word[1:].isalpha()]
    phrases: set[str] = set()
    while len(phrases) < 1000:
        if len(phrase := "".join(generator.choice(words, generator.integers(1, 4))).strip()) > 5:
            phrases.add(phrase)
    return sorted(phrases)


class TimedParser:
    """Stands in for a matcher's llguidance parser, and adds up the time spent inside it."""

    def __init__(self, parser: object) -> None:
        self.seconds = 0.0
        self.is_error, self.is_accepting = parser.is_error, parser.is_accepting
        self.rollback, self.compute_ff_bytes = parser.rollback, parser.compute_ff_bytes
        self.consume_token = self._timed(parser.consume_token)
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


class Everything:
    """Writes one JSON text after another, and notes each step's time outside llguidance."""

    def __init__(self, stages: list[ts.Stage], grammar: Grammar, feed: Feed) -> None:
        self.seconds: list[float] = []
        self._sampler, self._grammar, self._feed = ts.Sampler(stages=stages), grammar, feed
        self._start(0)

    def _start(self, seed: int) -> None:
        self._timed = TimedGrammar(self._grammar)
        self._generation = self._sampler.start(seed=seed, grammar=self._timed)

    def prepare(self, index: int):
        if self._generation.finished:
            self._start(index)
        self._feed.load(index)
        return self._step

    def _step(self) -> None:
        scores, parser = self._feed.scores[0], self._timed.parser
        parser.seconds, start = 0.0, time.perf_counter()
        self._generation.step(scores)
        self.seconds.append(time.perf_counter() - start - parser.seconds)


def _preparation(phrases: list[str], size: int) -> tuple[float, float]:
    """Tracing slows it, so each figure has its own tokenizer. Their sizes differ by one id."""
    whole = AutoTokenizer.from_pretrained(XLMR).backend_tokenizer
    description = json.loads(whole.to_str()) | {"added_tokens": []}
    pieces, tokenizers = description["model"]["vocab"], []
    for length in size, size + 1:
        description["model"]["vocab"] = pieces[:length]
        core = Tokenizer.from_str(json.dumps(description))
        tokenizers.append(PreTrainedTokenizerFast(tokenizer_object=core))
    start = time.perf_counter()
    ts.BannedPhrases(phrases, tokenizers[0])
    seconds = time.perf_counter() - start
    tracemalloc.start()
    ts.BannedPhrases(phrases, tokenizers[1])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return seconds, peak / 1e6
