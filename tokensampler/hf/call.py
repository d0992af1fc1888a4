"""The logits processor of `hf.generate`, which knows the call because it made it."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias, cast

import torch
from transformers import (
    EosTokenCriteria,
    GenerationMixin,
    MaxLengthCriteria,
    MaxTimeCriteria,
    PreTrainedModel,
    StopStringCriteria,
)

from tokensampler.hf.decoding import Decoding, Loop, Windows
from tokensampler.hf.drafts import DRAFT_SETTINGS, asks_what_is_forbidden, share_ids, without_stops
from tokensampler.hf.histories import Trail, starts_with
from tokensampler.hf.requests import Requests, end_tokens
from tokensampler.hf.settings import Arguments, id_list, refuse_old_whisper

Criterion: TypeAlias = Callable[..., torch.Tensor]

_REPLACE_A_DEFAULT = (EosTokenCriteria, MaxLengthCriteria, MaxTimeCriteria)


@dataclass(frozen=True)
class Details:
    """About one returned row. `seeds=[seed], stream=stream` replays it alone.

    Attributes:
        seed: the one that it was given, or took.
        finished: whether it ends in an end token, and so was not cut short. With a grammar, the
            text is then a whole one of that grammar.
    """

    seed: int
    stream: int
    finished: bool


class Call:
    """One call of a model's `generate`. The ids of its first step are the prompt.

    Attributes:
        windows: its loops, or None before the first draw.
    """

    def __init__(
        self,
        requests: Requests,
        arguments: Arguments,
        copies: int,
        stops: StopStringCriteria | None,
    ) -> None:
        self._requests, self._arguments = requests, arguments
        self._copies, self._stops = copies, stops
        # transformers asks for the signature of `processor.__call__` at every step. Working it out
        # from a method costs as much as the draw, so this one has it ready.
        ready = functools.partial(Call.__call__, cast(Call, weakref.proxy(self)))
        vars(ready)["__signature__"] = inspect.signature(ready)
        vars(self)["__call__"] = ready
        self._stock = _is_stock(arguments.model)
        self._looks_up = bool(arguments["prompt_lookup_num_tokens"])
        self._drafts = arguments["assistant_model"] is not None or any(
            arguments[name] for name in DRAFT_SETTINGS
        )
        self._drafter: PreTrainedModel | None = None  # the model that is drafting right now
        self._trail: Trail | None = None
        self._fewest = self._take_over_for_grammars() if requests.has_grammar else 0
        self._ends = _known_ends(arguments, self._stock)
        self._clips: list[bool] | None = None
        self.windows: Windows | None = None

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self._drafter is not None:
            if not share_ids(self._drafter, self._arguments.model):
                return scores  # it drafts unaided, and the sampler verifies
            scores = self._decoding_for(input_ids, scores).propose(input_ids, scores)
            return self._vetted(input_ids, scores, scores.argmax(dim=1))
        if self._looks_up and asks_what_is_forbidden(scores):
            return self._vetted(input_ids, scores, input_ids.unique())
        return self._decoding_for(input_ids, scores).choose(input_ids, scores)

    def as_drafter(self, model: PreTrainedModel) -> PreTrainedModel:
        """The model, but with a `generate` that tells this processor that it is drafting."""

        def generate(*args: object, **kwargs: object) -> object:
            self._drafter = model
            try:
                return model.generate(*args, **kwargs)
            finally:
                self._drafter = None

        return with_generate(model, generate)

    def watched(self, criterion: Criterion) -> Criterion:
        """The stopping criterion, made to tell this processor which rows it ends."""
        # transformers knows its own by their type. Drafts are for one row, whose end is the loop's.
        if self._drafts or not self._ends or type(criterion) in _REPLACE_A_DEFAULT:
            return criterion
        return _Watched(criterion, self)

    def grammar_has_ended(self, input_ids: torch.Tensor, scores: object) -> torch.Tensor:
        """A stopping criterion: each grammar has its own end tokens, which the model may lack."""
        if self._drafts:  # transformers 4 also asks about drafts that it then takes back
            ends = end_tokens(self._requests.grammars(1, 1)[0])
            return torch.tensor([int(input_ids[0, -1]) in ends], device=input_ids.device)
        assert self.windows is not None
        decoding = self.windows.decoding
        pairs = zip(input_ids[:, -1].tolist(), decoding.rows, strict=True)
        ended = [token in end_tokens(row.grammar) for token, row in pairs]
        decoding.end(index for index, flag in enumerate(ended) if flag)
        return torch.tensor(ended, device=input_ids.device)

    def follow_windows(self) -> None:
        """Whisper reports each clip's progress before each window, and drops finished ones."""
        refuse_old_whisper()
        users = self._arguments["monitor_progress"]

        def monitor(progress: torch.Tensor) -> None:
            self._clips, self._trail = (progress[:, 0] < progress[:, 1]).tolist(), None
            if users is not None:
                users(progress)

        self._arguments.given["monitor_progress"] = monitor

    def details(self, output: object) -> list[Details]:
        assert self.windows is not None
        last = self.windows.last_tokens()
        if self._drafts and self._stock:  # the last draws may have been past the length allowed
            sequences: torch.Tensor = getattr(output, "sequences", output)
            last = dict(enumerate(sequences[:, -1].tolist()))
        ends = self._ends or self._arguments.ends
        return [
            Details(row.seed, row.stream, last.get(index) in (end_tokens(row.grammar) or ends))
            for index, row in enumerate(self.windows.batch.rows)
        ]

    def _take_over_for_grammars(self) -> int:
        """Gives min_new_tokens. transformers would mask the end even where nothing else is left."""
        arguments, given = self._arguments, self._arguments.given
        if self._drafts:  # there is one row, and only eos_token_id keeps drafts from running on
            own = end_tokens(self._requests.grammars(1, 1)[0])
            if not set(own) <= set(arguments.ends):
                given["eos_token_id"] = [*arguments.ends, *own]
        fewest: int = arguments["min_new_tokens"] or 0
        if fewest:
            given["min_new_tokens"] = None
        return fewest

    def _vetted(self, ids: torch.Tensor, scores: torch.Tensor, tried: torch.Tensor) -> torch.Tensor:
        return scores if self._stops is None else without_stops(self._stops, ids, scores, tried)

    def _decoding_for(self, ids: torch.Tensor, scores: torch.Tensor) -> Decoding:
        if self.windows is None:
            self.windows = Windows(self._requests, self._loop(ids), scores)
        elif self._stock or self._continues(ids):
            return self.windows.decoding
        else:
            self.windows.next(self._loop(ids), scores)
        self._trail = Trail(ids.cpu().numpy().copy())
        return self.windows.decoding

    def _continues(self, input_ids: torch.Tensor) -> bool:
        """A model with a `generate` of its own may run several loops in it."""
        if self._trail is None:
            return False
        ids = input_ids.cpu().numpy().copy()
        if self._drafts:
            return starts_with(ids, self._trail.first)
        continues, self._trail.last = self._trail.is_next_step(ids), ids
        return continues

    def _loop(self, prompt: torch.Tensor) -> Loop:
        arguments = self._arguments
        record = bool(arguments["output_scores"] and arguments["return_dict_in_generate"])
        source = None
        if arguments.has_encoder:
            given = (arguments[name] for name in ("inputs", "input_ids"))
            source = next((each for each in given if each is not None), torch.empty(0))
        return Loop(
            prompt,
            self._mask(prompt),
            self._copies,
            self._drafts,
            record=record,
            argmax_only=self._stock and not (record or self._drafts or arguments["do_sample"]),
            rated=self._clips is not None and arguments["logprob_threshold"] is not None,
            ends=self._ends,
            fewest=self._fewest,
            pad=arguments.pad,
            source=source,
            source_mask=arguments["attention_mask"],
            clips=self._clips,
        )

    def _mask(self, prompt: torch.Tensor) -> torch.Tensor | None:
        """The prompt's attention mask, as transformers has it by now."""
        arguments = self._arguments
        if self._clips is not None:  # Whisper pads the text of earlier windows itself
            return prompt != arguments.pad
        mask = arguments.mask_for(prompt)
        if mask is None:
            return None
        if arguments.has_encoder and mask.shape[1] == prompt.shape[1] - 1:
            mask = torch.cat([torch.ones_like(mask[:, :1]), mask], dim=1)  # for the start token
        elif not self._stock:
            mask = mask[:, : prompt.shape[1]]  # BLIP drops the end of its prompt
        return mask.repeat_interleave(max(len(prompt) // len(mask), 1), dim=0)


class _Watched:
    def __init__(self, criterion: Criterion, call: Call) -> None:
        self._criterion, self._call = criterion, call

    def __call__(self, input_ids: torch.Tensor, scores: object, **kwargs: object) -> torch.Tensor:
        done = self._criterion(input_ids, scores, **kwargs)
        if self._call.windows is not None:
            flags = torch.as_tensor(done).expand(len(input_ids)).tolist()
            self._call.windows.decoding.end(row for row, flag in enumerate(flags) if flag)
        return done

    def __getattr__(self, name: str) -> object:
        return getattr(self._criterion, name)


def with_generate(model: PreTrainedModel, generate: Callable[..., object]) -> PreTrainedModel:
    """A model with the same weights and another `generate`."""
    stand_in = copy.copy(model)
    vars(stand_in)["generate"] = generate  # a compiled model would pass a plain assignment on
    return stand_in


def _is_stock(model: PreTrainedModel) -> bool:
    """Whether it runs transformers' usual loop, once."""
    generate = model.generate
    return (
        inspect.ismethod(generate)
        and generate.__func__ is GenerationMixin.generate
        and type(generate.__self__)._sample is GenerationMixin._sample  # type: ignore[attr-defined]
    )


def _known_ends(arguments: Arguments, stock: bool) -> tuple[int, ...]:
    """The end tokens, or none if the model's own `generate` may have others in mind."""
    for criterion in arguments["stopping_criteria"] or ():
        if type(criterion) is EosTokenCriteria:
            return tuple(id_list(criterion.eos_token_id))
    known = (
        stock or "eos_token_id" in arguments.given or arguments.model_type in ("whisper", "blip")
    )
    return tuple(arguments.ends) if known else ()
