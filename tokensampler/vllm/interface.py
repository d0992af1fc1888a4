"""All that is imported from vLLM, and the check that it is what the processor is written for."""

import warnings

TESTED = "0.35"
_CONTEXT = {"expanded_idx_mapping", "expanded_local_pos", "idx_mapping_np", "input_ids", "pos"}
_STATE = {"all_token_ids", "max_num_reqs", "prefill_len", "prompt_len", "vocab_size"}

try:
    from vllm import __version__ as _version
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"tokensampler.vllm needs vLLM: pip install 'vllm=={TESTED}.*' ({error})", name=error.name
    ) from error


def _moved(problem: object) -> ImportError:
    return ImportError(
        f"tokensampler.vllm is written for the logits processors of vLLM {TESTED}, and those of "
        f"vLLM {_version} differ ({problem}): pip install 'vllm=={TESTED}.*'"
    )


try:
    from vllm.config import VllmConfig
    from vllm.sampling_params import SamplingParams
    from vllm.tokenizers import cached_tokenizer_from_config
    from vllm.v1.worker.gpu.sample.logits_processor import (
        LogitsContext,
        LogitsProcessor,
        LogitsProcRequestState,
    )
except ImportError as error:
    raise _moved(error) from error

for _kind, _names in (
    (LogitsProcessor, {"add_request", "apply", "validate_params"}),
    (LogitsContext, _CONTEXT),
    (LogitsProcRequestState, _STATE),
):
    if _lacking := _names - {*dir(_kind), *getattr(_kind, "__dataclass_fields__", ())}:
        raise _moved(f"{_kind.__name__} has no {', '.join(sorted(_lacking))}")

if not _version.startswith(f"{TESTED}."):
    warnings.warn(
        f"tokensampler.vllm is tested with vLLM {TESTED}, but this is vLLM {_version}", stacklevel=2
    )

__all__ = [
    "LogitsContext",
    "LogitsProcRequestState",
    "LogitsProcessor",
    "SamplingParams",
    "VllmConfig",
    "cached_tokenizer_from_config",
]
