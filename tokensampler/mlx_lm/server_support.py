"""The private names of mlx_lm.server that our server stands on, and the check that they hold."""

import inspect
from typing import Any

SUPPORTED = "0.32.2"

# Each name that server.py replaces, overrides or calls, with its parameters.
_NAMES = {
    "main": "",
    "_make_sampler": "args tokenizer",
    "_make_logits_processors": "args",
    "_run_http_server": "host port response_generator server_class handler_class",
    "ResponseGenerator.__init__": "self model_provider prompt_cache",
    "ResponseGenerator._generate": "self",
    "ResponseGenerator._is_batchable": "self args",
    "ResponseGenerator._make_state_machine": "self model_key tokenizer stop_words",
    "ResponseGenerator._next_request": "self timeout",
    "ResponseGenerator._run_generate": "self",
    "ResponseGenerator._tokenize": "self tokenizer request args",
    "ResponseGenerator.generate": "self request generation_args progress_callback",
    "ResponseGenerator.stop_and_join": "self",
    "APIHandler._set_completion_headers": "self status_code",
    "APIHandler.handle_completion": "self request stop_words",
    "APIHandler.validate_model_parameters": "self",
    "LRUPromptCache.fetch_nearest_cache": "self model tokens",
    "LRUPromptCache.insert_cache": "self model tokens prompt_cache cache_type",
    "ModelProvider.load_default": "self",
}
# Replacing a name does nothing unless mlx-lm still calls it.
_CALLS = {
    "ResponseGenerator._generate": "_make_sampler _make_logits_processors _tokenize",
    "ResponseGenerator._serve_single": "_make_sampler _make_logits_processors _tokenize",
    "APIHandler.do_POST": "validate_model_parameters handle_completion",
    "run": "_run_http_server ResponseGenerator LRUPromptCache",
}


def moved_names(server: Any) -> list[str]:
    """The names that this mlx_lm.server lacks, declares differently or has stopped using."""
    moved = []
    for name, parameters in _NAMES.items():
        function = _find(server, name)
        if function is None or list(inspect.signature(function).parameters) != parameters.split():
            moved.append(name)
    for name, called in _CALLS.items():
        function = _find(server, name)
        if function is None or not set(called.split()) <= set(function.__code__.co_names):
            moved.append(name)
    return list(dict.fromkeys(moved))


def _find(server: Any, name: str) -> Any:
    found = server
    for part in name.split("."):
        found = getattr(found, part, None)
    return found if inspect.isfunction(found) else None
