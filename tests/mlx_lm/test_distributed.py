import json

import pytest

from tests.mlx_lm.loops import PROMPT, expected
from tests.mlx_lm.processes import python, two_ranks
from tests.mlx_lm.rank import SAMPLER

pytestmark = pytest.mark.slow


def test_two_ranks_pick_the_same_tokens_without_exchanging_them(lm, model_folder, tmp_path):
    log = tmp_path / "log"
    with python(two_ranks("-m", "tests.mlx_lm.rank", model_folder, tmp_path), log) as launcher:
        launcher.wait(timeout=300)
    results = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    assert len(results) == 2, log.read_text()

    assert results[0].pop("stock") != results[1].pop("stock")
    assert results[0] == results[1]
    assert results[0] == {
        "ranks": 2,
        "alone": expected(lm[0], SAMPLER),
        "batch": [
            expected(lm[0], SAMPLER, PROMPT, 8, seed=1),
            expected(lm[0], SAMPLER, PROMPT[:5], 8, seed=2),
        ],
    }
