"""`model.generate`, or a pipeline, with the sampler in charge of every token."""

import copy
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from transformers import (
    LogitsProcessorList,
    Pipeline,
    PreTrainedModel,
    StoppingCriteriaList,
    StopStringCriteria,
)

import tokensampler as ts
from tokensampler.hf.call import Call, with_generate
from tokensampler.hf.processor import SamplerLogitsProcessor
from tokensampler.hf.requests import Requests
from tokensampler.hf.settings import SAMPLING_SETTINGS, Arguments, give_way, refuse_ignored
from tokensampler.hf.stateful import for_request
from tokensampler.typing import Key

# Inputs whose first axis is the prompts in every model, and arguments that are no model's input.
_BY_PROMPT = {
    *("inputs", "input_ids", "inputs_embeds", "attention_mask", "token_type_ids"),
    *("decoder_input_ids", "decoder_attention_mask"),
}
_LOOP_ARGUMENTS = {"logits_processor", "stopping_criteria", "streamer", "tokenizer", "synced_gpus"}


def generate(
    model: PreTrainedModel | Pipeline,
    sampler: ts.Sampler | Sequence[ts.Sampler],
    inputs: object = None,
    *,
    seeds: Key | None = None,
    **kwargs: Any,
) -> Any:
    """What `model.generate(inputs, **kwargs)` returns, with the tokens that the sampler draws.

    The sampler takes the place of the model's default temperature, top-k and so on. Passing one
    of those here, or beams, a watermark or continuous batching, raises ValueError. With
    `output_scores`, the scores are the log-probabilities of the distribution sampled.

    Args:
        model: a transformers model, or a pipeline, which is called as `model(inputs, **kwargs)`.
        sampler: one for all prompts, or a list with one for each.
        seeds: one for each prompt, in place of the sampler's seed. A prompt then gets the tokens
            that it would get alone.
    """
    requests = Requests(sampler, seeds)
    if isinstance(model, Pipeline):
        return _run_pipeline(model, requests, inputs, kwargs)
    if not hasattr(model, "generate") or not hasattr(model, "generation_config"):
        raise TypeError(
            "model must be a transformers model that can generate, or a pipeline, "
            f"but is a {type(model).__name__}"
        )
    if isinstance(inputs, Mapping):  # what a tokenizer returns
        kwargs = {**inputs, **kwargs}
        inputs = None
    for ids in inputs, kwargs.get("input_ids"):
        if isinstance(ids, str | list):
            raise TypeError(
                "a model's inputs must be tensors, as from tokenizer(text, return_tensors='pt'), "
                f"but are {ids!r:.60}"
            )
    refuse_ignored(Arguments(model, kwargs).given, requests.samplers)
    return _run_model(model, requests, inputs, **kwargs)


def _run_model(
    model: PreTrainedModel, requests: Requests, /, inputs: object = None, **kwargs: object
) -> object:
    arguments = Arguments(model, kwargs)
    given = arguments.given
    give_way(arguments, requests.samplers)
    if inputs is not None:
        given["inputs"] = inputs
    copies, stops = _copies(arguments["num_return_sequences"]), _stop_strings(arguments)
    if copies > 1:
        _repeat_prompts(arguments, copies)

    call = Call(requests, arguments, copies, stops)
    others = [for_request(each) for each in given.get("logits_processor") or ()]
    if any(isinstance(each, SamplerLogitsProcessor) for each in others):
        raise ValueError("logits_processor must hold no SamplerLogitsProcessor: generate adds one")
    given["logits_processor"] = LogitsProcessorList([*others, call])
    if given.get("assistant_model") is not None:
        given["assistant_model"] = call.as_drafter(given["assistant_model"])
    run = model.generate
    if arguments["assistant_early_exit"] and inspect.ismethod(run):  # it is its own assistant
        run = functools.partial(run.__func__, call.as_drafter(run.__self__))

    output = run(**given)
    if call.decoding is None:
        raise ValueError(f"{type(model).__name__}.generate never called the sampler")
    requests.prompts_done += len(call.decoding.loop.prompt) // copies
    if call.decoding.loop.record and getattr(output, "scores", None):
        output.scores = tuple(call.decoding.logprobs[i] for i in range(len(output.scores)))
    given.clear()  # it and the processor refer to each other, and would keep the inputs alive
    return output


def _copies(setting: object) -> int:
    problem = f"num_return_sequences must be a whole number, 1 or more, but is {setting!r}"
    if setting is None:
        return 1
    if isinstance(setting, bool) or not isinstance(setting, int | float | np.integer):
        raise TypeError(problem)
    if setting < 1 or setting % 1:
        raise ValueError(problem)
    return int(setting)


def _stop_strings(arguments: Arguments) -> StopStringCriteria | None:
    """Turn the setting into a criterion, since an assistant model inherits it and then fails."""
    if not arguments["stop_strings"] or arguments["tokenizer"] is None:
        return None
    if arguments["assistant_tokenizer"] is not None:
        raise ValueError(
            "stop_strings cannot be combined with assistant_tokenizer: drafts would run past them"
        )
    stops = StopStringCriteria(arguments["tokenizer"], arguments["stop_strings"])
    criteria = StoppingCriteriaList([*(arguments["stopping_criteria"] or ()), stops])
    arguments.given.update(stop_strings=None, stopping_criteria=criteria)
    return stops


def _repeat_prompts(arguments: Arguments, copies: int) -> None:
    """transformers repeats them only under do_sample, which costs a softmax and a draw a step."""
    given, config = arguments.given, arguments.model.generation_config
    names = {name for name, value in given.items() if value is not None}
    inputs = {name for name in names - _LOOP_ARGUMENTS if not hasattr(config, name)}
    if inputs and inputs <= _BY_PROMPT:
        given.update({name: given[name].repeat_interleave(copies, dim=0) for name in inputs})
        given["num_return_sequences"] = 1
    else:  # only the model knows how to repeat images and the like
        given.update(dict.fromkeys(SAMPLING_SETTINGS), do_sample=True)


def _run_pipeline(
    pipeline: Pipeline, requests: Requests, inputs: object, kwargs: dict[str, Any]
) -> object:
    model = pipeline.model
    # What the user asked for is checked here; the pipeline's own defaults give way in _run_model.
    from_making = getattr(pipeline, "_generate_kwargs", {})
    asked = {**from_making, **kwargs, **(kwargs.get("generate_kwargs") or {})}
    refuse_ignored(Arguments(model, asked).given, requests.samplers)

    requests.in_batches = True
    stand_in = copy.copy(pipeline)
    stand_in.model = with_generate(model, functools.partial(_run_model, model, requests))
    output = stand_in(inputs, **kwargs)
    if isinstance(output, list | dict):  # else it is lazy, and nothing has run yet
        if not requests.prompts_done:
            raise ValueError(f"model must be a pipeline that generates, but is {pipeline.task!r}")
        requests.check_all_used()
    return output
