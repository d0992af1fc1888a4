"""A sampler under torch.compile: on the CPU, and on CUDA where there is a real GPU."""

import numpy as np
import pytest

import tokensampler as ts
from tests.conformance.subjects import to_gpu
from tokensampler.backends import CUDA

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")

SCORES = torch.from_numpy(np.random.default_rng(0).standard_normal((4, 3, 300), np.float32))
PLACES = [("cpu", "auto"), *[("cuda", "auto"), ("cuda", "cuda")] * CUDA.available()]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture(params=PLACES, ids="-".join)
def place(request):
    """A device and a back end."""
    return request.param


def compiled(function, **options):
    """Traced and made functional as for Inductor, but with no code to generate."""
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True} | options)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_draw_with_tensor_keys_is_one_graph(place, compiler):
    device, backend = place
    sampler = ts.Sampler(temperature=0.7, top_k=50, repetition_penalty=2, backend=backend)

    def pick(scores, seed, position, tokens):
        draw = sampler.draw(scores * 2, seed=seed, position=position, tokens=tokens, logprobs=0)
        return draw.token + 1, draw.status, draw.logprob

    function = compiled(pick, backend=compiler)
    for step, scores in enumerate(SCORES.to(device)):
        keys = (torch.tensor(x, device=device) for x in ([1, 2, step], step))
        inputs = scores, *keys, scores.topk(3).indices
        with torch._dynamo.config.patch(error_on_recompile=step > 0):
            found = function(*inputs)
        assert [x.tolist() for x in found] == [x.tolist() for x in pick(*inputs)]


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.parametrize("seed", [5, None])
def test_the_counting_call_gives_the_eager_tokens(place, compiler, seed):
    """Two calls with the same scores, and one whose token is not used, all count."""
    device, backend = place

    def tokens(wrap):
        torch.manual_seed(0)
        sampler = ts.Sampler(seed=seed, backend=backend)

        def pick(scores):
            first, _, second = sampler(scores), sampler(scores), sampler(scores)
            return torch.stack([second, first, sampler.draw(scores).token])

        function = wrap(pick)
        return [function(SCORES[0].to(device)).tolist() for _ in range(3)], sampler.position

    found = tokens(lambda function: compiled(function, backend=compiler))
    assert found == tokens(lambda function: function) and found[0][0] != found[0][1]


def test_integers_reports_and_shapes_that_change():
    sampler = ts.Sampler(top_k=4, seed=2**64 - 1)

    def pick(scores, position):
        draw = sampler.draw(scores, position=position, last=True, logprobs=6, model_logprob=True)
        other = sampler.draw(scores, seed=2**63 + 1, stream=3).token
        return draw.token, draw.top_tokens, draw.top_logprobs, draw.model_logprob, other

    function = compiled(pick)
    for rows in 2, 3, 4:
        found, right = (f(SCORES[:rows].clone().requires_grad_(), rows) for f in (function, pick))
        assert [x.tolist() for x in found] == [x.tolist() for x in right]


def test_each_sampler_keeps_its_own_settings():
    function = compiled(lambda sampler, scores: sampler(scores))
    for token in range(12):
        assert function(ts.Sampler(allowed_tokens=[token]), SCORES[0]).tolist() == [token] * 3


def test_errors_come_when_the_graph_runs():
    sampler = ts.Sampler(seed=0, on_invalid="raise")
    function = compiled(lambda scores, position: sampler.draw(scores, position=position).token)
    with pytest.raises(ValueError, match="position must be an integer"):
        function(SCORES, torch.tensor(-1))
    with pytest.raises(ts.InvalidScoresError):
        function(SCORES * torch.nan, torch.tensor(1))


@pytest.mark.parametrize(
    "call",
    [
        lambda sampler, generation, scores: sampler(scores, tokens=[1, 2]),
        lambda sampler, generation, scores: sampler.draw(scores, seed=[1, 2, 3]).token,
        lambda sampler, generation, scores: torch.from_numpy(sampler.probs(scores)),
        lambda sampler, generation, scores: generation.step(scores[0]),
        lambda sampler, generation, scores: generation.draw(scores[0], logprobs=2).top_tokens,
        lambda sampler, generation, scores: ts.step([generation], scores[:1]),
        lambda sampler, generation, scores: ts.Sampler(top_p=0.5, seed=1)(scores),
    ],
    ids=["list", "seeds", "probs", "step", "draw", "ts.step", "a new sampler"],
)
@pytest.mark.parametrize("last", [ts.TopK(9), ts.Mirostat()], ids=repr)
def test_other_calls_work_between_graphs(call, last):
    def results(wrap):
        sampler = ts.Sampler(stages=[last], seed=3)
        generation = sampler.start()
        function = wrap(lambda scores: call(sampler, generation, scores * 2) + 1)
        return [function(scores).tolist() for scores in SCORES]

    assert results(lambda f: compiled(f, fullgraph=False)) == results(lambda f: f)


def test_the_operators_describe_their_results_rightly():
    from tokensampler import torch_ops

    sampler, keys = ts.Sampler(seed=1), [torch.tensor(3), None, None, None, None]
    torch.library.opcheck(torch.ops.tokensampler.draw, (sampler._handle, SCORES, 2, True, *keys))
    greedy = ts.Sampler(temperature=0)
    inputs = torch_ops._ORDER, greedy._handle, SCORES, None, None
    torch.library.opcheck(torch.ops.tokensampler.call, inputs)


@pytest.mark.usefixtures("cuda")
def test_the_operator_takes_cuda_tensors():
    """Without a GPU no graph can be compiled for one, but the operator itself can be run."""
    from tokensampler import torch_ops

    sampler, scores = ts.Sampler(top_k=9, seed=1, backend="cuda"), to_gpu("cuda", SCORES.numpy())
    position = to_gpu("cuda", np.array(7))
    token, _ = torch_ops._draw(sampler._handle, scores, None, False, position, *[None] * 4)
    assert token.is_cuda
    assert token.tolist() == ts.Sampler(top_k=9, seed=1).draw(SCORES, position=7).token.tolist()
