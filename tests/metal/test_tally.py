"""Counting tokens for `tokensampler run` does not make a loop wait. Metal is emulated."""

import pytest

from tests.metal.test_overlap import STEPS, pipelined
from tokensampler.drop_in import sampler as drop_in
from tokensampler.drop_in.tally import Tally

pytestmark = pytest.mark.slow


@pytest.mark.usefixtures("gpu")
def test_tokens_are_counted_without_a_stall(monkeypatch):
    tally = Tally()
    tally.is_on = True
    monkeypatch.setattr(drop_in, "TALLY", tally)
    sampler = drop_in.make_sampler(0.7, top_k=20)
    _, queue = pipelined(lambda scores, _: sampler(scores), rows=2)
    assert queue.stalls() == []
    assert str(tally) == f"drew {2 * STEPS} tokens on the metal back end"
