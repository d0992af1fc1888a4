"""How `hf.generate` learns about the call that it makes: from its arguments, and no frame."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import TypeAlias, cast

import numpy as np
import torch
from transformers import (
    EosTokenCriteria,
    GenerationMixin,
    LogitsProcessorList,
    MaxLengthCriteria,
    MaxTimeCriteria,
    PreTrainedModel,
    StoppingCriteriaList,
    StopStringCriteria,
)

from tokensampler.hf.call import Details, GenerateCall, check_tensors
from tokensampler.hf.decoding import LoopFacts
from tokensampler.hf.drafts import DRAFT_SETTINGS
from tokensampler.hf.histories import Histories, Trail, starts_with
from tokensampler.hf.requests import Requests, end_tokens
from tokensampler.hf.settings import GenerateKeywords, id_list, refuse_old_whisper
from tokensampler.hf.stateful import for_request

Criterion: TypeAlias = Callable[..., torch.Tensor]

_REPLACE_A_DEFAULT = (EosTokenCriteria, MaxLengthCriteria, MaxTimeCriteria)


class WatchedCall(GenerateCall):
    """The logits processor that `hf.generate` adds. A loop's prompt is the ids it first shows."""

    def __init__(
        self,
        requests: Requests,
        arguments: GenerateKeywords,
        copies: int,
        stops: StopStringCriteria | None,
    ) -> None:
        looks_up = bool(arguments["prompt_lookup_num_tokens"])
        super().__init__(requests, arguments.model, looks_up, stops)
        self._arguments, self._copies, self._stock = arguments, copies, _is_stock(arguments.model)
        self._drafts = arguments["assistant_model"] is not None or any(
            arguments[name] for name in DRAFT_SETTINGS
        )
        self._fewest = self._take_over_for_grammars() if requests.has_grammar else 0
        self._ends = _known_ends(arguments, self._stock)
        self._trail: Trail | None = None
        self._clips: list[bool] | None = None
        # transformers asks for the signature of `processor.__call__` at every step. Working that
        # out for a method costs as much as the draw, so this equal callable has it ready.
        ready = functools.partial(WatchedCall.__call__, cast(WatchedCall, weakref.proxy(self)))
        vars(ready)["__signature__"] = inspect.signature(ready)
        vars(self)["__call__"] = ready

    def hand_over(self) -> Callable[..., object]:
        """Make the arguments lead to this processor, and give the `generate` to call with them."""
        arguments, given = self._arguments, self._arguments.given
        run = arguments.model.generate
        others = map(for_request, given.get("logits_processor") or ())
        given["logits_processor"] = LogitsProcessorList([*others, self])
        criteria = [self._watched(each) for each in given.get("stopping_criteria") or ()]
        if self._requests.has_grammar:
            criteria.append(self._grammar_has_ended)
        if criteria:
            given["stopping_criteria"] = StoppingCriteriaList(criteria)
        if given.get("assistant_model") is not None:
            given["assistant_model"] = self._as_drafter(given["assistant_model"])
        if arguments.model_type == "whisper" and arguments.has_encoder:
            refuse_old_whisper()
            given["monitor_progress"] = functools.partial(self._see, arguments["monitor_progress"])
            if arguments["logprob_threshold"] is not None:
                # Whisper's threshold needs a number for the temperature, and 0 means greedy.
                given["temperature"] = 0.0
        if arguments["assistant_early_exit"] and inspect.ismethod(run):  # it is its own assistant
            return functools.partial(run.__func__, self._as_drafter(run.__self__))
        generate: Callable[..., object] = run
        return generate

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self.decoding is None or not self._stock:  # the usual loop's shapes do not change
            check_tensors(input_ids, scores)
        return self.process(input_ids, scores, self._loop_of)

    def _loop_of(self, input_ids: torch.Tensor) -> LoopFacts:
        """A model with a `generate` of its own may run several loops in it."""
        if self.decoding and self._stock:
            return self.decoding.loop
        trail, ids = self._trail, input_ids.cpu().numpy().copy()
        if self.decoding and trail and self._continues(trail, ids):
            trail.last = ids
            return self.decoding.loop
        self._trail, arguments, source = Trail(ids), self._arguments, None
        if arguments.has_encoder:
            given = (arguments[name] for name in ("inputs", "input_ids"))
            source = next((each for each in given if each is not None), torch.empty(0))
        record = bool(arguments["output_scores"] and arguments["return_dict_in_generate"])
        return LoopFacts(
            input_ids.clone(),  # an object of its own, in case two loops start from one tensor
            self._mask(input_ids),
            self._copies,
            self._drafts,
            record=record,
            usual=self._stock and not (record or self._drafts or _adds_its_own(arguments.model)),
            rated=self._clips is not None and arguments["logprob_threshold"] is not None,
            ends=self._ends,
            fewest=self._fewest,
            pad=arguments.pad,
            source=source,
            source_mask=arguments["attention_mask"],
            clips=self._clips,
        )

    def _continues(self, trail: Trail, ids: Histories) -> bool:
        return starts_with(ids, trail.first) if self._drafts else trail.is_next_step(ids)

    def details(self, output: object) -> list[Details]:
        details, asked, length = [], self._requests.reports, self._written(output)
        for row, each in enumerate(self.samples):
            runs = self._runs.get(row, [])
            drawn = [token for _, tokens in runs for token in tokens[:length]]
            looped = tuple(phase for generation, _ in runs for phase in generation.looped)
            ends = end_tokens(each.grammar) or self._ends or self._arguments.ends
            finished = bool(drawn) and drawn[-1].id in ends
            logprobs = np.array([x.logprob for x in drawn], "f4") if "logprobs" in asked else None
            kept = [x.kept for x in drawn if x.kept is not None] if "kept" in asked else None
            details.append(Details(each.seed, each.stream, finished, looped, logprobs, kept))
        return details

    def _written(self, output: object) -> int | None:
        """How many tokens the loop kept, if its output tells. It may have drawn past its length."""
        assert self.decoding is not None
        ids, prompt = getattr(output, "sequences", output), self.decoding.loop.prompt
        if self._loops > 1 or not isinstance(ids, torch.Tensor) or ids.ndim != 2:
            return None
        start = self.decoding.start
        return ids.shape[1] - start if ids[:, :start].tolist() == prompt.tolist() else None

    def _as_drafter(self, model: PreTrainedModel) -> PreTrainedModel:
        """The model, but with a `generate` that tells this processor that it is drafting."""

        def generate(*args: object, **kwargs: object) -> object:
            self.drafter = model
            try:
                return model.generate(*args, **kwargs)
            finally:
                self.drafter = None

        return with_generate(model, generate)

    def _watched(self, criterion: Criterion) -> Criterion:
        """The stopping criterion, made to tell this processor which rows it ends."""
        # transformers replaces a default criterion with one of the same type, which a wrapper would
        # hide. A loop with drafts has one row and stops with it, so it needs no watching.
        if self._drafts or not self._ends or type(criterion) in _REPLACE_A_DEFAULT:
            return criterion
        return _Watched(criterion, self)

    def _grammar_has_ended(self, input_ids: torch.Tensor, scores: object) -> torch.Tensor:
        """A stopping criterion: each grammar has its own end tokens, which the model may lack."""
        if self._drafts:  # transformers 4 also asks about drafts that it then takes back
            ends = end_tokens(self._requests.each("grammar", 1, 1)[0])
            return torch.tensor([int(input_ids[0, -1]) in ends], device=input_ids.device)
        assert self.decoding is not None
        pairs = zip(input_ids[:, -1].tolist(), self.decoding.samples, strict=True)
        ended = [token in end_tokens(each.grammar) for token, each in pairs]
        self.decoding.end(row for row, flag in enumerate(ended) if flag)
        return torch.tensor(ended, device=input_ids.device)

    def _see(self, users: Callable[[torch.Tensor], object] | None, progress: torch.Tensor) -> None:
        """Whisper reports each clip's progress before each window, and drops finished ones."""
        self._clips, self._trail = (progress[:, 0] < progress[:, 1]).tolist(), None
        if users is not None:
            users(progress)

    def _take_over_for_grammars(self) -> int:
        """Take min_new_tokens from transformers, and return it.

        transformers would mask the end token even where a grammar allows nothing else.
        """
        arguments, given = self._arguments, self._arguments.given
        if self._drafts:  # there is one row, and only eos_token_id keeps drafts from running on
            own = end_tokens(self._requests.each("grammar", 1, 1)[0])
            if not set(own) <= set(arguments.ends):
                given["eos_token_id"] = [*arguments.ends, *own]
        fewest: int = arguments["min_new_tokens"] or 0
        if fewest:
            given["min_new_tokens"] = None
        return fewest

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
    def __init__(self, criterion: Criterion, call: GenerateCall) -> None:
        self._criterion, self._call = criterion, call

    def __call__(self, input_ids: torch.Tensor, scores: object, **kwargs: object) -> torch.Tensor:
        done = self._criterion(input_ids, scores, **kwargs)
        if self._call.decoding is not None:
            flags = torch.as_tensor(done).expand(len(input_ids)).tolist()
            self._call.decoding.end(row for row, flag in enumerate(flags) if flag)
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


def _adds_its_own(model: PreTrainedModel) -> bool:
    """Whether it may have processors after ours, or stopping criteria that are not watched."""
    names = "_get_logits_processor", "_get_stopping_criteria"
    return any(getattr(type(model), x, None) is not getattr(GenerationMixin, x) for x in names)


def _known_ends(arguments: GenerateKeywords, stock: bool) -> tuple[int, ...]:
    """The end tokens, or none if the model's own `generate` may have others in mind."""
    for criterion in arguments["stopping_criteria"] or ():
        if type(criterion) is EosTokenCriteria:
            return tuple(id_list(criterion.eos_token_id))
    known = (
        stock or "eos_token_id" in arguments.given or arguments.model_type in ("whisper", "blip")
    )
    return tuple(arguments.ends) if known else ()
