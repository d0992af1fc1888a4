"""All that the adapter knows of TRL beyond its documented interface."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np
import torch
import trl
from numpy.typing import NDArray
from transformers import GenerationConfig, PreTrainedModel
from trl import GRPOTrainer, RLOOTrainer

from tokensampler.caller import warn

Trainer: TypeAlias = GRPOTrainer | RLOOTrainer
Kept: TypeAlias = list[list[NDArray[np.int64]]]  # the ids left at each token of each completion
Generate: TypeAlias = Callable[..., tuple[torch.Tensor, Kept | None]]

TESTED = "1.20"

_ROLLOUT = "_generate_single_turn"  # GRPO's gives (ids, log-probabilities, kept ids)
_SCORING, _KEPT = "_get_per_token_logps_and_entropies", "sampling_mask"
# Each of these, when it is set, has something other than `model.generate` write the rollouts.
_BYPASSES = ("use_vllm", "use_transformers_continuous_batching", "rollout_func")


def check(trainer: Trainer) -> None:
    """Raise unless the trainer's rollouts can go through a sampler."""
    if not isinstance(trainer, GRPOTrainer | RLOOTrainer):
        raise TypeError(
            f"trainer must be TRL's GRPOTrainer or RLOOTrainer, but is a {type(trainer).__name__}"
        )
    if trl.__version__.split(".")[:2] != TESTED.split("."):
        warn(f"attach relies on private names of TRL {TESTED}, and {trl.__version__} is untested")
    for name in _BYPASSES:
        if getattr(trainer, name, None):
            raise ValueError(f"with {name}, TRL would never call the sampler: turn {name} off")
    for name in _ROLLOUT, "generation_config", "temperature":
        if not hasattr(trainer, name):
            raise _moved(f"its {type(trainer).__name__} has no {name}")
    scoring = getattr(trainer, _SCORING, lambda: None)
    if scores_under_kept(trainer) and _KEPT not in inspect.signature(scoring).parameters:
        raise _moved(f"this trainer has no {_SCORING} that takes {_KEPT}")


def scores_under_kept(trainer: Trainer) -> bool:
    return isinstance(trainer, GRPOTrainer)


def generation_config(trainer: Trainer) -> GenerationConfig:
    """What the trainer passes to `generate`."""
    return trainer.generation_config


def scoring_temperature(trainer: Trainer) -> float:
    """The update's temperature, which TRL builds into the model's head with the trainer."""
    return float(trainer.temperature)


def route_rollouts(trainer: Trainer, generate: Generate) -> None:
    """Have `generate(model, **inputs)` write the rollouts in place of `model.generate(**inputs)`.

    TRL still pads the prompts, gathers sharded weights and cuts each completion at its end.
    """
    stock = inspect.unwrap(getattr(trainer, _ROLLOUT), stop=lambda f: not hasattr(f, "is_routed"))

    def rollout(*args: object, **kwargs: object) -> object:
        model = trainer.accelerator.unwrap_model(trainer.model_wrapped)
        calls: list[Kept | None] = []

        def through_sampler(**inputs: object) -> torch.Tensor:
            with _with_generate(model, own):
                sequences, kept = generate(model, **inputs)
            calls.append(kept)
            return sequences

        own = model.generate
        with _with_generate(model, through_sampler):
            result = stock(*args, **kwargs)
        if len(calls) != 1:
            raise _moved(f"{_ROLLOUT} called the model's generate {len(calls)} times, and not once")
        if calls[0] is None:
            return result
        if not isinstance(result, tuple) or len(result) != 3:
            raise _moved(f"{_ROLLOUT} does not return ids, log-probabilities and {_KEPT}")
        completions, logprobs, _ = result
        return completions, logprobs, list(map(_for_each_token, calls[0], completions))

    vars(rollout).update(__wrapped__=stock, is_routed=True)  # so that a second attach replaces it
    setattr(trainer, _ROLLOUT, rollout)


def _for_each_token(sets: list[NDArray[np.int64]], ids: list[int]) -> list[NDArray[np.int64]]:
    """TRL ends a completion at its own end tokens. If `generate` was given others, the completion
    can go on into the padding, which was certain and so is a set of its own."""
    return sets[: len(ids)] + [np.array([token], np.int64) for token in ids[len(sets) :]]


@contextlib.contextmanager
def _with_generate(model: PreTrainedModel, generate: Callable[..., object]) -> Iterator[None]:
    attributes = vars(model)  # a compiled model would pass a plain assignment on
    earlier = attributes.get("generate")
    attributes["generate"] = generate
    try:
        yield
    finally:
        del attributes["generate"]
        if earlier is not None:
            attributes["generate"] = earlier


def _moved(problem: str) -> RuntimeError:
    return RuntimeError(
        f"attach cannot follow TRL {trl.__version__}: {problem}. It is written for the trainers of "
        f"TRL {TESTED}, with none of their private methods replaced"
    )
