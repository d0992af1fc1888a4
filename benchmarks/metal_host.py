"""The Python that a lazy call on Metal costs, which a generation loop pays for every token."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx_lm.sample_utils import make_logits_processors, make_sampler

import tokensampler as ts
from benchmarks import report
from benchmarks.inputs import USUAL
from benchmarks.options import Options
from benchmarks.report import at_most, microseconds
from benchmarks.timing import Contestant, race
from tokensampler.backends.gpu import parity
from tokensampler.backends.metal import device
from tokensampler.cli.timing import MARKERS, SCHEMA, made_up_tokenizer
from tokensampler.grammar import Grammar

WIDTH = 1000  # building a graph costs the same at any width
ROWS = 8
CARD = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
PENALTY = {"repetition_penalty": 1.1, "penalty_window": 64}


def main(options: Options) -> None:
    size, count = options.size((151_936, 2000), (2000, 50))
    report.paragraph(
        f"Microseconds of Python from a call to its lazy token on Metal, with {USUAL}, beside "
        "mlx-lm's sampler. Our kernels are stubbed, so no GPU is timed. Everything on is as above, "
        f"inside a JSON string at {size:,} ids, less llguidance's time for the mask. It is held "
        "against mlx-lm's sampler with a penalty."
    )
    with _stubbed_metal():
        lines = []
        for name, (ours, theirs, target) in _pairs().items():
            seconds = _race(count, ours=_in_a_loop(ours), theirs=_in_a_loop(theirs))
            lines.append(_line(name, *seconds, target))
        everything, theirs = _EverythingOn(size), _in_a_loop(_stock_with_a_penalty())
        step, mask, peer = _race(count, step=everything.step, mask=everything.mask, theirs=theirs)
        everything.check(count)
        lines.append(_line("`ts.draw_batch`, everything on", step - mask, peer, 2))
    report.table(["Call", "Ours", "mlx-lm's", "Ratio"], lines)


@contextlib.contextmanager
def _stubbed_metal() -> Iterator[None]:
    """MLX's default device counts as Metal. Kernels pass their self-check, and give ready zeros."""

    @functools.cache
    def zeros(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
        mx.eval(array := mx.zeros(shape, dtype))
        return array

    def kernel(*, output_shapes: list, output_dtypes: list, **_: object) -> list[mx.array]:
        return list(map(zeros, output_shapes, output_dtypes))

    default = mx.default_device()
    with (
        mock.patch.object(mx.fast, "metal_kernel", lambda **_: kernel),
        mock.patch.object(device, "find", lambda: default),
        mock.patch.object(parity, "compare", lambda *_: None),
    ):
        yield


def _race(count: int, **contestants: Contestant) -> list[float]:
    return [timing.median for timing in race(contestants, count, turn=50).values()]


def _line(name: str, ours: float, theirs: float, target: float | None) -> list[str]:
    return [name, microseconds(ours), microseconds(theirs), at_most(ours / theirs, target)]


def _in_a_loop(call: Callable[[], object]) -> Contestant:
    """Each token is evaluated before the next call, so that bad rows are looked for as usual."""
    tokens: list[object] = []

    def prepare(_: int) -> Callable[[], object]:
        mx.eval(tokens)
        tokens.clear()
        return lambda: tokens.append(call())

    return prepare


def _scores(rows: int, width: int = WIDTH) -> mx.array:
    return mx.array(np.random.default_rng(0).standard_normal((rows, width), np.float32))


def _stock(temperature: float, **others: float) -> Callable[[mx.array], mx.array]:
    return make_sampler(temperature, **others)


def _stock_with_a_penalty() -> Callable[[], mx.array]:
    (penalty,) = make_logits_processors(repetition_penalty=1.1, repetition_context_size=64)
    sample, row, history = _stock(**CARD), _scores(1), mx.array(np.arange(500))
    return lambda: sample(penalty(history, mx.array(row)))  # the processor writes to its scores


def _pairs() -> dict[str, tuple[Callable[[], object], Callable[[], object], float | None]]:
    """By name: our call, mlx-lm's, and the ratio that ours is to meet."""
    row, batch = _scores(1), _scores(ROWS)
    each = [{**CARD, "temperature": 0.5 + i / 10, "top_k": 20 + 10 * i} for i in range(ROWS)]
    stock, stocks = functools.partial(_stock(**CARD), row), [_stock(**x) for x in each]
    unseeded, plain = ts.Sampler(**CARD), ts.Sampler(**CARD, seed=0).start()
    penalised = ts.Sampler(**CARD, **PENALTY, seed=0).start(range(500))
    mixed = [ts.Sampler(**settings, seed=i).start() for i, settings in enumerate(each)]
    return {
        "an unseeded sampler": (lambda: unseeded(row), stock, None),
        "`Generation.step`": (lambda: plain.step(row), stock, 1.5),
        "the same, with a penalty": (lambda: penalised.step(row), _stock_with_a_penalty(), 1.5),
        f"`ts.step`, {ROWS} mixed requests": (
            lambda: ts.step(mixed, batch),
            lambda: mx.concatenate([stocks[i](batch[i : i + 1]) for i in range(ROWS)]),
            1.5,
        ),
    }


class _EverythingOn:
    """T, top-k, top-p, a penalty, Thinking, 1,000 phrases, RepetitionLimit and a JSON schema.

    The row has a real vocabulary's width, since the masks that go to the GPU grow with it. The
    text is inside a string of the answer, where the most tokens are allowed. `step` and `mask`
    are contestants.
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
        sampler = ts.Sampler(stages=[*controls, *ts.Sampler(**CARD, **PENALTY).stages], seed=0)
        grammar = Grammar.json_schema(SCHEMA, tokenizer, thinking=True)
        prompt = list(itertools.islice(self._words, 500))
        opening = tokenizer.encode(f'{MARKERS[0]}a{MARKERS[1]}{{"text": "')
        self._generations = [sampler.start(prompt, grammar=grammar)]
        self._generations[0].append(opening)
        self._matcher = grammar.matcher(prompt)
        self._matcher.append(opening)
        self._scores, self._drawn = _scores(1, size), None

    def step(self, _: int) -> Callable[[], object]:
        """A stubbed kernel always gives token 0, so a word is written over the last token."""
        if self._drawn is not None:
            np.asarray(self._drawn.token)[0] = next(self._words)
        return self._draw

    def _draw(self) -> None:
        self._drawn = ts.draw_batch(self._generations, self._scores)

    def mask(self, _: int) -> Callable[[], object]:
        self._matcher.append([next(self._words)])
        return self._matcher.mask

    def check(self, steps: int) -> None:
        """A row that has failed or ended stands still, and would be timed as a cheap one."""
        if self._generations[0].position < steps:
            raise RuntimeError(f"the text has stopped: {self._drawn.errors}")
