"""Draws under mx.compile and mx.vmap, and in mlx-lm's loop."""

import functools
import threading
import weakref

import numpy as np
import pytest

import tokensampler as ts
from tests.support.tiny_models import tiny_llama
from tokensampler.arrays.tracing import is_traced

mx = pytest.importorskip("mlx.core")

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("gpu")]

SCORES = np.random.default_rng(0).standard_normal((4, 2, 300), np.float32)
CHAINS = {
    "cuts": [ts.Temperature([0.7, 2]), ts.TopK(50), ts.TopP(0.9)],
    "edits": [ts.RepetitionPenalty(3), ts.TopP(0.9), ts.LogitBias({3: 2}), ts.MinP(0.01)],
    "hook": [ts.Temperature(0.8), lambda tokens, scores: scores * 2, ts.TopK(20)],
}


def drawer(stages, backend):
    sampler = ts.Sampler(stages=stages, backend=backend)

    def draw(scores, seed, position, tokens):
        drawn = sampler.draw(scores, seed=seed, position=position, tokens=tokens)
        return mx.stack([drawn.token, drawn.status])

    return draw


def arguments():
    scores = SCORES.copy()
    scores[2, 1, 7] = np.nan
    history = mx.array(SCORES[:, 0].argsort()[:, -5:])
    return mx.array(scores), mx.arange(4) + 10, mx.arange(4) * 3, history


@pytest.mark.filterwarnings("ignore::tokensampler.InvalidScoresWarning")
@pytest.mark.parametrize("name", CHAINS)
def test_compile(name):
    traces, draw = [], drawer(CHAINS[name], "auto")
    compiled = mx.compile(lambda *inputs: traces.append(1) or draw(*inputs))
    for inputs in zip(*arguments(), strict=True):
        assert compiled(*inputs).tolist() == drawer(CHAINS[name], "cpu")(*inputs).tolist()
    assert len(traces) == 1


@pytest.mark.filterwarnings("ignore::tokensampler.InvalidScoresWarning")
@pytest.mark.parametrize("mapped", [(0, 1, 2, 3), (0,), (1,), (2,), (3,)])
@pytest.mark.parametrize("name", CHAINS)
def test_vmap_equals_a_loop(name, mapped):
    if name != "edits" and mapped == (3,):
        mapped = (1, 3)  # MLX wants some result that depends on what is mapped
    stacks = arguments()
    axes = tuple(0 if i in mapped else None for i in range(4))

    def inputs(index):
        return [x[index if i in mapped else 2] for i, x in enumerate(stacks)]

    right = [drawer(CHAINS[name], "cpu")(*inputs(i)).tolist() for i in range(4)]
    function = mx.vmap(drawer(CHAINS[name], "auto"), axes)
    assert function(*inputs(slice(None))).tolist() == right
    assert mx.compile(function)(*inputs(slice(None))).tolist() == right


def test_nested_vmap_over_other_axes():
    sampler, seeds = ts.Sampler(top_k=50), mx.arange(8).reshape(4, 2)
    inner = mx.vmap(lambda scores, seed: sampler.draw(scores, seed=seed).token, (1, 0))
    found = mx.vmap(inner, (1, 0))(mx.array(SCORES.transpose(2, 0, 1)), seeds)
    assert found.tolist() == sampler.draw(SCORES, seed=np.array(seeds)).token.tolist()


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("transform", [mx.compile, mx.vmap])
def test_the_first_use_can_be_under_a_transform(transform):
    sampler = ts.Sampler(temperature=0, seed=0, backend="metal")
    found = transform(lambda scores: sampler.draw(scores).token)(mx.array(SCORES))
    assert found.tolist() == SCORES.argmax(-1).tolist()


@pytest.mark.parametrize("transform", [mx.compile, mx.vmap])
@pytest.mark.parametrize("seed", [1, None])
def test_a_call_that_would_freeze_is_refused(transform, seed):
    sampler = ts.Sampler(seed=seed)
    sampler(mx.array(SCORES)), sampler(mx.array(SCORES[0])), sampler.reset()
    with pytest.raises(ValueError, match=r"freeze.*sampler\.draw"):
        transform(lambda scores: sampler(scores))(mx.array(SCORES))
    assert sampler.position == 0


def test_greedy_has_nothing_to_freeze():
    sampler = ts.Sampler(temperature=0)
    found = mx.compile(lambda scores: sampler(scores))(mx.array(SCORES))
    assert found.tolist() == SCORES.argmax(-1).tolist()


@pytest.mark.parametrize("seed", [1, None])
def test_a_sampler_in_use_works_under_grad_and_vmap(seed):
    def tokens(backend, under_grad, under_vmap):
        mx.random.seed(3)
        sampler, scores = ts.Sampler(seed=seed, backend=backend), mx.array(SCORES[0, 0])
        drawn = [sampler(scores), sampler(scores), under_grad(sampler, scores), sampler(scores)]
        drawn.append(under_vmap(lambda row: sampler.draw(row, seed=5).token, mx.array(SCORES[0])))
        return [x.tolist() for x in drawn]

    def by_gradient(sampler, scores):
        return mx.grad(lambda scores: scores[sampler(scores)])(scores).argmax()

    found = tokens("metal", by_gradient, lambda f, rows: mx.vmap(f)(rows))
    assert found == tokens("cpu", lambda f, x: f(x), lambda f, rows: mx.stack([*map(f, rows)]))


def test_the_counting_call_works_under_grad():
    sampler, scores = ts.Sampler(seed=1), mx.array(SCORES[0, 0])
    gradient = mx.grad(lambda scores: scores[sampler(scores)])
    found = [gradient(scores).argmax().item() for _ in range(3)]
    assert found == [sampler.draw(SCORES[0, 0], position=i).token for i in range(3)]


def test_raising_on_bad_rows_is_refused():
    sampler = ts.Sampler(seed=1, on_invalid="raise")
    with pytest.raises(ValueError, match="on_invalid"):
        mx.compile(lambda scores: sampler.draw(scores).token)(mx.array(SCORES))


@pytest.mark.parametrize("transform", [mx.compile, mx.vmap])
def test_a_mask_of_flags_is_refused(transform):
    draw = transform(lambda scores, mask: ts.Sampler(seed=1).draw(scores, mask=mask).token)
    with pytest.raises(ValueError, match="a word for each token"):
        draw(mx.array(SCORES), mx.ones(SCORES.shape, mx.int32))


@pytest.mark.parametrize("transform", [mx.compile, mx.vmap])
def test_a_minimum_and_a_budget_follow_a_traced_position(transform):
    stages = [ts.LogitBias({3: 50}), ts.MinTokens(2, [3]), ts.ThinkingBudget(3, start=[1], end=[9])]
    sampler, positions = ts.Sampler(stages=[*stages, ts.Temperature(0)]), mx.arange(4)

    def draw(scores, position, tokens=(1, 2, 2, 2)):
        return sampler.draw(scores, position=position, tokens=tokens).token

    found = transform(draw)(mx.array(SCORES[:, 0]), positions).tolist()
    assert found == [*SCORES[:2, 0].argmax(-1), 3, 9]
    with pytest.raises(ValueError, match="reads an MLX array back"):
        transform(draw)(mx.array(SCORES[:, 0]), positions, mx.ones((4, 4), mx.int32))


def test_an_unseeded_call_compiles_with_the_generators_state():
    def tokens(function):
        mx.random.seed(3)
        return [function(mx.array(SCORES)).tolist() for _ in range(3)]

    sampler, state = ts.Sampler(), mx.random.state
    compiled = mx.compile(lambda scores: sampler(scores), inputs=state, outputs=state)
    assert tokens(compiled) == tokens(ts.Sampler(backend="cpu"))


def test_nothing_counts_as_traced_while_compilation_is_disabled():
    mx.disable_compile()
    try:
        assert not is_traced(mx.array(SCORES))
    finally:
        mx.enable_compile()


def test_a_thread_leaves_no_compiled_function_behind(monkeypatch):
    """MLX's own clean-up of a thread's traces races with Python's exit, and can abort it."""
    compile_, made = mx.compile, []

    def tracked(*arguments, **options):
        compiled = functools.partial(compile_(*arguments, **options))
        made.append(weakref.ref(compiled))
        return compiled

    monkeypatch.setattr(mx, "compile", tracked)
    thread = threading.Thread(target=is_traced, args=[mx.array(0)])
    thread.start()
    thread.join()
    assert [reference() for reference in made] == [None]


@pytest.mark.parametrize("with_history", [False, True])
def test_an_mlx_lm_generation(monkeypatch, with_history):
    from mlx_lm.generate import generate_step

    from tokensampler.backends.request import Request
    from tokensampler.mlx_lm import generation_kwargs

    model = tiny_llama(vocab_size=70_000)

    def generate(backend):
        penalty = 1.3 if with_history else None
        sampler = ts.Sampler(
            repetition_penalty=penalty, temperature=0.9, top_p=0.9, seed=5, backend=backend
        )
        options = generation_kwargs(sampler) if with_history else {"sampler": sampler}
        steps = generate_step(mx.array([1, 2, 3]), model, max_tokens=12, **options)
        return [token for token, _ in steps]

    right = generate("cpu")
    ts.Sampler(repetition_penalty=2).backend_for(mx.zeros(9))  # the self-check uses the CPU
    monkeypatch.setattr(Request, "to_batch", lambda *_: pytest.fail("a readback"))
    assert generate("auto") == right and len(set(right)) > 6


def test_an_unseeded_chain_with_a_hook_compiles():
    def tokens(function):
        mx.random.seed(3)
        return [function(mx.array(SCORES)).tolist() for _ in range(2)]

    stages, state = CHAINS["hook"], mx.random.state
    sampler, greedy = ts.Sampler(stages=stages), ts.Sampler(stages=[*stages, ts.Temperature(0)])
    compiled = mx.compile(lambda scores: sampler(scores), inputs=state, outputs=state)
    assert tokens(compiled) == tokens(ts.Sampler(stages=stages, backend="cpu"))
    assert tokens(mx.compile(lambda scores: greedy(scores)))[0] == SCORES.argmax(-1).tolist()


@pytest.mark.parametrize(
    "stages",
    [[ts.PresencePenalty(1, penalize_prompt=False)], [ts.XTC(0.5), lambda tokens, scores: scores]],
    ids=["a count of generated tokens", "a coin before a hook"],
)
def test_a_greedy_call_can_have_something_to_freeze(stages):
    sampler = ts.Sampler(stages=[*stages, ts.Temperature(0)])
    with pytest.raises(ValueError, match="freeze"):
        mx.compile(lambda scores: sampler(scores, tokens=[1]))(mx.array(SCORES))
