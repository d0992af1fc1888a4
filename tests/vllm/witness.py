"""A logits processor to run after ours, which writes down the tokens that its rank is left with."""

from pathlib import Path

from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor


class Witness(LogitsProcessor):
    def __init__(self, vllm_config, req_states):
        self.rank, self.files = vllm_config.parallel_config.rank, {}

    def add_request(self, req_idx, sampling_params):
        self.files[req_idx] = (sampling_params.extra_args or {}).get("witness")
        return bool(self.files[req_idx])

    def apply(self, logits, ctx):
        for slot, scores in zip(ctx.expanded_idx_mapping.tolist(), logits, strict=True):
            if folder := self.files.get(slot):
                with Path(folder, str(self.rank)).open("a") as file:
                    print(*scores.isfinite().nonzero().flatten().tolist(), file=file)
        return logits
