"""`model.generate`, or a pipeline, with the sampler in charge of every token."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessorList, Pipeline, StoppingCriteriaList, StopStringCriteria

from tokensampler.backends.request import key_part
from tokensampler.hf.caller import Caller
from tokensampler.hf.processor import SamplerLogitsProcessor, keys_for_rows
from tokensampler.hf.settings import OTHER_STRATEGIES, applied_twice, flatten, refuse_ignored
from tokensampler.hf.steps import Steps
from tokensampler.presets.generation_config import SAMPLING_SETTINGS
from tokensampler.sampler import Sampler
from tokensampler.sequence import SequenceSampler, for_request
from tokensampler.stages.settings import COUNT

# Inputs whose first axis is the prompts in every model, and arguments that are no model's input.
_BY_PROMPT = {
    *("inputs", "input_ids", "inputs_embeds", "attention_mask", "token_type_ids"),
    *("decoder_input_ids", "decoder_attention_mask"),
}
_LOOP_ARGUMENTS = {"logits_processor", "stopping_criteria", "streamer", "tokenizer", "synced_gpus"}


def generate(
    model: Any, sampler: Sampler, inputs: Any = None, *, seeds: Any = None, **kwargs: Any
) -> Any:
    """What `model.generate(inputs, **kwargs)` returns, with the tokens that the sampler draws.

    The sampler takes the place of the model's default temperature, top-k and so on. Passing one
    of those here, or beams, a watermark or continuous batching, raises ValueError. With
    `output_scores`, the scores are the log-probabilities of the distribution sampled.

    Args:
        model: a transformers model, or a pipeline, which is called as `model(inputs, **kwargs)`.
        seeds: one for each prompt, in place of the sampler's seed. A prompt then gets the tokens
            that it would get alone.
    """
    processor = _Processor(sampler, seeds)
    if isinstance(model, Pipeline):
        return _run_pipeline(model, processor, inputs, kwargs)
    if not hasattr(model, "generate") or not hasattr(model, "generation_config"):
        raise TypeError(
            "model must be a transformers model that can generate, or a pipeline, "
            f"but is a {type(model).__name__}"
        )
    if isinstance(inputs, Mapping):  # what a tokenizer returns
        inputs, kwargs = None, {**inputs, **kwargs}
    for ids in inputs, kwargs.get("input_ids"):
        if isinstance(ids, str | list):
            raise TypeError(
                "a model's inputs must be tensors, as from tokenizer(text, return_tensors='pt'), "
                f"but are {ids!r:.60}"
            )
    refuse_ignored(flatten(kwargs, model), sampler)
    return _run_model(model, processor, inputs, kwargs)


class _Processor(SamplerLogitsProcessor):
    """Serves one `hf.generate`, which is several `model.generate` calls in a pipeline."""

    def __init__(self, sampler: Sampler, seeds: Any) -> None:
        super().__init__(sampler)
        try:
            self.seeds = sampler.seed if seeds is None else key_part("seed", seeds).tolist()
        except (TypeError, ValueError) as error:
            raise type(error)(f"seeds: {error}") from None
        self.in_batches = False  # whether `seeds` are handed out over several calls
        self.copies, self.record = 1, False
        self.prompts_done = self.prompts_now = 0
        self.steps: Steps | None = None
        self.stops: Any = None

    def _begin(self, prompt: Any, caller: Caller | None) -> Steps:
        seeds, done = self.seeds, self.prompts_done
        self.prompts_now = len(prompt) // self.copies
        if self.in_batches and np.ndim(seeds):
            if done + self.prompts_now > len(seeds):
                raise ValueError(f"seeds must have one for each prompt, but has only {len(seeds)}")
            seeds = seeds[done : done + self.prompts_now]
        seed, stream = keys_for_rows(seeds, len(prompt), self.copies, done * self.copies)
        run = SequenceSampler(self._sampler, seed=seed, stream=stream)
        self.steps = Steps(run, prompt, caller and caller.mask, self.copies, self.record)
        return self.steps

    def _vet_draft(self, input_ids: Any, scores: Any, candidates: Any) -> Any:
        """transformers looks for a stop string only at the end of each round of accepted drafts.
        If no draft may complete one, the model has to, and that ends the round."""
        if self.stops is None:
            return scores
        recent = input_ids[:, -self.stops.maximum_token_len :].expand(len(candidates), -1)
        completes = self.stops(torch.cat([recent, candidates[:, None]], dim=1), None)
        return scores.index_fill(1, candidates[completes], -torch.inf)


def _run_model(model: Any, processor: _Processor, inputs: Any, kwargs: dict[str, Any]) -> Any:
    kwargs, own = flatten(kwargs, model), model.generation_config

    def setting(name: str) -> Any:
        return kwargs.get(name, getattr(own, name, None))

    for name in applied_twice(own, processor._sampler):
        kwargs.setdefault(name, None)
    for name, off in {**dict.fromkeys(SAMPLING_SETTINGS), **OTHER_STRATEGIES}.items():
        if setting(name) not in (None, off):
            kwargs[name] = off
    kwargs["do_sample"] = False
    others = [for_request(each) for each in kwargs.get("logits_processor") or ()]
    if any(isinstance(each, SamplerLogitsProcessor) for each in others):
        raise ValueError("logits_processor must hold no SamplerLogitsProcessor: generate adds one")
    kwargs["logits_processor"] = LogitsProcessorList([*others, processor])
    if inputs is not None:
        kwargs["inputs"] = inputs

    copies = setting("num_return_sequences")
    processor.copies = 1 if copies is None else COUNT.check("num_return_sequences", copies)
    processor.record = bool(setting("output_scores") and setting("return_dict_in_generate"))
    processor.steps = processor.stops = None
    if (stop_strings := setting("stop_strings")) and kwargs.get("tokenizer") is not None:
        processor.stops = _stop_at(stop_strings, kwargs)
    if processor.copies > 1:
        _repeat_prompts(kwargs, processor.copies, own)
    output = model.generate(**kwargs)
    if processor.steps is None:
        raise ValueError(f"{type(model).__name__}.generate never called the sampler")
    processor.prompts_done += processor.prompts_now
    if processor.record and getattr(output, "scores", None):
        output.scores = tuple(processor.steps.logprobs[i] for i in range(len(output.scores)))
    return output


def _stop_at(stop_strings: Any, kwargs: dict[str, Any]) -> Any:
    """Turn the setting into a criterion, since an assistant model inherits it and then fails."""
    if kwargs.get("assistant_tokenizer") is not None:
        raise ValueError(
            "stop_strings cannot be combined with assistant_tokenizer: drafts would run past them"
        )
    stops = StopStringCriteria(kwargs["tokenizer"], stop_strings)
    others = kwargs.get("stopping_criteria") or ()
    kwargs.update(stop_strings=None, stopping_criteria=StoppingCriteriaList([*others, stops]))
    return stops


def _repeat_prompts(kwargs: dict[str, Any], copies: int, config: Any) -> None:
    """transformers repeats them only under do_sample, which costs a softmax and a draw a step."""
    given = {name for name, value in kwargs.items() if value is not None}
    inputs = {name for name in given - _LOOP_ARGUMENTS if not hasattr(config, name)}
    if inputs and inputs <= _BY_PROMPT:
        kwargs.update({name: kwargs[name].repeat_interleave(copies, dim=0) for name in inputs})
        kwargs["num_return_sequences"] = 1
    else:  # only the model knows how to repeat images and the like
        kwargs.update(dict.fromkeys(SAMPLING_SETTINGS), do_sample=True)


def _run_pipeline(pipeline: Any, processor: _Processor, inputs: Any, kwargs: dict[str, Any]) -> Any:
    model = pipeline.model
    # What the user asked for is checked here; the pipeline's own defaults give way in _run_model.
    from_making = getattr(pipeline, "_generate_kwargs", {})
    asked = {**from_making, **kwargs, **(kwargs.get("generate_kwargs") or {})}
    refuse_ignored(flatten(asked, model), processor._sampler)

    processor.in_batches = True
    stand_in = copy.copy(pipeline)
    stand_in.model = copy.copy(model)  # with the same weights
    stand_in.model.generate = lambda inputs=None, **kw: _run_model(model, processor, inputs, kw)
    output = stand_in(inputs, **kwargs)
    if isinstance(output, list | dict):  # else it is lazy, and nothing has run yet
        if not processor.prompts_done:
            raise ValueError(f"model must be a pipeline that generates, but is {pipeline.task!r}")
        if np.ndim(processor.seeds) and len(processor.seeds) != processor.prompts_done:
            raise ValueError(
                f"seeds must have one for each of the {processor.prompts_done} prompts, "
                f"but has {len(processor.seeds)}"
            )
    return output
