"""One request in one of vLLM's slots, and the Generation that follows its tokens."""

import itertools
import logging
from collections.abc import Iterable

import torch

import tokensampler as ts
from tokensampler.vllm.interface import SamplingParams
from tokensampler.vllm.params import key_of, settings_of
from tokensampler.vllm.settings import KEY
from tokensampler.vllm.tokenizers import ModelTokenizer

log = logging.getLogger("tokensampler.vllm")


class Request:
    """vLLM lets a processor fail the engine but not a request, so a fault ends the text instead.

    Args:
        backend, spare_seed: for a request that has none of its own.
    """

    def __init__(
        self, params: SamplingParams, tokenizer: ModelTokenizer, backend: str, spare_seed: int
    ) -> None:
        self.generation: ts.Generation | None = None
        self.ended = self.has_memory = False
        self._last_token: int | None = None
        self._identity = params.extra_args[KEY], params.seed, params.stop_token_ids
        stops = [params.eos_token_id, *(params.stop_token_ids or ()), *tokenizer.eos_token_ids, 0]
        self.end_token: int = next(t for t in stops if t is not None and 0 <= t < len(tokenizer))
        self.backend = backend
        try:
            given = settings_of(params)
            self._sampler = given.sampler(tokenizer, backend)
            seed, self._stream = key_of(params, given)
        except Exception as error:
            self.end(error)
            return
        self._seed = spare_seed if seed is None else seed
        self.backend = given.options.get("backend", backend)
        self.has_memory = any(
            isinstance(s, ts.Mirostat | ts.AdaptiveP) for s in self._sampler.stages
        )

    def end(self, cause: object) -> None:
        log.warning("tokensampler ends a request early: %.1000s", cause)
        self.ended, self.generation = True, None

    def is_at(self, position: int, last_token: int) -> bool:
        """Whether vLLM wrote what was drawn, so that there is no need to read its ids."""
        if self.generation is None:
            return False
        return (self.generation.position, self._last_token) == (position, last_token)

    def follow(self, prompt: list[int], tokens: list[int], others: Iterable["Request"]) -> None:
        """Go on from vLLM's ids: at the start, after preemption, or if it overruled a draw."""
        if self.generation is None and tokens and self.has_memory:
            self.generation = self._before_preemption(prompt, tokens, others)
        if self.generation is None:
            self.generation = self._sampler.start(prompt, seed=self._seed, stream=self._stream)
        pairs = zip(self.generation.tokens, tokens, strict=False)
        same = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        self.generation.rewind(self.generation.position - same)
        self.generation.append(tokens[same:])

    def drew(self, token: int, scores: torch.Tensor) -> None:
        """Token 0 is also what a row with nothing left gives, and only a status tells which."""
        self._last_token = token
        if token != 0 or self.generation is None:
            return
        try:
            self.generation.rewind(1)
            if int(self.generation.draw(scores).status) & ts.Status.EMPTY:
                self.end("its scores and settings leave no token to draw")
        except Exception as error:
            self.end(error)

    def _before_preemption(
        self, prompt: list[int], tokens: list[int], others: Iterable["Request"]
    ) -> ts.Generation | None:
        """A stage's memory cannot be had from the ids, and vLLM does not say who has come back."""
        for other in others:
            earlier = other.generation
            if earlier is None or other._identity != self._identity or earlier.prompt != prompt:
                continue
            if earlier.tokens[: len(tokens)] == tokens:
                return earlier.fork(seed=self._seed, stream=self._stream)
        log.warning(
            "a preempted request goes on without the memory of %s", self._sampler.stages[-1]
        )
        return None
