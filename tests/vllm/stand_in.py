"""A vLLM plug-in that lets its CUDA wheel run on a CPU, slowly, under Triton's interpreter.

The wheel lacks the native CPU operations, so attention is written out here. The scheduler, the
model runner, the sampler and the server are vLLM's own.
"""

import functools

import numpy as np
import torch


def write_to_cache(key, value, key_cache, value_cache, slot_mapping, *args, **kwargs):
    """A cache is [blocks, heads, block size, head size]. A negative slot is padding."""
    for token, slot in enumerate(slot_mapping[: len(key)].tolist()):
        if slot >= 0:
            block, place = divmod(slot, key_cache.shape[2])
            key_cache[block, :, place] = key[token]
            value_cache[block, :, place] = value[token]


def attention(*, query, key_cache, value_cache, output, scale, block_table, **batch):
    """Causal attention of each request's newest tokens [tokens, heads, head size]."""
    bounds, block_size = batch["query_start_loc"].tolist(), key_cache.shape[2]
    sharing = query.shape[1] // key_cache.shape[1]
    for request, length in enumerate(batch["seq_lens"].tolist()):
        newest = slice(bounds[request], bounds[request + 1])
        places = torch.arange(length)
        cells = block_table[request, places // block_size].long(), slice(None), places % block_size
        keys = key_cache[cells].repeat_interleave(sharing, dim=1)
        values = value_cache[cells].repeat_interleave(sharing, dim=1)
        scores = torch.einsum("qhd,khd->hqk", query[newest], keys) * scale
        is_later = places > places[length - scores.shape[1] :, None]
        weights = scores.masked_fill(is_later, -torch.inf).softmax(-1)
        output[newest] = torch.einsum("hqk,khd->qhd", weights, values)


def with_boolean_mask(method, place):
    """The interpreter makes some masks as integers, which its own loads and stores misread."""

    def fixed(*args, **kwargs):
        args, mask = list(args), args[place]
        args[place] = type(mask)(np.asarray(mask.data, bool), mask.dtype)
        return method(*args, **kwargs)

    return fixed


@functools.cache
def register():
    """vLLM calls this in each of its processes, and may do so more than once."""
    torch.library.define("_C::init_cpu_memory_env", "(int[] nodes) -> ()")
    torch.library.impl("_C::init_cpu_memory_env", "default", lambda nodes: None)
    torch.library.define("_C::silu_and_mul", "(Tensor(a!) out, Tensor x) -> ()")  # never called

    from triton.runtime.interpreter import InterpreterBuilder as Builder
    from vllm import _cpu_ops
    from vllm.v1.sample.ops import topk_topp_sampler

    _cpu_ops.cpu_attn_reshape_and_cache = write_to_cache
    _cpu_ops.cpu_attention_with_kv_cache = attention
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **kwargs: None
    Builder.create_masked_load = with_boolean_mask(Builder.create_masked_load, 2)
    Builder.create_masked_store = with_boolean_mask(Builder.create_masked_store, 3)
    topk_topp_sampler.HAS_TRITON = False  # the interpreter cannot run it, and it has a torch twin
