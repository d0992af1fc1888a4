"""Which back end runs, and what happens if the kernels cannot be trusted."""

import subprocess
import sys

import numpy as np
import pytest

import tokensampler as ts
from tests.emulator import REQUIRE_METAL, emulated_device, metal_device
from tests.gpu import faults
from tokensampler.backends.metal import device

pytestmark = pytest.mark.slow

mx = pytest.importorskip("mlx.core")

SCORES = np.random.default_rng(0).standard_normal((3, 100), np.float32)


def on_cpu(**settings):
    return ts.Sampler(**settings, backend="cpu")(SCORES).tolist()


def test_importing_the_back_end_imports_no_framework():
    code = "import sys, tokensampler.backends.metal; sys.exit('mlx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_without_metal(monkeypatch):
    monkeypatch.setattr(device, "find", lambda: None)
    monkeypatch.setattr(device, "why_missing", lambda: "there is none")
    with pytest.raises(RuntimeError, match=r"backend='metal' needs .* there is none"):
        ts.Sampler(backend="metal")
    assert ts.Sampler().backend_for(mx.array(SCORES)) == ("cpu", "there is none")
    assert not device.is_default()


def test_a_metal_build_that_is_given_no_gpu(monkeypatch):
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(mx, "device_count", lambda kind: 0)
    assert device.why_missing.__wrapped__() == "MLX finds no Metal device"


def test_a_missing_device_can_be_made_a_failure(monkeypatch):
    monkeypatch.setattr(device, "find", lambda: None)
    monkeypatch.setenv(REQUIRE_METAL, "1")
    with pytest.raises(pytest.fail.Exception, match="no Metal device"), metal_device():
        pass


@pytest.mark.usefixtures("gpu")
class TestWithMetal:
    def test_auto_picks_metal_for_mlx_scores(self):
        sampler = ts.Sampler(top_k=5)
        assert sampler.backend_for(mx.array(SCORES)) == ("metal", "the scores are on the GPU")
        assert sampler.backend_for(SCORES) == ("cpu", "the scores are not an MLX array")

    def test_auto_follows_the_default_device(self, monkeypatch):
        monkeypatch.setattr(device, "find", lambda: mx.gpu)
        with mx.stream(mx.cpu):
            choice = ts.Sampler().backend_for(mx.array(SCORES))
        assert choice == ("cpu", "MLX's default device is the CPU")

    @pytest.mark.parametrize("backend", ["auto", "metal"])
    @pytest.mark.parametrize(
        ("stages", "named"),
        [
            ([ts.Typical(0.9)], "typical"),
            ([ts.TopNSigma(1), lambda tokens, scores: scores, ts.TopK(3)], "top-n-sigma"),
            ([ts.TopK(30), lambda tokens, scores: scores, ts.Eta(0.5)], "eta"),
            ([ts.DRY(1, base=1.001)], "DRY"),
            ([ts.Mirostat()], "mirostat"),
            ([ts.RepetitionPenalty(2, normalized=True)], "normalized"),
            ([ts.MinTokens(1, [3])] * 33, "32 minimum lengths"),
        ],
    )
    def test_what_the_kernels_lack_goes_by_readback(self, backend, stages, named):
        sampler = ts.Sampler(stages=stages, seed=1, backend=backend)
        name, reason = sampler.backend_for(mx.array(SCORES))
        assert name == "cpu" and named in reason
        right = ts.Sampler(stages=stages, seed=1, backend="cpu")(SCORES, tokens=[1, 2, 1])
        token = sampler(mx.array(SCORES), tokens=mx.array([1, 2, 1]))
        assert token.dtype == mx.uint32 and token.tolist() == right.tolist()

    def test_metal_by_name_takes_host_scores(self):
        stages = [ts.TopK(9), lambda tokens, scores: scores * 2, ts.Temperature(0.8)]
        token = ts.Sampler(stages=stages, seed=2, backend="metal")(SCORES)
        assert token.dtype == np.int64 and token.tolist() == on_cpu(stages=stages, seed=2)

    @pytest.mark.parametrize("backend", ["auto", "metal"])
    def test_probabilities(self, backend):
        ours, right = (ts.Sampler(top_p=0.5, seed=3, backend=x) for x in (backend, "cpu"))
        scores = mx.array(SCORES)
        assert np.array_equal(ours.probs(scores), right.probs(scores))
        found, expected = (x.draw(scores, logprobs=3) for x in (ours, right))
        for name in "token", "logprob", "top_tokens", "top_logprobs":
            assert getattr(found, name).tolist() == getattr(expected, name).tolist()


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        (faults.REJECTED, "the compiler says no"),
        (faults.SIXTEEN_BIT_INDEX, "wrong token"),
        (faults.FUSED_MULTIPLY_ADD, "wrong mass"),
    ],
)
def test_a_bad_compiler(fault, problem):
    scores = mx.array(SCORES)
    with emulated_device(rewrite=faults.plant(*fault)):
        with pytest.warns(RuntimeWarning, match=problem) as caught:
            tokens = [ts.Sampler(top_k=k, seed=4)(scores).tolist() for k in (5, 50)]
        assert len(caught) == 1
        assert tokens == [on_cpu(top_k=k, seed=4) for k in (5, 50)]
        name, reason = ts.Sampler(top_k=5).backend_for(scores)
        assert name == "cpu" and problem in reason
        with pytest.raises(RuntimeError, match=problem):
            ts.Sampler(backend="metal")(scores)


@pytest.mark.usefixtures("gpu", "unchecked")
def test_the_self_check_leaves_the_generator_alone():
    mx.random.seed(5)
    expected = mx.random.uniform().item()
    mx.random.seed(5)
    assert ts.Sampler(top_p=0.9).backend_for(mx.array(SCORES)).name == "metal"
    assert mx.random.uniform().item() == expected
