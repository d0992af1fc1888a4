"""The logits processor, which leaves vLLM's sampler only the token that ours drew."""

import collections
import itertools
import random
from typing import NamedTuple

import torch

import tokensampler as ts
from tokensampler.vllm.interface import (
    LogitsContext,
    LogitsProcessor,
    LogitsProcRequestState,
    SamplingParams,
    VllmConfig,
)
from tokensampler.vllm.params import admit, asks_for_us
from tokensampler.vllm.settings import KEY
from tokensampler.vllm.slot import Slot
from tokensampler.vllm.tokenizers import ModelTokenizer


class _Turn(NamedTuple):
    """What a row of the scores is for. A request has one more row for each drafted token."""

    number: int
    slot: int
    drafted: int  # how many drafted tokens come before it
    last_token: int
    length: int  # of the prompt and the tokens before it


class Processor(LogitsProcessor):  # type: ignore[misc]
    """Draws for the requests that have "tokensampler" in `vllm_xargs` or `extra_args`."""

    def __init__(self, vllm_config: VllmConfig, req_states: LogitsProcRequestState) -> None:
        _check_engine(vllm_config)
        self._backend = _default_backend(vllm_config.additional_config)
        self._tokenizer = ModelTokenizer(vllm_config)
        self._states = req_states
        self._slots: dict[int, Slot] = {}
        # Those with memory that have lost their slots, and may only have been preempted.
        self._displaced: collections.deque[Slot] = collections.deque(maxlen=req_states.max_num_reqs)
        # The ranks of one replica admit the same requests in the same order, so they agree.
        replica = vllm_config.parallel_config.data_parallel_index
        self._seeds = random.Random(f"{vllm_config.model_config.seed} {replica}")

    @classmethod
    def validate_params(cls, sampling_params: SamplingParams) -> None:
        if asks_for_us(sampling_params):
            admit(sampling_params)

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        before = self._slots.pop(req_idx, None)
        if before and before.has_memory and before.generation:
            self._displaced.append(before)
        if not asks_for_us(sampling_params):
            return False
        seed = self._seeds.getrandbits(64)
        self._slots[req_idx] = Slot(sampling_params, self._tokenizer, self._backend, seed)
        return True

    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        if self._slots.keys().isdisjoint(ctx.idx_mapping_np.tolist()):
            return logits
        chosen: dict[int, int] = {}
        for drafted, rows in itertools.groupby(self._own_rows(ctx), lambda row: row.drafted):
            if drafted:  # vLLM stops at the first drafted token that is not the one drawn
                due = [row for row in rows if chosen.get(row.number - 1) == row.last_token]
            else:
                due = list(rows)
                for row in due:
                    self._catch_up(row)
            chosen |= self._draw(due, logits)
        logits[list(chosen)] = -torch.inf
        logits[list(chosen), list(chosen.values())] = 0
        return logits

    def _own_rows(self, ctx: LogitsContext) -> list[_Turn]:
        """First rows first. vLLM discards what is drawn before the last chunk of a prefill."""
        columns = ctx.expanded_idx_mapping, ctx.expanded_local_pos, ctx.input_ids, ctx.pos + 1
        table = torch.stack([column.long() for column in columns], dim=1).tolist()
        rows = [_Turn(number, *values) for number, values in enumerate(table)]
        prefill = self._states.prefill_len.np
        own = [
            row
            for row in rows
            if row.slot in self._slots and row.length - row.drafted >= prefill[row.slot]
        ]
        return sorted(own, key=lambda row: row.drafted)

    def _catch_up(self, row: _Turn) -> None:
        """vLLM may have overruled a draw, or come back from preemption."""
        slot, start = self._slots[row.slot], int(self._states.prompt_len.np[row.slot])
        generation, position = slot.generation, row.length - start
        try:
            if generation is not None and generation.position == position > 0:
                # The drafts before the last token were those drawn, so the ids need not be read.
                generation.follow([row.last_token], start=position - 1)
            elif not slot.ended:
                ids = self._states.all_token_ids.gpu[row.slot, : row.length].tolist()
                others = itertools.chain(self._slots.values(), reversed(self._displaced))
                slot.follow(ids[:start], ids[start:], others)
        except Exception as error:
            slot.end(error)

    def _draw(self, rows: list[_Turn], logits: torch.Tensor) -> dict[int, int]:
        """Each row's token by its number. A request that cannot go on gets its end token."""
        slots = {row.number: self._slots[row.slot] for row in rows}
        tokens = {number: slot.end_token for number, slot in slots.items()}
        going = {number: slot.generation for number, slot in slots.items() if slot.generation}
        if not going:
            return tokens
        drawn = ts.draw_batch(list(going.values()), logits[list(going)])
        results = zip(going, drawn.token.tolist(), drawn.status.tolist(), strict=True)
        for row, (number, token, status) in enumerate(results):
            if row in drawn.errors or status & ts.Status.EMPTY:
                slots[number].end(drawn.errors.get(row, "its scores and settings leave no token"))
            else:
                tokens[number] = token
        return tokens


def _check_engine(config: VllmConfig) -> None:
    if config.watermark_config is not None:
        raise ValueError(f"watermark_config would do nothing to the tokens that {KEY} draws")
    method = getattr(config.speculative_config, "rejection_sample_method", None)
    if method in ("synthetic", "fly"):
        raise ValueError(f"rejection_sample_method={method!r} accepts tokens that {KEY} rules out")


def _default_backend(additional_config: object) -> str:
    own = additional_config.get(KEY, {}) if isinstance(additional_config, dict) else {}
    for backend in "auto", "cpu", "cuda":
        if own in ({}, {"backend": backend}):
            ts.Sampler(backend=backend)  # says what this machine lacks for it
            return backend
    raise ValueError(
        f'additional_config["{KEY}"] must be {{"backend": "auto", "cpu" or "cuda"}}, '
        f"but is {own!r:.80}"
    )
