"""`model.generate`, or a pipeline, with the sampler in charge of every token."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from transformers import Pipeline, PreTrainedModel, StoppingCriteriaList, StopStringCriteria

import tokensampler as ts
from tokensampler.hf.call import Details
from tokensampler.hf.drafts import LOOKUP_ASKS
from tokensampler.hf.edits import applied_unseen, warn_of_unseen
from tokensampler.hf.inputs import append_generated, name_of_ids, repeat_prompts
from tokensampler.hf.processor import SamplerLogitsProcessor
from tokensampler.hf.requests import Requests
from tokensampler.hf.settings import GenerateKeywords, give_way, refuse_ignored, refuse_own_loop
from tokensampler.hf.watched import WatchedCall, with_generate
from tokensampler.typing import Constraint, Ids, Key


def generate(
    model: PreTrainedModel | Pipeline,
    sampler: ts.Sampler | Sequence[ts.Sampler],
    inputs: object = None,
    *,
    seeds: Key | None = None,
    stream: Key | None = None,
    generated: Ids | None = None,
    by_prompt: bool = False,
    grammar: Constraint | Sequence[Constraint | None] | None = None,
    return_details: bool = False,
    return_logprobs: bool = False,
    return_kept: bool = False,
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
        stream: the first row's stream, or one for each prompt or each row.
        generated: to resume a run, the ids that it wrote after each prompt. They are appended.
        by_prompt: take each row's random words from the seed, its prompt's ids and how often the
            sampler has seen that prompt, so that neither the batch nor the order matters.
        grammar: one for all prompts, or a list with one or None for each.
        return_details: return `(output, details)`, with a `Details` for each returned row.
        return_logprobs, return_kept: the same, with the details' `logprobs` or `kept` filled in.
    """
    if "seed" in kwargs:
        raise TypeError("generate takes seeds=, with one for each prompt, and no seed=")
    requests = Requests(sampler, seeds, stream, generated, by_prompt, grammar)
    asked = {"details": return_details, "logprobs": return_logprobs, "kept": return_kept}
    for name, value in asked.items():
        if not isinstance(value, bool):
            raise TypeError(f"return_{name} must be True or False, but is {value!r}")
    requests.reports = {name for name, value in asked.items() if value}
    details: list[Details] = []
    if isinstance(model, Pipeline):
        output = _run_pipeline(model, requests, details, inputs, kwargs)
    else:
        inputs, kwargs = _checked_inputs(model, inputs, kwargs)
        refuse_ignored(GenerateKeywords(model, kwargs).given, requests.samplers)
        output = _run_model(model, requests, details, inputs, **kwargs)
    return (output, details) if requests.reports else output


def _checked_inputs(
    model: PreTrainedModel, inputs: object, kwargs: dict[str, object]
) -> tuple[object, dict[str, object]]:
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
    return inputs, kwargs


def _run_model(
    model: PreTrainedModel,
    requests: Requests,
    details: list[Details],
    /,
    inputs: object = None,
    **kwargs: object,
) -> object:
    refuse_own_loop(model)
    arguments = GenerateKeywords(model, kwargs)
    given = arguments.given
    if any(
        isinstance(each, SamplerLogitsProcessor) for each in arguments["logits_processor"] or ()
    ):
        raise ValueError("logits_processor must hold no SamplerLogitsProcessor: generate adds one")
    give_way(arguments, requests.samplers)
    requests.across_ranks = _across_ranks(model)
    unseen = {name for each in requests.samplers for name in applied_unseen(model, each)}
    if (unseen := unseen - given.keys()) and not requests.prompts_done:
        warn_of_unseen(model.generation_config, sorted(unseen))
    if inputs is not None:
        given["inputs"] = inputs
    copies, stops = _copies(arguments["num_return_sequences"]), _stop_strings(arguments)
    repeated = copies if copies > 1 and repeat_prompts(arguments, copies) else 1
    if requests.resumes:
        rows = len(given[name_of_ids(arguments)])
        append_generated(arguments, requests.each("generated", rows, repeated))

    call = WatchedCall(requests, arguments, copies, stops)
    output = _with_inputs(call.hand_over(), given)
    if call.decoding is None:
        raise ValueError(f"{type(model).__name__}.generate never called the sampler")
    if requests.reports:
        details += call.details(output)
    requests.prompts_done += len(call.samples) // copies
    if call.decoding.loop.record and getattr(output, "scores", None):
        output.scores = tuple(call.decoding.scores[i] for i in range(len(output.scores)))
    # `given` and the processor refer to each other, and that cycle would keep the inputs alive.
    given.clear()
    return output


def _across_ranks(model: PreTrainedModel) -> torch.Tensor | None:
    """Under tensor parallelism each rank draws by itself, so all must take one seed. This gives a
    DTensor on those ranks, for which `fresh_seed` does that."""
    if (getattr(model, "_tp_size", None) or 1) == 1:
        return None
    from torch.distributed.tensor import DTensor

    mesh = model._device_mesh
    mesh = mesh["tp"] if mesh.ndim > 1 else mesh
    return DTensor.from_local(torch.empty(0, device=mesh.device_type), mesh)


def _with_inputs(generate: Callable[..., Any], given: Mapping[str, object]) -> Any:
    """The inputs go first, since a model's own `generate` has its own name for them."""
    parameters = inspect.signature(generate).parameters.values()
    if "inputs" not in given or all(each.kind >= each.KEYWORD_ONLY for each in parameters):
        return generate(**given)
    return generate(given["inputs"], **{k: v for k, v in given.items() if k != "inputs"})


def _copies(setting: object) -> int:
    problem = f"num_return_sequences must be a whole number, 1 or more, but is {setting!r}"
    if setting is None:
        return 1
    if isinstance(setting, bool) or not isinstance(setting, int | float | np.integer):
        raise TypeError(problem)
    if setting < 1 or setting % 1:
        raise ValueError(problem)
    return int(setting)


def _stop_strings(arguments: GenerateKeywords) -> StopStringCriteria | None:
    """Turn the setting into a criterion, since an assistant model inherits it and then fails."""
    if not arguments["stop_strings"] or arguments["tokenizer"] is None:
        return None
    if arguments["assistant_tokenizer"] is not None:
        raise ValueError(
            "stop_strings cannot be combined with assistant_tokenizer: drafts would run past them"
        )
    if arguments["prompt_lookup_num_tokens"] and not LOOKUP_ASKS:
        raise ValueError(
            "stop_strings with prompt_lookup_num_tokens needs transformers 5: in this version, "
            "drafts would run past them"
        )
    stops = StopStringCriteria(arguments["tokenizer"], arguments["stop_strings"])
    criteria = StoppingCriteriaList([*(arguments["stopping_criteria"] or ()), stops])
    arguments.given.update(stop_strings=None, stopping_criteria=criteria)
    return stops


def _run_pipeline(
    pipeline: Pipeline,
    requests: Requests,
    details: list[Details],
    inputs: object,
    kwargs: dict[str, Any],
) -> object:
    model = pipeline.model
    # What the user asked for is checked here; the pipeline's own defaults give way in _run_model.
    from_making = getattr(pipeline, "_generate_kwargs", None)
    if from_making is None:  # as in transformers 4
        from_making = pipeline._forward_params
    asked = {**from_making, **kwargs, **(kwargs.get("generate_kwargs") or {})}
    refuse_ignored(GenerateKeywords(model, asked).given, requests.samplers)

    requests.in_batches = True
    stand_in = copy.copy(pipeline)
    stand_in.model = with_generate(model, functools.partial(_run_model, model, requests, details))
    output = stand_in(inputs, **kwargs)
    if isinstance(output, list | dict):  # else it is lazy, and nothing has run yet
        if not requests.prompts_done:
            raise ValueError(f"model must be a pipeline that generates, but is {pipeline.task!r}")
        requests.check_all_used()
    return output
