"""One rank of test_distributed.py: runs its shard of the model and writes down its tokens."""

import json
import sys
from pathlib import Path

import mlx.core as mx
from mlx_lm.sample_utils import make_sampler as stock_sampler
from mlx_lm.utils import sharded_load

import tokensampler as ts
from tests.mlx_lm.loops import PROMPT, streamed
from tokensampler.mlx_lm import batch_generate, generation_kwargs

SAMPLER = ts.Sampler(temperature=0.9, top_p=0.95, repetition_penalty=1.5, seed=11)

if __name__ == "__main__":
    folder, results = sys.argv[1:]
    group = mx.distributed.init(strict=True, backend="ring")
    lm = sharded_load(folder, tensor_group=group)
    mx.random.seed(group.rank())  # nothing random is shared
    options = {"seeds": [1, 2], "max_tokens": 8, "return_token_ids": True}
    result = {
        "ranks": group.size(),
        "alone": streamed(lm, **generation_kwargs(SAMPLER)),
        "batch": batch_generate(*lm, [PROMPT, PROMPT[:5]], SAMPLER, **options).token_ids,
        "stock": stock_sampler(1.0)(mx.zeros((8, 1000))).tolist(),
    }
    Path(results, f"{group.rank()}.json").write_text(json.dumps(result))
