"""The CUDA back end beside its peers, on an NVIDIA GPU: python -m benchmarks.cuda

It needs only torch and NumPy. transformers and FlashInfer are timed if they are installed.
"""

import importlib.util
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

import tokensampler as ts
from benchmarks import report
from benchmarks.report import NOT_RUN, at_least, at_most, microseconds
from benchmarks.timing import race

WIDTH = 151_936
BATCHES = (1, 32, 256)
SETTINGS = {
    "T=0.7, k=50, p=0.9": {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
    "p=0.95": {"temperature": 1.0, "top_p": 0.95},
}
OURS, GRAPH, READBACK = "ours", "ours, in a CUDA graph", "our readback"
ARGMAX, TRANSFORMERS, FLASHINFER = "torch.argmax", "transformers", "FlashInfer"
COLUMNS = (OURS, GRAPH, READBACK, ARGMAX, TRANSFORMERS, FLASHINFER)

Call = Callable[[], torch.Tensor]


def main(batches: Sequence[int] = BATCHES, width: int = WIDTH, count: int = 48) -> None:
    report.heading(f"CUDA, on {torch.cuda.get_device_name()} with torch {torch.__version__}")
    report.paragraph(
        f"Median microseconds from the call until the GPU has the tokens, for rows of {width:,} "
        "synthetic float32 scores. A peer that is not installed is left out."
    )
    header = ["Setting", "Batch", *COLUMNS, "Ours over argmax", "transformers over ours"]
    report.table(header, _lines(batches, width, count))


def _lines(batches: Sequence[int], width: int, count: int) -> Iterator[list[object]]:
    for rows in batches:
        values = np.random.default_rng(0).gumbel(-12, 1.5, (rows, width)).astype(np.float32)
        scores = torch.from_numpy(values).cuda()
        for label, settings in SETTINGS.items():
            calls = contestants(scores, **settings)
            timings = race({name: _waited_for(call) for name, call in calls.items()}, count)
            seconds = {name: timing.median for name, timing in timings.items()}
            cells = [microseconds(seconds[x]) if x in seconds else NOT_RUN for x in COLUMNS]
            peer = seconds.get(TRANSFORMERS)
            faster = at_least(peer / seconds[OURS], 5) if peer else NOT_RUN
            yield [label, rows, *cells, at_most(seconds[OURS] / seconds[ARGMAX], 3), faster]


def _waited_for(call: Call) -> Callable[[int], Callable[[], object]]:
    return lambda index: lambda: (call(), torch.cuda.synchronize())


def contestants(scores: torch.Tensor, **settings: float) -> dict[str, Call]:
    ours, readback = (ts.Sampler(**settings, seed=0, backend=name) for name in ("cuda", "cpu"))
    calls = {
        OURS: lambda: ours(scores),
        GRAPH: _captured(ours, scores),
        READBACK: lambda: readback(scores),
        ARGMAX: lambda: scores.argmax(-1),
    }
    if importlib.util.find_spec("transformers"):
        calls[TRANSFORMERS] = _transformers(scores, **settings)
    if importlib.util.find_spec("flashinfer"):
        calls[FLASHINFER] = _flashinfer(scores, **settings)
    return calls


def _captured(sampler: ts.Sampler, scores: torch.Tensor) -> Call:
    position = torch.zeros((), dtype=torch.int64, device=scores.device)
    sampler.draw(scores, position=position)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        token = sampler.draw(scores, position=position).token

    def replay() -> torch.Tensor:
        graph.replay()
        position.add_(1)
        return token

    return replay


def _transformers(scores: torch.Tensor, temperature: float, top_p: float, top_k: int = 0) -> Call:
    """What generate() does between the model's scores and the token."""
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    warpers = [TemperatureLogitsWarper(temperature)] if temperature != 1 else []
    warpers += [TopKLogitsWarper(top_k)] if top_k else []
    warpers.append(TopPLogitsWarper(top_p))

    def call() -> torch.Tensor:
        warped = scores
        for warper in warpers:
            warped = warper(None, warped)
        return torch.multinomial(warped.softmax(-1), 1)[:, 0]

    return call


def _flashinfer(scores: torch.Tensor, temperature: float, top_p: float, top_k: int = 0) -> Call:
    from flashinfer import sampling

    def tempered() -> torch.Tensor:
        return scores if temperature == 1 else scores / temperature

    if top_k:
        return lambda: sampling.top_k_top_p_sampling_from_logits(tempered(), top_k, top_p)
    return lambda: sampling.top_p_sampling_from_probs(tempered().softmax(-1), top_p)


if __name__ == "__main__":
    main()
