"""A chain of our stages, in each peer's own terms. Each gives None if the peer lacks a stage."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

import tokensampler as ts
from benchmarks import llama_cpp
from benchmarks.numpy_sampler import NumpySampler

Stages = Sequence[Any]
GREEDY = [ts.Temperature(0)]


def numpy_sampler(stages: Stages) -> NumpySampler | None:
    keywords = {}
    for stage in stages:
        match stage:
            case ts.Temperature():
                keywords["temperature"] = stage.value
            case ts.TopK():
                keywords["top_k"] = stage.k
            case ts.TopP():
                keywords["top_p"] = stage.p
            case ts.MinP():
                keywords["min_p"] = stage.p
            case _:
                return None
    return NumpySampler(**keywords)


def llama_cpp_chain(stages: Stages, history: np.ndarray) -> llama_cpp.Chain | None:
    if stages == GREEDY:
        return llama_cpp.Chain(llama_cpp.greedy())
    steps = [_llama_cpp_stage(stage, len(history)) for stage in stages]
    if None in steps:
        return None
    for i in range(len(steps) - 1):
        if (steps[i][0], steps[i + 1][0]) == ("temp", "top_k"):
            steps[i], steps[i + 1] = steps[i + 1], steps[i]  # the same tokens, for less work
    chain = llama_cpp.Chain(*steps, llama_cpp.dist())
    chain.accept(history)
    return chain


def _llama_cpp_stage(stage: Any, window: int) -> tuple | None:
    match stage:
        case ts.Temperature():
            return llama_cpp.temp(stage.value)
        case ts.TopK():
            return llama_cpp.top_k(stage.k)
        case ts.TopP():
            return llama_cpp.top_p(stage.p)
        case ts.MinP():
            return llama_cpp.min_p(stage.p)
        case ts.Typical():
            return llama_cpp.typical(stage.p)
        case ts.XTC():
            return llama_cpp.xtc(stage.probability, stage.threshold)
        case ts.RepetitionPenalty():
            return llama_cpp.penalties(window, repeat=stage.penalty)
        case ts.DRY():
            return llama_cpp.dry(stage.multiplier, stage.base, stage.allowed_length, window)
    return None


def transformers_sampler(stages: Stages, history: np.ndarray) -> Callable | None:
    """What `generate` does with a step's scores."""
    if stages == GREEDY:
        return lambda scores: torch.argmax(scores, dim=-1)
    processors = [_transformers_processor(stage) for stage in stages]
    if None in processors:
        return None
    ids = torch.tensor(history)[None]

    def sample(scores: torch.Tensor) -> torch.Tensor:
        for processor in processors:
            scores = processor(ids, scores)
        return torch.multinomial(torch.softmax(scores, dim=-1), 1)

    return sample


def _transformers_processor(stage: Any) -> Callable | None:
    from transformers.generation import logits_process as hf

    match stage:
        case ts.Temperature():
            return hf.TemperatureLogitsWarper(float(stage.value))
        case ts.TopK():
            return hf.TopKLogitsWarper(stage.k)
        case ts.TopP():
            return hf.TopPLogitsWarper(stage.p)
        case ts.MinP():
            return hf.MinPLogitsWarper(stage.p)
        case ts.Typical():
            return hf.TypicalLogitsWarper(stage.p)
        case ts.RepetitionPenalty():
            return hf.RepetitionPenaltyLogitsProcessor(stage.penalty)
    return None


def mlx_lm_sampler(stages: Stages, history: np.ndarray) -> Callable | None:
    """`make_sampler` after `make_logits_processors`, evaluated. The order is mlx-lm's own."""
    import mlx.core as mx
    from mlx_lm.sample_utils import make_logits_processors, make_sampler

    cuts, edits = {"temp": 1.0}, {}
    for stage in stages:
        match stage:
            case ts.Temperature():
                cuts["temp"] = stage.value
            case ts.TopK():
                cuts["top_k"] = stage.k
            case ts.TopP():
                cuts["top_p"] = stage.p
            case ts.MinP():
                cuts["min_p"] = stage.p
            case ts.XTC():
                cuts.update(xtc_probability=stage.probability, xtc_threshold=stage.threshold)
            case ts.RepetitionPenalty():
                edits.update(repetition_penalty=stage.penalty, repetition_context_size=len(history))
            case _:
                return None
    sampler, processors = make_sampler(**cuts), make_logits_processors(**edits)
    tokens = mx.array(history, mx.int32)

    def sample(scores: mx.array) -> mx.array:
        for processor in processors:
            scores = processor(tokens, scores)
        token = sampler(scores)
        mx.eval(token)
        return token

    return sample
