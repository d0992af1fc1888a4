"""The front end: the logits processor for one call of a model's `generate`.

`hf.generate` tells it about the call from the arguments that it passes on, and a
`SamplerLogitsProcessor` from the frame of the `generate` that it finds itself in.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel, StopStringCriteria

import tokensampler as ts
from tokensampler.hf.decoding import Decoding, DrawnToken, LoopFacts, real
from tokensampler.hf.drafts import asks_what_is_forbidden, share_ids, without_stops
from tokensampler.hf.requests import Requests, Sample

_WINDOW_STEP = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio, so that nearby seeds never meet


@dataclass(frozen=True)
class Details:
    """About one returned row. `seeds=[seed], stream=stream` replays it alone.

    Attributes:
        seed: the one that it was given, or took.
        finished: whether it ends in an end token, and so was not cut short. With a grammar, the
            text is then a whole one of that grammar.
        looped: the phases that a `RepetitionLimit` ended, as in `Generation.looped`.
        logprobs: with `return_logprobs`, each new token's log-probability in the distribution
            sampled, up to the row's end.
        kept: with `return_kept`, the ids that could be drawn at each of those tokens, for `score`.
    """

    seed: int
    stream: int
    finished: bool
    looped: tuple[str, ...] = field(default=(), repr=False)
    logprobs: NDArray[np.float32] | None = field(default=None, repr=False, compare=False)
    kept: list[NDArray[np.int32]] | None = field(default=None, repr=False, compare=False)


class GenerateCall:
    """Keeps a `Decoding` for each loop that the call runs.

    Most calls run one. Whisper's runs one for every 30 s of audio, on the clips that are left.

    Attributes:
        samples: all rows of the call, as its first loop had them.
        decoding: the loop in progress, or None before the first draw.
        drafter: the model that is drafting right now.
    """

    def __init__(
        self,
        requests: Requests,
        model: PreTrainedModel | None,
        looks_up: bool,
        stops: StopStringCriteria | None = None,
    ) -> None:
        self._requests, self._model, self._looks_up, self._stops = requests, model, looks_up, stops
        self.samples: list[Sample] = []
        self.decoding: Decoding | None = None
        self.drafter: PreTrainedModel | None = None
        self._loops = 0
        self._runs: dict[int, list[tuple[ts.Generation, list[DrawnToken]]]] = {}  # by row and loop

    def process(
        self,
        input_ids: torch.Tensor,
        scores: torch.Tensor,
        loop_of: Callable[[torch.Tensor], LoopFacts],
    ) -> torch.Tensor:
        """`loop_of` gives the loop that some ids belong to. A new `prompt` object is a new loop."""
        if self.drafter is not None and not share_ids(self.drafter, self._model):
            return scores  # its ids are not the model's, so only the verifying step draws
        if self.drafter is None and self._looks_up and asks_what_is_forbidden(scores):
            return without_stops(self._stops, input_ids, scores, input_ids.unique())
        loop = loop_of(input_ids)
        if self.decoding is None or loop.prompt is not self.decoding.loop.prompt:
            self.decoding = self._begin(loop, scores)
        if self.drafter is None or loop.samples:
            return self.decoding.choose(input_ids, scores)
        scores = self.decoding.propose(input_ids, scores)
        return without_stops(self._stops, input_ids, scores, scores.argmax(dim=1))

    def _begin(self, loop: LoopFacts, scores: torch.Tensor) -> Decoding:
        requests, prompts = self._requests, _unpadded(loop.prompt, loop.mask)
        if not self._loops:
            # Whisper writes its own prompt, and its first window may lack some clips, so each clip
            # starts with no history.
            histories = [[] for _ in loop.clips] if loop.clips else prompts
            sources = _sources(loop, len(histories)) if requests.by_prompt else None
            self.samples[:] = requests.samples(histories, sources, loop.copies, scores)
        samples, shared = self.samples, None if requests.has_grammar else requests.shared
        rows = [row for row, kept in enumerate(loop.clips or [True] * len(prompts)) if kept]
        if loop.clips or self._loops:
            # For a static cache, Whisper fills the batch up again with rows that it ignores.
            chosen = [row % len(samples) for row in rows] + [0] * (len(prompts) - len(rows))
            samples = self._again([samples[row] for row in chosen], prompts, scores)
            if shared and chosen != list(range(len(self.samples))):
                alike = all(each.sampler is samples[0].sampler for each in samples)
                shared = samples[0].sampler if alike else None
        decoding = Decoding(loop, samples, shared, requests.reports)
        decoding.end(range(len(rows), len(prompts)))
        for place, row in enumerate(rows):
            runs = self._runs.setdefault(row, [])
            runs.append((decoding.generations[place], decoding.drawn[place]))
        self._loops += 1
        return decoding

    def _again(
        self, samples: list[Sample], prompts: list[list[int]], scores: torch.Tensor
    ) -> list[Sample]:
        """Rows of the call in this loop, which has prompts and random words of its own."""
        keys = [((each.seed + self._loops * _WINDOW_STEP) % 2**64, each.stream) for each in samples]
        if self._loops and self._requests.takes_seed_for_each_loop:
            seed = self._requests.fresh_seed(scores)
            keys = [(seed, self.samples[0].stream + row) for row in range(len(samples))]
        return [
            each._replace(prompt=prompt, generated=(), seed=seed, stream=stream)
            for each, prompt, (seed, stream) in zip(samples, prompts, keys, strict=True)
        ]


def check_tensors(input_ids: object, scores: object) -> None:
    if not isinstance(input_ids, torch.Tensor) or not isinstance(scores, torch.Tensor):
        raise TypeError(
            "input_ids and scores must be torch tensors, but are "
            f"{type(input_ids).__name__} and {type(scores).__name__}"
        )
    if input_ids.ndim != 2 or scores.ndim != 2 or input_ids.shape[0] != scores.shape[0]:
        is_guided = input_ids.ndim == scores.ndim == 2 and 2 * len(input_ids) == len(scores)
        raise ValueError(
            "a sampler draws one token a row, so input_ids must be [rows, length] and scores "
            f"[rows, V], but their shapes are {tuple(input_ids.shape)} and {tuple(scores.shape)}"
            + is_guided
            * ". Guidance that runs after the sampler does this: pass guidance_scale=1"
        )


def _unpadded(ids: torch.Tensor, mask: torch.Tensor | None) -> list[list[int]]:
    return [row[keep].tolist() for row, keep in zip(ids.cpu(), real(ids, mask), strict=True)]


def _sources(loop: LoopFacts, rows: int) -> list[list[int]] | None:
    """The ids that an encoder read for each row, which are none if it read audio or an image."""
    source, mask = loop.source, loop.source_mask
    if source is None:
        return None
    if source.ndim != 2 or source.is_floating_point():
        return [[] for _ in range(rows)]
    if mask is not None:
        mask = mask[:: max(len(mask) // len(source), 1)]  # it may have been repeated already
    return [ids for ids in _unpadded(source, mask) for _ in range(rows // len(source))]
