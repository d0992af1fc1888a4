"""The timings of `tokensampler check`: one call, and a whole mlx-lm loop."""

import contextlib
import importlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import ModuleType
from typing import Any

from tokensampler.arrays import Array, to_numpy
from tokensampler.sampler import Sampler

SETTINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0.0},
    "T=0.8": {"temperature": 0.8},
    "T=0.7, k=50, p=0.9": {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
    "min_p=0.05": {"temperature": 1.0, "min_p": 0.05},
    "p=0.95": {"temperature": 1.0, "top_p": 0.95},
}
LOOP_SETTINGS = ("greedy", "T=0.7, k=50, p=0.9", "p=0.95")
SECONDS_EACH = 0.1  # for one timing, of which a loop gets ROUNDS
ROUNDS = 3
LAYERS, HIDDEN_SIZE = 8, 256

Draws = Callable[[Array], Array]


def mlx_lm_module(name: str) -> ModuleType | None:
    with contextlib.suppress(ImportError):
        return importlib.import_module(f"mlx_lm.{name}")
    return None


def _stock_sampler(temperature: float, **others: float) -> Draws:
    make_sampler = importlib.import_module("mlx_lm.sample_utils").make_sampler
    sampler: Draws = make_sampler(temperature, **others)
    return sampler


def call_times(scores: Mapping[str, Array]) -> Iterator[list[str]]:
    """A table of microseconds for each back end's scores, or for those of "mlx-lm"."""
    yield ["", *scores]
    for label, settings in SETTINGS.items():
        cells = []
        for name, row in scores.items():
            make = _stock_sampler if name == "mlx-lm" else partial(Sampler, seed=0, backend=name)
            cells.append(f"{1e6 * _median_seconds(make(**settings), row):,.0f}")
        yield [label, *cells]


def _median_seconds(sampler: Draws, scores: Array) -> float:
    to_numpy(sampler(scores))  # compiles
    times: list[float] = []
    while len(times) < 3 or sum(times) < SECONDS_EACH:
        start = time.perf_counter()
        to_numpy(sampler(scores))
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def random_llama(mx: ModuleType, vocab_size: int) -> object:
    """A small model whose scores have a standard deviation near 3, as a trained one's have."""
    llama = importlib.import_module("mlx_lm.models.llama")
    arguments = llama.ModelArgs(
        model_type="llama",
        hidden_size=HIDDEN_SIZE,
        num_hidden_layers=LAYERS,
        intermediate_size=4 * HIDDEN_SIZE,
        num_attention_heads=4,
        rms_norm_eps=1e-5,
        vocab_size=vocab_size,
        tie_word_embeddings=False,
    )
    model = llama.Model(arguments)
    model.lm_head.weight *= 5
    mx.eval(model.parameters())
    return model


def loop_rates(mx: ModuleType, model: object, backends: list[str]) -> Iterator[list[str]]:
    """A table of tokens a second in mlx-lm's loop, which builds each step while the last runs."""
    makers: dict[str, Callable[..., Draws]] = {"mlx-lm": _stock_sampler}
    for name in backends:
        makers[f"{name}, seeded"] = partial(Sampler, backend=name, seed=0)
        makers[f"{name}, unseeded"] = partial(Sampler, backend=name)
    yield ["", *makers]
    for label in LOOP_SETTINGS:
        samplers = [make(**SETTINGS[label]) for make in makers.values()]
        rounds = [[_rate(mx, model, sampler) for sampler in samplers] for _ in range(ROUNDS)]
        yield [label, *(f"{statistics.median(x):,.1f}" for x in zip(*rounds, strict=True))]


def _rate(mx: ModuleType, model: object, sampler: Draws) -> float:
    generate_step = importlib.import_module("mlx_lm.generate").generate_step
    steps = generate_step(mx.array([1]), model, sampler=sampler, max_tokens=-1)
    with contextlib.closing(steps):
        next(steps), next(steps)  # these compile, and fill the pipeline
        start, count = time.perf_counter(), 0
        while count < 3 or time.perf_counter() - start < SECONDS_EACH:
            next(steps)
            count += 1
        return count / (time.perf_counter() - start)
