"""One request in one of vLLM's slots, and the Generation that follows its tokens."""

import logging
from collections.abc import Iterable

import tokensampler as ts
from tokensampler.vllm.interface import SamplingParams
from tokensampler.vllm.params import key_of, settings_of
from tokensampler.vllm.settings import KEY, every_stage
from tokensampler.vllm.tokenizers import ModelTokenizer

log = logging.getLogger("tokensampler.vllm")


class Slot:
    """vLLM lets a processor fail the engine but not a request, so a fault ends the text instead.

    Args:
        backend, spare_seed: for a request that has none of its own.
    """

    def __init__(
        self, params: SamplingParams, tokenizer: ModelTokenizer, backend: str, spare_seed: int
    ) -> None:
        self.generation: ts.Generation | None = None
        self.ended = self.has_memory = False
        self._identity = params.extra_args[KEY], params.seed, params.stop_token_ids
        stops = [params.eos_token_id, *(params.stop_token_ids or ()), *tokenizer.eos_token_ids, 0]
        self.end_token: int = next(t for t in stops if t is not None and 0 <= t < len(tokenizer))
        try:
            given = settings_of(params)
            self._sampler = given.sampler(tokenizer, backend)
            seed, self._stream = key_of(params, given)
        except Exception as error:
            self.end(error)
            return
        self._seed = spare_seed if seed is None else seed
        self.has_memory = any(
            isinstance(s, ts.Mirostat | ts.AdaptiveP) for s in every_stage(self._sampler)
        )

    def end(self, cause: object) -> None:
        log.warning("tokensampler ends a request early: %.1000s", cause)
        self.ended, self.generation = True, None

    def follow(self, prompt: list[int], tokens: list[int], others: Iterable["Slot"]) -> None:
        """Go on from vLLM's ids: at the start, after preemption, or if it overruled a draw."""
        if self.generation is None and tokens and self.has_memory:
            self.generation = self._before_preemption(prompt, tokens, others)
        if self.generation is None:
            self.generation = self._sampler.start(prompt, seed=self._seed, stream=self._stream)
        self.generation.follow(tokens)

    def _before_preemption(
        self, prompt: list[int], tokens: list[int], others: Iterable["Slot"]
    ) -> ts.Generation | None:
        """The generation that this request had before vLLM preempted it, if it is still kept.

        A stage's memory cannot be rebuilt from the ids, and vLLM does not say which request has
        come back. So this looks for one with the same settings and text.
        """
        for other in others:
            earlier = other.generation
            if earlier is None or other._identity != self._identity or earlier.prompt != prompt:
                continue
            if earlier.tokens[: len(tokens)] == tokens:
                return earlier.fork(seed=self._seed, stream=self._stream)
        log.warning("a preempted request goes on without the memory of %.1000s", self._sampler)
        return None
