import mlx.core as mx
import pytest

from tokensampler.mlx_lm.bridge import on_host


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16])
def test_scores_are_read_exactly_in_the_forms_that_mlx_lm_s_loops_give(dtype):
    logits = mx.random.normal((3, 2, 50), key=mx.random.key(0)).astype(dtype)
    for scores in logits[:, -1, :][1:2], logits[:1][:, 1, :]:
        assert on_host(scores, 0).tolist() == scores[0].tolist()
        assert float(on_host(scores[0], 7)) == scores[0, 7].item()
