"""The names that the plug-in takes from vLLM 0.35, so that its settings are pinned without vLLM.

tests/vllm runs the plug-in in vLLM itself, which is too large for the usual environment.
"""

import contextlib
import dataclasses
import importlib
import sys
import types

import tokensampler
from tests.support.tiny_models import tiny_tokenizer


class SamplingParams(types.SimpleNamespace):
    n, temperature, top_p, top_k, min_p, min_tokens = 1, 1.0, 1.0, 0, 0.0, 0
    repetition_penalty, presence_penalty, frequency_penalty = 1.0, 0.0, 0.0
    seed = extra_args = logit_bias = allowed_token_ids = bad_words = stop_token_ids = None
    eos_token_id = thinking_token_budget = trace_decode_token_ids = None
    ignore_eos = watermarking = False


LogitsContext = dataclasses.make_dataclass(
    "LogitsContext",
    ["expanded_idx_mapping", "expanded_local_pos", "idx_mapping_np", "input_ids", "pos"],
)
LogitsProcRequestState = dataclasses.make_dataclass(
    "LogitsProcRequestState",
    ["all_token_ids", "max_num_reqs", "prefill_len", "prompt_len", "vocab_size"],
)


class LogitsProcessor:
    add_request = apply = validate_params = None


MODULES = {
    "vllm": {"__version__": "0.35.0", "SamplingParams": SamplingParams},
    "vllm.config": {"VllmConfig": types.SimpleNamespace},
    "vllm.sampling_params": {"SamplingParams": SamplingParams},
    "vllm.tokenizers": {"cached_tokenizer_from_config": lambda config: tiny_tokenizer()},
    "vllm.v1.worker.gpu.sample.logits_processor": {
        kind.__name__: kind for kind in (LogitsContext, LogitsProcRequestState, LogitsProcessor)
    },
}


def _remove_vllm_modules():
    names = [n for n in sys.modules if f"{n}.".startswith(("vllm.", "tokensampler.vllm."))]
    vars(tokensampler).pop("vllm", None)
    return {name: sys.modules.pop(name) for name in names}


@contextlib.contextmanager
def plug_in():
    """`tokensampler.vllm`, imported on the outline. Neither outlasts the block."""
    real = _remove_vllm_modules()
    for name, members in MODULES.items():
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update(members)
    try:
        yield importlib.import_module("tokensampler.vllm")
    finally:
        _remove_vllm_modules()
        sys.modules.update(real)
