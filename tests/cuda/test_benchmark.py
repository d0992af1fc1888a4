"""The CUDA benchmark runs, and its contestants do the work that they are timed for."""

import numpy as np
import pytest

import tokensampler as ts
from tests.conformance.subjects import to_gpu

benchmark = pytest.importorskip("benchmarks.cuda")

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cuda")]


def test_it_prints_a_line_for_each_batch_and_setting(capsys):
    benchmark.main(batches=[1, 2], width=300, count=1)
    assert capsys.readouterr().out.count("(≤ 3: ") == 2 * len(benchmark.SETTINGS)


@pytest.mark.parametrize("label", benchmark.SETTINGS)
def test_every_contestant_draws_a_token_that_the_settings_keep(label):
    settings = benchmark.SETTINGS[label]
    scores = np.random.default_rng(0).gumbel(0, 3, (16, 300)).astype(np.float32)
    sampler, calls = (
        ts.Sampler(**settings, seed=0),
        benchmark.contestants(to_gpu("cuda", scores), **settings),
    )
    for position in range(2):
        tokens = {name: call().tolist() for name, call in calls.items()}
        assert all(sampler.probs(scores)[range(16), ids].all() for ids in tokens.values())
        right = sampler.draw(scores, position=position).token.tolist()
        assert [tokens[x] for x in (benchmark.OURS, benchmark.GRAPH, benchmark.READBACK)] == [
            right
        ] * 3
