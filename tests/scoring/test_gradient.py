"""score's gradients against torch's own, through the same chain written out."""

import numpy as np
import pytest

import tokensampler as ts
from tests.sampler.frameworks import normal

torch = pytest.importorskip("torch")

PROMPT, TOKENS = [3, 4], np.array([[3, 1, 1, 0, 7], [4, 2, 39, -1, -1]])
SCORES = normal(2, 5, 40)
SCORES[..., :8] += 2
SCORES[0, 1, 20] = -np.inf
INCOMING = np.random.default_rng(1).normal(size=(3, 2, 5)).astype(np.float32)


def repetition(x, counts, penalty):
    return torch.where(counts > 0, torch.where(x < 0, x * penalty, x / penalty), x)


def normalized(x, counts, penalty):
    logprobs = x.log_softmax(-1)
    return torch.where(counts > 0, logprobs * penalty, logprobs)


CHAINS = {
    "top-p": ([ts.Temperature(0.7), ts.TopP(0.9)], lambda x, n: x / 0.7),
    "per row": (
        [ts.Temperature([1, 2]), ts.TopK(9)],
        lambda x, n: x / torch.tensor([[[1]], [[2]]]),
    ),
    "penalties": (
        [ts.LogitBias({3: -9}), ts.RepetitionPenalty(1.3), ts.FrequencyPenalty(0.2), ts.MinP(0.01)],
        lambda x, n: repetition(x - 9 * (torch.arange(40) == 3), n, 1.3) - 0.2 * n,
    ),
    "normalized": (
        [ts.Temperature(1.5), ts.RepetitionPenalty(1.4, normalized=True), ts.TopK(20)],
        lambda x, n: normalized(x / 1.5, n, 1.4),
    ),
    "mirostat": ([ts.Mirostat(3, 0.5)], lambda x, n: x),
}


def expected_gradient(sampler, edit):
    x, tokens = torch.tensor(SCORES, dtype=torch.float64, requires_grad=True), torch.tensor(TOKENS)
    counts = torch.zeros(SCORES.shape)
    for b, t in np.ndindex(TOKENS.shape):
        for token in [*PROMPT, *TOKENS[b, :t]]:
            counts[b, t, token] += float(token >= 0)
    kept = sampler.kept_mask(x, tokens, prompt=PROMPT)
    both = torch.stack([edit(x, counts).masked_fill(~kept, -torch.inf), x]).log_softmax(-1)
    entropy = -(both[0].exp() * both[0].masked_fill(both[0].isinf(), 0)).sum(-1)
    both = both.gather(-1, tokens.clamp(min=0).expand(2, -1, -1)[..., None])[..., 0]
    both = torch.cat([both, entropy[None]])
    counted = both.isfinite() & (tokens >= 0)
    assert counted[0].any() and not counted[0][tokens >= 0].all()  # some tokens are cut
    (both * torch.tensor(INCOMING))[counted].sum().backward()
    return x.grad.numpy()


def torch_gradient(sampler, dtype="float32"):
    x = torch.tensor(SCORES).to(getattr(torch, dtype)).requires_grad_()
    scored = sampler.score(x, torch.tensor(TOKENS), prompt=PROMPT)
    (
        torch.stack([scored.logprob, scored.model_logprob, scored.entropy]) * torch.tensor(INCOMING)
    ).sum().backward()
    assert x.grad.dtype == x.dtype
    return x.grad.float().numpy()


def mlx_gradient(sampler, dtype="float32"):
    mx = pytest.importorskip("mlx.core")

    def loss(x):
        scored = sampler.score(x * 1, mx.array(TOKENS), prompt=PROMPT)
        return (
            mx.stack([scored.logprob, scored.model_logprob, scored.entropy]) * mx.array(INCOMING)
        ).sum()

    return np.array(mx.grad(loss)(mx.array(SCORES).astype(getattr(mx, dtype))).astype(mx.float32))


each_framework = pytest.mark.parametrize("gradient", [torch_gradient, mlx_gradient])


@each_framework
@pytest.mark.parametrize("name", CHAINS)
def test_the_gradient_is_that_of_the_chain_with_its_kept_set_fixed(gradient, name):
    stages, edit = CHAINS[name]
    sampler = ts.Sampler(stages=stages)
    np.testing.assert_allclose(gradient(sampler), expected_gradient(sampler, edit), atol=1e-5)


@each_framework
def test_half_precision(gradient):
    sampler = ts.Sampler(temperature=0.7)
    np.testing.assert_allclose(gradient(sampler, "bfloat16"), gradient(sampler), atol=0.05)


def test_cut_tokens_and_padding_give_zero_even_for_a_loss_that_is_nan_there():
    x = torch.tensor(SCORES[1]).requires_grad_()
    logprob = (
        ts.Sampler(top_k=3).score(x, [int(x[0].argmax()), int(x[1].argmin()), -1, -1, -1]).logprob
    )
    (logprob - logprob.detach()).exp().mul(torch.tensor([1, 1, torch.nan, 1, 1])).sum().backward()
    assert x.grad[0].count_nonzero() == 3 and not x.grad[1:].any()


@each_framework
@pytest.mark.parametrize(
    ("stage", "name"),
    [
        (ts.DynamicTemperature(0.5, 1.5), "DynamicTemperature"),
        (ts.AdaptiveP(0.3), "AdaptiveP"),
        (lambda tokens, scores: scores, "<lambda>"),
    ],
)
def test_what_has_no_gradient_is_refused_by_name_only_when_one_is_needed(gradient, stage, name):
    sampler = ts.Sampler(stages=[stage])
    with pytest.raises(ValueError, match=f"cannot differentiate .*{name}"):
        gradient(sampler)
    with torch.no_grad():
        assert sampler.score(torch.tensor(SCORES).requires_grad_(), TOKENS).kept[0, 0] == 40


def test_only_the_scores_are_saved_for_the_backward_pass():
    x, saved = torch.tensor(SCORES).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        ts.Sampler(top_p=0.9).score(x, TOKENS)
    assert [tensor.data_ptr() for tensor in saved] == [x.data_ptr()]
