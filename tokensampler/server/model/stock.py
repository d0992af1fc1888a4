"""All that is taken from the module of mlx-lm's own server, and the check that it is as expected.

One thing here is private to mlx-lm: `ResponseGenerator._tokenize`, which applies chat templates.
"""

import argparse
import importlib.util
import inspect
import itertools
import operator
import types
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
from mlx_lm import server, utils
from mlx_lm.tokenizer_utils import TokenizerWrapper

SUPPORTED = "0.32.2"

# Each function that is called, with its parameters.
_SIGNATURES = {
    "ResponseGenerator._tokenize": "self tokenizer request args",
    "get_system_fingerprint": "",
    "CompletionRequest": "request_type prompt messages tools role_mapping",
    "ModelProvider": "cli_args",
    "ModelProvider.load": "self model_path adapter_path draft_model_path",
}


class Provider(Protocol):
    """mlx-lm's ModelProvider, which holds one model at a time."""

    model: Any
    draft_model: Any
    tokenizer: TokenizerWrapper
    processor: object
    is_batchable: bool

    def load(self, model: str, adapter: str | None, draft: str | None, /) -> object: ...
    def reset(self) -> None: ...


class Images(Protocol):
    pixel_values: list[mx.array]
    starts: list[int]  # the position of each image in the prompt
    cache_key: list[int]  # the prompt, with ids that tell one image from another


class Prompt(NamedTuple):
    ids: list[int]
    segments: list[list[int]]  # the prompt cache keeps a copy at the end of each
    segment_kinds: list[str]
    state: str  # of mlx-lm's TextStateMachine, at the end of the prompt
    images: Images | None

    def segments_after(self, cached: int) -> list[tuple[int, int, str]]:
        """The start, end and kind of what is left of each segment."""
        bounds = itertools.pairwise([0, *itertools.accumulate(map(len, self.segments))])
        return [
            (max(start, cached), end, kind)
            for (start, end), kind in zip(bounds, self.segment_kinds, strict=True)
            if max(start, cached) < end
        ]


def moved_names() -> list[str]:
    """The names that this version of mlx-lm lacks, or declares differently."""
    moved = []
    for name, parameters in _SIGNATURES.items():
        try:
            found = list(inspect.signature(operator.attrgetter(name)(server)).parameters)
        except (AttributeError, TypeError):
            found = None
        if found != parameters.split():
            moved.append(name)
    return moved


def check_model_type(config: dict[str, Any]) -> None:
    """The provider finds this out only after it has unloaded its model."""
    kind = config.get("model_type")
    names = [utils.MODEL_REMAPPING.get(kind, kind)]
    names += [name for (of, _), name in utils.MODEL_ARCHITECTURE_REMAPPING.items() if of == kind]
    modules = (importlib.util.find_spec(f"mlx_lm.models.{name}") for name in names)
    if config.get("model_file") is None and not any(modules):
        raise ValueError(f"mlx-lm does not support the model type {kind!r}")


def takes_images(config: dict[str, Any]) -> bool:
    """Whether the provider will find a processor for the model that has this config."""
    from mlx_lm.processors import PROCESSORS  # not at the top, where moved_names could not speak

    kind = config.get("model_type")
    name = config.get("processor_type", utils.MODEL_REMAPPING.get(kind, kind))
    return bool(config.get("vision_config")) and name in PROCESSORS


def make_provider(flags: argparse.Namespace) -> Provider:
    provider: Provider = server.ModelProvider(flags)
    return provider


def system_fingerprint() -> str:
    return str(server.get_system_fingerprint())


def chat_prompt(
    provider: Provider,
    tokenizer: TokenizerWrapper,
    messages: list[dict[str, Any]],
    tools: list[dict[str, Any]] | None,
    role_mapping: dict[str, Any] | None,
    template_arguments: dict[str, Any] | None,
) -> Prompt:
    generator = types.SimpleNamespace(model_provider=provider)
    request = server.CompletionRequest("chat", "", messages, tools or None, role_mapping)
    arguments = types.SimpleNamespace(chat_template_kwargs=template_arguments)
    tokenize = server.ResponseGenerator._tokenize
    return Prompt(*tokenize(generator, tokenizer, request, arguments))
