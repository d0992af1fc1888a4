"""backend="cuda" on torch's CUDA tensors. These run as they are on a real GPU."""

import contextlib
import subprocess
import sys

import numpy as np
import pytest

import tokensampler as ts
from tests.conformance.subjects import to_gpu
from tests.emulator import REQUIRE_CUDA, cuda_device
from tokensampler.backends import CUDA

pytestmark = pytest.mark.quick

torch = pytest.importorskip("torch")

SCORES = 2 * np.random.default_rng(0).standard_normal((2, 3, 5000), np.float32)
HISTORY = np.random.default_rng(1).integers(4990, 4995, (2, 700))
MASK = np.random.default_rng(2).integers(-(2**31), 2**31, (2, 150), np.int32)


def boost(tokens, scores):
    return scores.index_add(-1, tokens[0, -1:], torch.ones_like(scores[..., :1]), alpha=8)


CHAINS = {
    "greedy": [ts.Temperature(0)],
    "cuts": [ts.Temperature([0.7, 1.5]), ts.TopP(0.9), ts.TopK([[1, 0, 300]])],
    "penalties": [ts.AllowedTokens(range(40_000)), ts.RepetitionPenalty(0.3), ts.DRY(3)],
    "XTC": [ts.XTC(0.7, 0.005), ts.TopK(9)],
    "hooks": [ts.TopK(999), boost, ts.TopP(0.9)],
}


def on_gpu(values):
    return to_gpu("cuda", values)


@contextlib.contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_importing_the_back_end_imports_no_framework():
    """The bindings for CUDA 12 have Python import their empty package `cuda` as it starts."""
    code = (
        "import sys; before = set(sys.modules); import tokensampler; "
        "sys.exit(any(x.split('.')[0] in ('torch', 'cuda') for x in set(sys.modules) - before))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_without_a_gpu_the_sampler_cannot_be_made(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match=r"backend='cuda' needs .* finds no CUDA device"):
        ts.Sampler(backend="cuda")
    monkeypatch.setenv(REQUIRE_CUDA, "1")
    with pytest.raises(pytest.fail.Exception, match="no CUDA device"), cuda_device():
        pass


@pytest.mark.usefixtures("cuda")
class TestOnCuda:
    def test_auto_reads_back(self):
        sampler, scores = ts.Sampler(seed=1), on_gpu(SCORES)
        assert sampler.backend_for(scores) == (
            "cpu",
            "the CUDA kernels run only with backend='cuda'",
        )
        assert sampler(scores).is_cuda
        with no_synchronisation(), pytest.raises(RuntimeError, match="synchroniz"):
            sampler(scores)

    @pytest.mark.parametrize("place", [on_gpu, np.asarray], ids=["device inputs", "host inputs"])
    @pytest.mark.parametrize("name", CHAINS)
    def test_a_call_never_waits(self, name, place):
        inputs = {"seed": np.array([[2**63 - 1], [3]]), "position": np.int32([5, 6, 7])}
        inputs |= {"tokens": HISTORY, "mask": MASK}
        placed = {key: place(values) for key, values in inputs.items()}
        scores = on_gpu(SCORES).to(torch.bfloat16)
        ts.Sampler(stages=CHAINS[name], backend="cuda").draw(scores, logprobs=0, **placed)
        with no_synchronisation():  # the first call above has made the self-check
            sampler = ts.Sampler(stages=CHAINS[name], backend="cuda")
            draws = [sampler.draw(scores, logprobs=0, **placed) for _ in range(3)]
        right = ts.Sampler(stages=CHAINS[name]).draw(scores.cpu(), logprobs=0, **inputs)
        for field in "token", "status", "logprob", "top_tokens":
            found, expected = getattr(draws[-1], field), getattr(right, field)
            assert found.is_cuda and (found.dtype, found.shape) == (expected.dtype, expected.shape)
            assert found.tolist() == expected.tolist()

    def test_a_generation_never_waits(self):
        def tokens(backend, scores, context):
            sampler = ts.Sampler(presence_penalty=-9, top_k=50, seed=1, backend=backend)
            sampler.start([1]).step(scores[0])
            generation = sampler.start(HISTORY[0].tolist())
            with context:
                for row in scores:
                    generation.step(row)
            return generation.tokens

        rows = SCORES.reshape(6, -1)
        assert tokens("cuda", on_gpu(rows), no_synchronisation()) == tokens(
            "cpu", rows, contextlib.nullcontext()
        )

    @pytest.mark.parametrize("dtype", ["float16", "float64", "int32", "bool"])
    @pytest.mark.parametrize("shape", [(1,), (3,), (0, 9), (2, 1), (8, 9), (2, 1, 2, 40)])
    def test_dtypes_and_shapes(self, dtype, shape):
        values = np.random.default_rng(0).integers(0, 4, shape).astype(dtype)
        ours, right = (ts.Sampler(top_k=3, seed=1, backend=x) for x in ("cuda", "cpu"))
        found = ours(on_gpu(values))
        assert (found.shape, found.dtype, found.is_cuda) == (shape[:-1], torch.int64, True)
        assert found.tolist() == right(values).tolist()

    def test_strided_scores_that_need_a_gradient(self):
        scores = on_gpu(SCORES).requires_grad_().transpose(0, 1)[..., ::2]
        ours, right = (ts.Sampler(seed=1, backend=x) for x in ("cuda", "cpu"))
        assert ours(scores).tolist() == right(scores).tolist()
        assert ours(scores, last=True).tolist() == right(scores, last=True).tolist()

    def test_scores_on_the_host_go_there_and_back(self):
        ours, right = (ts.Sampler(top_p=0.9, seed=1, backend=x) for x in ("cuda", "cpu"))
        token = ours(torch.from_numpy(SCORES))
        assert token.is_cpu and token.tolist() == right(SCORES).tolist()
        assert np.array_equal(ours.probs(on_gpu(SCORES)), right.probs(SCORES))

    def test_an_unseeded_call_takes_the_cpus_seed(self):
        def tokens(backend):
            torch.manual_seed(7)
            sampler = ts.Sampler(backend=backend)
            return [sampler(on_gpu(SCORES)).tolist() for _ in range(2)]

        assert tokens("cuda") == tokens("cpu")

    def test_what_the_kernels_lack_goes_by_readback(self):
        ours, right = (ts.Sampler(typical_p=0.9, seed=1, backend=x) for x in ("cuda", "cpu"))
        assert ours.backend_for(on_gpu(SCORES)) == ("cpu", "the CUDA kernels lack typical")
        assert ours(on_gpu(SCORES)).tolist() == right(SCORES).tolist()

    def test_the_current_stream_of_each_device(self):
        """The emulator refuses a launch on another stream, or on another GPU's memory."""
        sampler, right = ts.Sampler(top_k=9, seed=1, backend="cuda"), ts.Sampler(top_k=9, seed=1)
        for index in range(torch.cuda.device_count()):
            for stream in torch.cuda.Stream(index), torch.cuda.Stream(index):
                with torch.cuda.stream(stream):
                    scores = torch.from_numpy(SCORES).to(torch.device("cuda", index))
                    token = sampler(scores)
                    assert token.device == scores.device
                    assert token.tolist() == right(SCORES).tolist()

    @pytest.mark.usefixtures("unchecked")
    def test_the_self_check_runs_on_the_scores_device(self, monkeypatch):
        index, used, device = torch.cuda.device_count() - 1, set(), CUDA._device
        monkeypatch.setattr(CUDA, "_device", lambda index: used.add(index) or device(index))
        ts.Sampler(temperature=0, backend="cuda")(torch.zeros(9, device=f"cuda:{index}"))
        assert used == {index}

    def test_a_step_leaves_its_masks_on_the_gpu(self):
        sampler = ts.Sampler(seed=1, backend="cuda")
        scores, masks = on_gpu(SCORES[:, 0]), on_gpu(MASK)
        first = ts.step([sampler.start(), sampler.start()], scores, mask=masks)
        with no_synchronisation():
            again = ts.step([sampler.start(), sampler.start()], scores, mask=masks)
        assert again.tolist() == first.tolist()

    def test_a_bad_row_warns_in_a_later_call(self):
        sampler, bad = ts.Sampler(backend="cuda"), on_gpu(np.float32([[0, 1], [np.nan, 1]]))
        sampler(bad)
        torch.cuda.synchronize()
        with pytest.warns(ts.InvalidScoresWarning, match="earlier call, row 1 .* NaN"):
            sampler(bad[:1])
        with pytest.raises(ts.InvalidScoresError, match="row 1"):
            ts.Sampler(backend="cuda", on_invalid="raise")(bad)

    def test_a_draw_in_a_cuda_graph(self):
        settings = {
            "top_k": 50,
            "repetition_penalty": 0.5,
            "allowed_tokens": range(40_000),
            "seed": 3,
        }
        sampler, right = ts.Sampler(**settings, backend="cuda"), ts.Sampler(**settings)
        scores, position, tokens = on_gpu(SCORES[:, 0]), on_gpu(np.array(0)), on_gpu(HISTORY)
        sampler.draw(scores, position=position, tokens=tokens)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            token = sampler.draw(scores, position=position, tokens=tokens).token
        for step in range(3):
            scores.copy_(on_gpu(SCORES[:, step]))
            position.fill_(step + 9)
            graph.replay()
            expected = right.draw(SCORES[:, step], position=step + 9, tokens=HISTORY).token
            assert token.tolist() == expected.tolist()

    @pytest.mark.parametrize(
        ("options", "complaint"),
        [
            ({"seed": 1}, "freeze a sampler's count"),
            ({}, "freeze a fresh seed"),
            ({"temperature": 0, "on_invalid": "raise"}, "on_invalid"),
            ({"temperature": 0, "logit_bias": {1: 1}}, "once before the capture"),
        ],
    )
    @pytest.mark.usefixtures("unchecked")
    @pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
    def test_what_a_cuda_graph_cannot_hold_is_refused(self, options, complaint):
        scores = on_gpu(SCORES)
        ts.Sampler(backend="cuda")(scores)
        sampler = ts.Sampler(**options, backend="cuda")
        with (
            torch.cuda.graph(torch.cuda.CUDAGraph()),
            pytest.raises((RuntimeError, ValueError), match=complaint),
        ):
            sampler(scores)
        assert sampler.position == 0
