"""The Python that a lazy call on Metal costs, which a generation loop pays for every token."""

import contextlib
import itertools
from collections.abc import Callable

import mlx.core as mx
import numpy as np
from mlx_lm.sample_utils import make_logits_processors, make_sampler

import tokensampler as ts
from benchmarks import report
from benchmarks.options import Options
from benchmarks.report import NOT_RUN, at_most, microseconds, number
from benchmarks.timing import Contestant, race
from tests.emulator import metal_device
from tests.emulator.device import Device
from tokensampler.backends.metal.launcher import LAUNCHER
from tokensampler.cli.timing import MARKERS, SCHEMA, made_up_tokenizer
from tokensampler.engine.choice import shared_replay
from tokensampler.grammar import Grammar

WIDTH = 1000  # building a graph costs the same at any width
ROWS = 8
CARD = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
PEER = "mlx-lm, T=0.7 k=50 p=0.9"
PENALTY_PEER = "mlx-lm, with a repetition penalty"
MIXED_PEER = f"mlx-lm, a sampler for each of {ROWS} rows"
EVERYTHING = "ts.draw_batch, everything on, less llguidance's mask"
MASK = "llguidance's mask alone"


def main(options: Options) -> None:
    report.heading("The host's cost of a lazy call on Metal")
    report.paragraph(
        "Median microseconds from a call to its lazy token, and the ratio to mlx-lm's sampler. "
        "Tokens are evaluated between the timed calls, and no GPU is timed. In the first two "
        "columns each kernel is an operation of MLX's graph; without a Mac, the emulator provides "
        "it, and its own evaluation leaves the caches cold. In the last two, which have the "
        "targets and need the emulator, kernel calls are stubbed."
    )
    with metal_device() as emulator:
        everything = _EverythingOn(options.size(151_936, 2000))
        whole = _timings(options, everything, emulator, False)
        stubbed = _timings(options, everything, emulator, True) if emulator else {}
    lines = []
    for name, (seconds, ratio, most) in whole.items():
        lines.append([name, microseconds(seconds), number(ratio), NOT_RUN, NOT_RUN])
        if name in stubbed:
            seconds, ratio, _ = stubbed[name]
            lines[-1][3:] = microseconds(seconds), at_most(ratio, most) if most else number(ratio)
    report.table(["Call", "With kernels", "Ratio", "Stubbed", "Ratio"], lines)


def _forget_graphs() -> None:
    """A compiled graph keeps the kernels that it was built with, stubbed or not."""
    LAUNCHER.graphs.by_key.clear()
    shared_replay.cache_clear()


def _in_a_loop(call: Callable[[], object]) -> Contestant:
    """Each token is evaluated before the next call, so that bad rows are looked for as usual."""
    tokens: list[object] = []

    def prepare(_: int) -> Callable[[], object]:
        mx.eval(tokens)
        tokens.clear()
        return lambda: tokens.append(call())

    return prepare


def _timings(
    options: Options, everything: "_EverythingOn", emulator: Device | None, is_stubbed: bool
) -> dict[str, tuple[float, float, float | None]]:
    """By name: seconds, their ratio to the peer's, and the target for that."""

    def warm_up(calls: dict[str, tuple[Contestant, str, float | None]]) -> None:
        for prepare, _, _ in [*calls.values()] * 2:
            prepare(0)()

    warm_up(_calls(everything))  # the self-checks
    _forget_graphs()
    calls, stubbed = _calls(everything), emulator.stubbed if emulator else contextlib.nullcontext
    with stubbed() if is_stubbed else contextlib.nullcontext():
        warm_up(calls)  # the graphs are built
    with stubbed():
        contestants = {name: prepare for name, (prepare, _, _) in calls.items()}
        timings = race(contestants, options.size(2000, 2), turn=50)
    _forget_graphs()
    seconds = {name: timing.median for name, timing in timings.items()}
    seconds[EVERYTHING] -= seconds[MASK]
    return {
        name: (seconds[name], seconds[name] / seconds[peer], most)
        for name, (_, peer, most) in calls.items()
    }


class _EverythingOn:
    """T, top-k, top-p, a penalty, Thinking, 1,000 phrases, RepetitionLimit and a JSON schema.

    The row has a real vocabulary's width, since the masks that go to the GPU grow with it. The
    text is inside a string of the answer, where the most tokens are allowed.
    """

    def __init__(self, size: int) -> None:
        tokenizer, generator = made_up_tokenizer(size), np.random.default_rng(0)
        self._words = itertools.cycle(generator.integers(256, size - len(MARKERS), 9973).tolist())
        phrases = [tokenizer.decode(list(itertools.islice(self._words, 2))) for _ in range(1000)]
        controls = [
            ts.Thinking(tokenizer, budget=100),
            ts.BannedPhrases(phrases, tokenizer),
            ts.RepetitionLimit(4, [tokenizer.eos_token_id]),
        ]
        chain = ts.Sampler(**CARD, repetition_penalty=1.1, penalty_window=64).stages
        self._sampler = ts.Sampler(stages=[*controls, *chain], seed=0)
        self._grammar = Grammar.json_schema(SCHEMA, tokenizer, thinking=True)
        self._prompt = list(itertools.islice(self._words, 500))
        self._opening = tokenizer.encode(f'{MARKERS[0]}a{MARKERS[1]}{{"text": "')
        self._scores = mx.array(generator.standard_normal((1, size), np.float32))

    def start(self) -> None:
        self._generations = [self._sampler.start(self._prompt, grammar=self._grammar)]
        self._generations[0].append(self._opening)
        self._matcher = self._grammar.matcher(self._prompt)
        self._matcher.append(self._opening)
        self._token = None

    def prepare(self, _: int) -> Callable[[], object]:
        """A stubbed kernel always gives token 0, so a word is written over the last token."""
        if self._token is not None:
            np.asarray(self._token)[0] = next(self._words)
        return self._step

    def _step(self) -> object:
        self._token = ts.draw_batch(self._generations, self._scores).token
        return self._token

    def prepare_mask(self, _: int) -> Callable[[], object]:
        self._matcher.append([next(self._words)])
        return self._matcher.mask


def _calls(everything: _EverythingOn) -> dict[str, tuple[Contestant, str, float | None]]:
    """By name: the call, the call that it is held against, and the ratio that it is to meet."""
    batch = mx.array(np.random.default_rng(0).standard_normal((ROWS, WIDTH), np.float32))
    row = mx.array(batch[:1])
    each = [{**CARD, "temperature": 0.5 + i / 10, "top_k": 20 + 10 * i} for i in range(ROWS)]

    def stock(temperature: float, **others: float) -> Callable[[mx.array], mx.array]:
        return make_sampler(temperature, **others)

    peer, peers = stock(**CARD), [stock(**settings) for settings in each]
    seeded, unseeded = ts.Sampler(**CARD, seed=0), ts.Sampler(**CARD)
    greedy, seeded_greedy = ts.Sampler(temperature=0), ts.Sampler(temperature=0, seed=0)
    generation, alone = seeded.start(), [seeded.start()]
    penalized = seeded.replace(repetition_penalty=1.1, penalty_window=64).start(range(500))
    (penalty,) = make_logits_processors(repetition_penalty=1.1, repetition_context_size=64)
    history = mx.array(np.arange(500))
    mixed = [ts.Sampler(**settings, seed=i).start() for i, settings in enumerate(each)]
    calls = {
        PEER: (lambda: peer(row), PEER, None),
        "T=0.7 k=50 p=0.9, seeded": (lambda: seeded(row), PEER, 1),
        "T=0.7 k=50 p=0.9, unseeded": (lambda: unseeded(row), PEER, 1),
        "greedy, seeded": (lambda: seeded_greedy(row), PEER, 0.5),
        "greedy, unseeded": (lambda: greedy(row), PEER, 0.5),
        "Generation.step": (lambda: generation.step(row), PEER, 1.5),
        "ts.step, one request": (lambda: ts.step(alone, row), PEER, 1.5),
        # Its processor writes to the scores, so it gets an array of its own.
        PENALTY_PEER: (lambda: peer(penalty(history, mx.array(row))), PENALTY_PEER, None),
        "Generation.step, with that penalty": (lambda: penalized.step(row), PENALTY_PEER, 1.5),
        MIXED_PEER: (
            lambda: mx.concatenate([peers[i](batch[i : i + 1]) for i in range(ROWS)]),
            MIXED_PEER,
            None,
        ),
        f"ts.step, {ROWS} mixed requests": (lambda: ts.step(mixed, batch), MIXED_PEER, 1.5),
    }
    everything.start()
    return {name: (_in_a_loop(call), *rest) for name, (call, *rest) in calls.items()} | {
        EVERYTHING: (everything.prepare, PENALTY_PEER, 2),
        MASK: (everything.prepare_mask, PENALTY_PEER, None),
    }
