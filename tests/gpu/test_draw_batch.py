"""ts.draw_batch on a GPU: the CPU's results, with failures settled when they are asked for."""

import numpy as np
import pytest

import tokensampler as ts
from tests.conformance.subjects import to_gpu
from tests.generation.chains import ALLOWING_2, CHAINS, PROMPT, Refusing, V, giving

pytestmark = pytest.mark.slow

SCORES = 2 * np.random.default_rng(0).standard_normal((4, 6, V), np.float32)
FIELDS = "token", "status", "logprob", "top_tokens", "top_logprobs", "model_logprob"


@pytest.mark.parametrize("logprobs", [0, 2])
def test_every_kind_of_row_reports_as_on_the_cpu(gpu, logprobs):
    chains = [CHAINS[name] for name in ("plain", "mirostat", "penalties", "hook")]
    chains += [[Refusing([3])], [Refusing(range(9)), ts.TopK(4)]]

    def reports(backend, place):
        generations = [ts.Sampler(stages=x, seed=1, backend=backend).start(PROMPT) for x in chains]
        results = [
            ts.draw_batch(generations, place(scores), logprobs=logprobs, model_logprob=True)
            for scores in SCORES
        ]
        for generation in generations:  # the reports must not rest on what the generation is now
            generation.follow([1, 2])
        return [[x.errors, *(getattr(x, name).tolist() for name in FIELDS)] for x in results]

    assert reports(gpu.name, lambda x: to_gpu(gpu.name, x)) == reports("cpu", np.asarray)


def test_a_row_that_only_the_cpu_can_draw_leaves_the_others_on_the_gpu(name, emulated):
    with emulated() as device:
        chains = CHAINS["plain"], CHAINS["mirostat"], CHAINS["plain"]
        generations = [ts.Sampler(stages=x, seed=1, backend=name).start() for x in chains]
        for scores in SCORES[:2, :3]:
            device.dispatches.clear()
            ts.draw_batch(generations, to_gpu(name, scores)).token.tolist()
        assert [x.groups for x in device.dispatches if x.kernel == "draw"] == [2]


@pytest.mark.parametrize("first", ["errors", "generations", "next step"])
def test_a_lazy_failure_is_settled_by_whatever_comes_first(gpu, first):
    sampler = ts.Sampler(temperature=0, backend=gpu.name, on_invalid="ignore")
    generations = [
        sampler.start(grammar=Refusing([1, 2])),
        sampler.replace(on_invalid="raise").start(),
        sampler.start(grammar=Refusing([0])),
        sampler.start(grammar=Refusing([1, 2], refused=[1])),
    ]
    scores = np.zeros((4, V), np.float32)
    scores[:, 0] = np.nan
    result = ts.draw_batch(generations, to_gpu(gpu.name, scores))
    if first == "errors":
        assert list(result.errors) == [1, 2, 3]
    if first == "next step":
        scores[:, 0], scores[:, 2] = 1, 2
        assert ts.draw_batch(generations, to_gpu(gpu.name, scores)).errors == {}
    right = [[1, 2], [2], [0], [2]] if first == "next step" else [[1], [], [], []]
    assert [generation.tokens for generation in generations] == right
    assert [error.rows for error in result.errors.values()] == [(1,), (2,), (3,)]


def test_step_moves_nobody_when_a_lazy_token_is_refused(gpu):
    sampler = ts.Sampler(temperature=0, backend=gpu.name)
    generations = [sampler.start(), sampler.start(grammar=Refusing([1, 2], refused=[1, 2]))]
    with pytest.raises(ts.InvalidScoresError) as caught:
        ts.step(generations, to_gpu(gpu.name, SCORES[0, :2]))
    assert caught.value.rows == (1,) and [x.tokens for x in generations] == [[], []]


def test_a_lazy_id_that_a_grammar_refuses_fails_the_next_draw(gpu):
    generation = ts.Sampler(backend=gpu.name).start(grammar=Refusing([1, 2], refused=[3]))
    generation.follow(to_gpu(gpu.name, np.array([1, 3])))
    result = ts.draw_batch([generation], to_gpu(gpu.name, SCORES[0, :1]))
    assert "not 3" in str(result.errors[0]) and 3 not in generation.tokens


@pytest.mark.parametrize("form", ALLOWING_2)
def test_masks_of_any_form_reach_the_gpu_and_a_row_beside_it(gpu, form):
    sampler, mask = ts.Sampler(seed=0, backend=gpu.name), ALLOWING_2[form]
    generations = [sampler.start(grammar=giving(mask)), sampler.replace(backend="cpu").start()]
    result = ts.draw_batch(generations, to_gpu(gpu.name, SCORES[0, :2]), mask=[None, mask])
    assert (result.token.tolist(), result.errors) == ([2, 2], {})


def test_a_gpu_that_is_given_scores_on_the_host_reports_the_best_tokens(gpu):
    def reports(backend):
        chains = CHAINS["plain"], CHAINS["penalties"], CHAINS["mirostat"]
        generations = [ts.Sampler(stages=x, seed=1, backend=backend).start(PROMPT) for x in chains]
        result = ts.draw_batch(generations, SCORES[0, :3], logprobs=2, model_logprob=True)
        return [getattr(result, name).tolist() for name in FIELDS]

    assert reports(gpu.name) == reports("cpu")


def test_a_bad_mask_on_the_gpu_fails_the_call_and_not_a_row(gpu):
    generation = ts.Sampler(stages=CHAINS["hook"], backend=gpu.name).start(PROMPT)
    scores = to_gpu(gpu.name, SCORES[0, :1])
    with pytest.raises(TypeError, match="bitmask"):
        ts.draw_batch([generation], scores, mask=scores)


def test_a_row_under_a_grammar_warns_of_nan_when_its_verdict_is_read(gpu):
    sampler = ts.Sampler(seed=0, backend=gpu.name)
    generations = [sampler.start(grammar=Refusing(allowed)) for allowed in ([1], [1, 2])]
    scores = SCORES[0, :2].copy()
    scores[1, 2] = np.nan
    result = ts.draw_batch(generations, to_gpu(gpu.name, scores))
    with pytest.warns(ts.InvalidScoresWarning, match="earlier call, row 1 .* NaN"):
        assert result.errors == {}
    assert [generation.tokens for generation in generations] == [[1], [1]]
