"""The timings of `tokensampler check`: one call, and a whole mlx-lm loop."""

import contextlib
import importlib.util
import random
import statistics
import string
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any, cast

from tokensampler.arrays import Array, to_numpy
from tokensampler.controls.thinking import Thinking
from tokensampler.sampler import Sampler

_CARD = "T=0.7, k=50, p=0.9"
SETTINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0.0},
    "T=0.8": {"temperature": 0.8},
    _CARD: {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
    "min_p=0.05": {"temperature": 1.0, "min_p": 0.05},
    "p=0.95": {"temperature": 1.0, "top_p": 0.95},
}
LOOP_SETTINGS = ("greedy", _CARD, "p=0.95")
SECONDS_EACH = 0.1  # for one timing, of which a loop gets ROUNDS
ROUNDS = 3
LAYERS, HIDDEN_SIZE = 8, 256

CONTROLLED = f"{_CARD}, schema, thinking budget"
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
THOUGHT_TOKENS = 2
MARKERS = ("<think>", "</think>", "<end>")
_SPACE = "\u0120"  # as a byte-level vocabulary spells it

Draws = Callable[[Array], Array]
Model = Callable[[Array], Array]  # from ids to scores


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


def random_llama(mx: ModuleType, vocab_size: int) -> Model:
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
    return cast(Model, model)


def made_up_tokenizer(size: int) -> Any:
    """The bytes, words of random letters, and at the last three ids the `MARKERS`."""
    tokenizers, transformers = map(importlib.import_module, ["tokenizers", "transformers"])
    pieces = dict.fromkeys(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))
    generator = random.Random(0)
    while len(pieces) < size - len(MARKERS):
        letters = generator.choices(string.ascii_lowercase, k=generator.randint(2, 8))
        pieces[generator.choice(["", _SPACE]) + "".join(letters)] = None
    core = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(pieces)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(list(MARKERS))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=MARKERS[-1])


def loop_rates(mx: ModuleType, model: Model, backends: list[str]) -> Iterator[list[str]]:
    """A table of tokens a second in mlx-lm's loop, which builds each step while the last runs."""
    columns = {
        f"{name}, {kind}": partial(Sampler, backend=name, seed=seed)
        for name in backends
        for kind, seed in (("seeded", 0), ("unseeded", None))
    }
    yield ["", "mlx-lm", *columns]
    for label in LOOP_SETTINGS:
        settings = SETTINGS[label]
        samplers = [_stock_sampler(**settings), *(make(**settings) for make in columns.values())]
        yield [label, *_rates(mx, model, [1], [partial(dict, sampler=x) for x in samplers])]
    if has_grammars():
        yield [CONTROLLED, *_controlled_rates(mx, model, columns.values())]


def has_grammars() -> bool:
    return importlib.util.find_spec("llguidance") is not None


def _controlled_rates(
    mx: ModuleType, model: Model, makers: Iterable[Callable[..., Sampler]]
) -> list[str]:
    """mlx-lm has no schema and no budget, so its sampler is timed with only the same cuts."""
    from tokensampler.grammar import Grammar
    from tokensampler.mlx_lm import generation_kwargs

    tokenizer = made_up_tokenizer(model(mx.array([[1]])).shape[-1])
    grammar = Grammar.json_schema(SCHEMA, tokenizer, thinking=True)
    thinking = Thinking(tokenizer, budget=THOUGHT_TOKENS)
    prompt, settings = tokenizer.encode(f"a{MARKERS[0]}"), SETTINGS[_CARD]
    requests: list[Callable[[], Mapping[str, object]]]
    requests = [partial(dict, sampler=_stock_sampler(**settings))]
    for make in makers:
        sampler = make(**settings, thinking=thinking)
        requests.append(partial(generation_kwargs, sampler, prompt=prompt, grammar=grammar))
    return _rates(mx, model, prompt, requests)


def _rates(
    mx: ModuleType,
    model: Model,
    prompt: list[int],
    requests: Sequence[Callable[[], Mapping[str, object]]],
) -> list[str]:
    """Time mlx-lm's loop with the keywords that each request returns, in interleaved rounds."""
    generate_step = importlib.import_module("mlx_lm.generate").generate_step
    runs = [
        [_rate(generate_step(mx.array(prompt), model, max_tokens=-1, **x())) for x in requests]
        for _ in range(ROUNDS)
    ]
    return [f"{statistics.median(rates):,.1f}" for rates in zip(*runs, strict=True)]


def _rate(steps: Generator[object, None, None]) -> float:
    with contextlib.closing(steps):
        for _ in range(THOUGHT_TOKENS + 6):  # these compile, fill the pipeline and end the thought
            next(steps)
        start, count = time.perf_counter(), 0
        while count < 3 or time.perf_counter() - start < SECONDS_EACH:
            next(steps)
            count += 1
        return count / (time.perf_counter() - start)
