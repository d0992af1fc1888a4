"""On Metal a call evaluates nothing, and still gives the CPU's tokens."""

import concurrent.futures
import contextlib
import io
import re
import warnings

import numpy as np
import pytest

import tokensampler as ts
from tests.emulator import emulated_device
from tokensampler.arrays.tracing import is_scheduled
from tokensampler.backends.gpu.call import GpuCall
from tokensampler.backends.metal import device

mx = pytest.importorskip("mlx.core")

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("gpu")]

SCORES = 2 * np.random.default_rng(0).standard_normal((2, 3, 5000), np.float32)
HISTORY = np.random.default_rng(1).integers(4990, 4995, (2, 50))
MASK = np.random.default_rng(2).integers(-(2**31), 2**31, (2, 150), np.int32)
BAD = np.array([[0, 1], [np.nan, 1]], np.float32)


def lazy(values):
    return mx.array(values) * 1


def boost(tokens, scores):
    return scores.at[..., tokens[0, -1]].add(3)


CHAINS = {
    "greedy": [ts.Temperature(0)],
    "ties": [ts.TopP(0.9, keep_ties=True), ts.TopK(40, keep_ties=True), ts.Temperature(0.7)],
    "per row": [ts.Temperature([0, 1.5]), ts.TopK([[1, 0, 300]]), ts.MinP([0.1, 0.01])],
    "lists": [ts.LogitBias({7: 9.0}), ts.BannedTokens([4, 5]), ts.AllowedTokens(range(4500))],
    "penalties": [ts.RepetitionPenalty(0.3, 20), ts.PresencePenalty(-2), ts.FrequencyPenalty(-0.2)],
    "DRY": [ts.LogitBias(dict.fromkeys(range(4990, 4995), 12)), ts.DRY(3, allowed_length=1)],
    "late edit": [ts.Temperature(0.5), ts.TopP(0.99), ts.PresencePenalty(-9), ts.TopK(9)],
    "XTC": [ts.TopP(0.9), ts.XTC(0.7, 0.005, special_tokens=[7]), ts.TopK(9)],
    "generated only": [ts.FrequencyPenalty(-3, penalize_prompt=False)],
    "bans": [ts.LogitBias({4991: 20, 4992: 20}), ts.NoRepeatNGram(3), ts.BannedSequences([[4992]])],
    "minimum": [ts.LogitBias({7: 20}), ts.MinTokens(6, [7]), ts.TopK(9)],
    "hooks": [ts.Temperature(0.7), ts.TopK(999), boost, boost, ts.TopP(0.9)],
}


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("name", CHAINS)
def test_nothing_is_evaluated(name, masked):
    inputs = {
        "tokens": lazy(HISTORY.astype(np.uint32)),
        "seed": lazy(np.array([[2**64 - 1], [3]], np.uint64)),
        "position": lazy([5, 6, 7]),
        **({"mask": lazy(MASK)} if masked else {}),
    }
    scores = lazy(SCORES).astype(mx.bfloat16)
    draw = ts.Sampler(stages=CHAINS[name]).draw(scores, **inputs)
    assert not any(map(is_scheduled, [scores, draw.token, draw.status, *inputs.values()]))
    graph = io.StringIO()
    mx.export_to_dot(graph, draw.token)
    assert not re.search("Sort|Partition|Scan|CumSum", graph.getvalue())

    right = ts.Sampler(stages=CHAINS[name], backend="cpu").draw(scores, **inputs)
    assert draw.token.dtype == mx.uint32 and draw.status.dtype == mx.uint8
    assert draw.token.tolist() == right.token.tolist()
    assert draw.status.tolist() == right.status.tolist()


@pytest.mark.parametrize("name", ["greedy", "ties", "XTC"])
@pytest.mark.parametrize("shape", [(5000,), (1, 5000), (6, 5000), (2, 3, 5000), (1, 3)])
@pytest.mark.parametrize("seed", [2**64 - 1, None])
def test_repeated_calls_take_the_short_way_to_the_same_tokens(monkeypatch, name, shape, seed):
    scores = SCORES.ravel()[: np.prod(shape)].reshape(shape)

    def tokens(backend):
        mx.random.seed(7)
        sampler = ts.Sampler(stages=CHAINS[name], seed=seed, backend=backend)
        drawn = [sampler(lazy(scores))]
        with monkeypatch.context() as patch:
            if backend == "auto":
                patch.setattr(GpuCall, "run", lambda *_: pytest.fail("the long way"))
            drawn += [sampler(lazy(scores)) for _ in range(2)]
            drawn.append(sampler.draw(lazy(scores), stream=2**32 - 1, position=2**64 - 1).token)
        assert backend == "cpu" or not any(map(is_scheduled, drawn))
        return [x.tolist() for x in drawn], mx.random.uniform().item()

    assert tokens("auto") == tokens("cpu")


@pytest.mark.parametrize("name", ["penalties", "DRY", "late edit", "generated only", "bans"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_history_takes_the_short_way_too(monkeypatch, name, temperature):
    def tokens(backend):
        stages = [ts.AllowedTokens(range(4990, 4995)), *CHAINS[name], ts.Temperature(temperature)]
        sampler = ts.Sampler(stages=stages, seed=3, backend=backend)
        sampler.start().step(lazy(SCORES[0, 0]))
        generations = [sampler.start(), sampler.start(HISTORY[0, :14], stream=5)]
        with monkeypatch.context() as patch:
            patch.setattr(GpuCall, "run", lambda *_: pytest.fail("the long way"))
            drawn = [x.step(lazy(row)) for row in SCORES[:, 1] for x in generations]
            generations[1].rewind(1)
            generations[1].append(lazy(np.array([4991, 4993], np.uint32)))
            drawn += [x.step(lazy(row[None])) for row in SCORES[0] for x in generations]
        assert backend == "cpu" or not any(map(is_scheduled, drawn))
        generations[0].append(lazy(np.array([4990], np.uint64)))
        generations[0].step(lazy(SCORES[1, 0]))
        return [x.tokens for x in generations]

    assert tokens("auto") == tokens("cpu")


@pytest.mark.parametrize(
    "key", [{"seed": -1}, {"seed": 2**64}, {"stream": 2**32}, {"position": -1}, {"position": True}]
)
def test_the_short_way_refuses_bad_keys(key):
    sampler = ts.Sampler(seed=0)
    sampler(lazy(SCORES))
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(key))} must be an integer"):
        sampler.draw(lazy(SCORES), **key)


def test_the_short_way_follows_the_default_device(monkeypatch):
    sampler = ts.Sampler(seed=0)
    assert not any(is_scheduled(sampler(lazy(SCORES))) for _ in range(2))
    monkeypatch.setattr(device, "find", lambda: mx.gpu)
    with mx.stream(mx.cpu):
        assert is_scheduled(sampler(lazy(SCORES)))


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_k": 50}])
def test_no_seed_adds_no_operation(settings):
    def operations(sampler):
        graph = io.StringIO()
        mx.export_to_dot(graph, sampler(mx.array(SCORES[0])))
        return sorted(re.findall(r'label ="(\w+)"', graph.getvalue()))

    seeded, unseeded = ts.Sampler(**settings, seed=1), ts.Sampler(**settings)
    for _ in range(2):  # the long way, and then the short one
        assert operations(unseeded) == operations(seeded) != []


@pytest.mark.parametrize("name", ["greedy", "ties", "XTC", "hooks"])
def test_the_tokens_log_probability_is_lazy(name):
    scores, inputs = lazy(SCORES), {"seed": 1, "tokens": mx.array(HISTORY), "logprobs": 0}
    draw = ts.Sampler(stages=CHAINS[name]).draw(scores, **inputs)
    assert not any(map(is_scheduled, [scores, draw.token, draw.logprob]))
    right = ts.Sampler(stages=CHAINS[name], backend="cpu").draw(scores, **inputs)
    for field in "token", "logprob", "top_tokens", "top_logprobs":
        found, expected = getattr(draw, field), getattr(right, field)
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.tolist() == expected.tolist()


def test_an_unseeded_call_is_lazy_and_takes_the_cpus_seed():
    def tokens(backend):
        mx.random.seed(7)
        scores, sampler = lazy(SCORES), ts.Sampler(backend=backend)
        drawn = [sampler(scores) for _ in range(2)]
        return is_scheduled(scores), [x.tolist() for x in drawn], mx.random.uniform().item()

    ours, right = tokens("metal"), tokens("cpu")
    assert (ours[0], right[0]) == (False, True)
    assert ours[1:] == right[1:] and ours[1][0] != ours[1][1]


@pytest.mark.parametrize("dtype", ["int32", "bool_", "float64", "uint16"])
@pytest.mark.parametrize("shape", [(1,), (3,), (0, 9), (2, 1), (7, 9), (8, 9), (2, 1, 2, 40)])
def test_dtypes_and_shapes(dtype, shape):
    values = np.random.default_rng(0).integers(0, 4, shape)
    scores = mx.array(values).astype(getattr(mx, dtype), stream=mx.cpu)
    stages = [ts.TopK(3), lambda tokens, scores: scores, ts.PresencePenalty(1)]
    ours, right = (ts.Sampler(stages=stages, seed=1, backend=x) for x in ("metal", "cpu"))
    found, expected = (x(scores, tokens=mx.array([0])) for x in (ours, right))
    assert (found.shape, found.dtype) == (shape[:-1], mx.uint32)
    assert found.tolist() == expected.tolist()


def test_float64_is_never_indexed_on_the_gpu(monkeypatch):
    """A Mac raises for that. Here MLX's default device is the CPU, so the test has to."""
    stream, take, streams = mx.stream, mx.array.__getitem__, []

    @contextlib.contextmanager
    def noted(device):
        streams.append(device)
        with stream(device):
            yield
        streams.pop()

    def checked(array, index):
        assert array.dtype != mx.float64 or streams[-1:] == [mx.cpu]
        return take(array, index)

    def results(scores):
        chains = [ts.TopK(9), lambda tokens, scores: scores], [ts.Typical(0.5)], [ts.TopK(9)]
        samplers = [ts.Sampler(stages=stages, seed=1) for stages in chains]
        whole = ts.Sampler(seed=1).start()
        return [
            ts.step([sampler.start() for sampler in samplers], scores(SCORES[0])).tolist(),
            samplers[0](scores(SCORES), last=True).tolist(),
            samplers[0].start().verify([3, 4], scores(SCORES[:1])),
            whole.verify([3, 4], scores(SCORES[0]), draft_scores=scores(SCORES[1, :2])),
            samplers[0].score(scores(SCORES[0]), [3, 4, 5]).logprob.tolist(),
        ]

    monkeypatch.setattr(mx, "stream", noted)
    monkeypatch.setattr(mx.array, "__getitem__", checked)
    assert results(lambda x: mx.array(x).astype(mx.float64, stream=mx.cpu)) == results(mx.array)


def test_strided_scores_and_the_last_position():
    scores = mx.array(SCORES).transpose(1, 0, 2)[..., ::-2]
    ours, right = (ts.Sampler(seed=1, backend=x) for x in ("metal", "cpu"))
    assert ours(scores).tolist() == right(scores).tolist()
    assert ours(scores, last=True).tolist() == right(scores, last=True).tolist()


@pytest.mark.parametrize("temperature", [1, 0.7, 3, 1e-30, 1e30, 2.0**-20, 2.0**20])
def test_a_hook_sees_the_cpus_bits(temperature):
    """Random bits: every magnitude, denormals, and results that overflow or are denormal."""
    bits = np.random.default_rng(0).integers(0, 2**32, (4, 9000), np.uint32)
    bits[1] &= 0xBFFFFFFF
    bits[2] &= 0x8FFFFFFF
    bits[3] &= 0x80FFFFFF
    seen = []

    def hook(tokens, scores):
        seen.append(np.array(scores).tobytes())
        return scores

    for backend in "metal", "reference":
        stages = [ts.Temperature(temperature), ts.TopK(8000), hook]
        sampler = ts.Sampler(stages=stages, backend=backend, on_invalid="ignore")
        sampler(mx.array(bits.view(np.float32)))
    assert seen[0] == seen[1]


@pytest.mark.parametrize(
    "inputs",
    [
        {"seed": mx.array(1.5)},
        {"position": mx.arange(4)},
        {"tokens": mx.array([1.0])},
        {"tokens": mx.array(1)},
        {"tokens": mx.zeros((3, 4), mx.int32)},
        {"mask": mx.zeros((2, 200))},
        {"mask": mx.zeros((5, 200), mx.int32)},
        {"mask": mx.ones((2, 5000), mx.int32)},
        {"mask": np.ones(5000, np.uint32)},
    ],
)
def test_bad_inputs_get_the_cpus_errors(inputs):
    errors = []
    for backend in "metal", "cpu":
        with pytest.raises((TypeError, ValueError)) as caught:
            ts.Sampler(seed=0, backend=backend).draw(mx.array(SCORES), **inputs)
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]


def test_a_bitmask_that_happens_to_have_a_word_for_each_token():
    assert ts.Sampler(backend="metal")(mx.zeros(3), mask=lazy([4, 0, 0])).item() == 2


def test_threads_share_a_sampler():
    sampler = ts.Sampler(top_k=20, logit_bias={3: 1}, seed=1)

    def draw(position):
        return [sampler.draw(lazy(SCORES[0]), position=position).token.tolist() for _ in range(4)]

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(draw, range(6))) == list(map(draw, range(6)))


@pytest.mark.parametrize("stages", [[], [ts.TopK(2), lambda tokens, scores: scores]])
def test_a_bad_row_warns_two_calls_later(stages):
    sampler = ts.Sampler(stages=stages)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        mx.eval(sampler(lazy(BAD)))
        mx.eval(sampler(lazy(BAD[:1])))
        with pytest.warns(ts.InvalidScoresWarning, match="earlier call, row 1 .* NaN") as caught:
            sampler(lazy(BAD[:1]))
        assert caught[0].filename == __file__
        for _ in range(4):
            mx.eval(sampler(lazy(BAD)))


def test_the_watch_forces_nothing_and_holds_a_bounded_number():
    sampler = ts.Sampler()
    tokens = [sampler(lazy(BAD)) for _ in range(600)]
    assert not any(map(is_scheduled, tokens))
    assert len(sampler._engine.watch._backlogs[mx.array].building) <= 256
    with pytest.warns(ts.InvalidScoresWarning):
        for _ in range(3):
            mx.eval(sampler(lazy(BAD)))
    assert not any(map(is_scheduled, tokens))


@pytest.mark.parametrize("calls", [1, 2, 3, 8])
def test_the_watch_never_waits_for_the_step_that_is_running(monkeypatch, calls):
    """mlx-lm's batch loop calls a sampler once for each row, and builds one step ahead."""
    sampler, steps, ages = ts.Sampler(seed=0), {}, []
    sampler.backend_for(lazy(BAD[:1]))  # the self-check evaluates too
    monkeypatch.setattr(mx, "eval", lambda x: ages.append(step - steps[id(x)][0]))
    for step in range(6):
        draws = [sampler.draw(lazy(BAD[:1])) for _ in range(calls)]
        steps |= {id(draw.status): (step, draw) for draw in draws}
        mx.async_eval([draw.token for draw in draws])
    mx.synchronize()
    assert ages == [2] * 4 * calls


def test_the_watch_does_not_walk_the_callers_graph(monkeypatch):
    """MLX would walk it by recursion, so a long chain of lazy draws would overflow the stack."""
    export, sizes = mx.export_to_dot, []
    monkeypatch.setattr(mx, "export_to_dot", lambda f, x: export(f, x) or sizes.append(f.tell()))
    sampler, table, token = ts.Sampler(seed=0), mx.array(SCORES[0, :, :3]), 0
    for _ in range(20):
        token = sampler(table[token])
    assert sizes and max(sizes) < 500


def test_raise_raises_at_once():
    with pytest.raises(ts.InvalidScoresError, match="row 1"):
        ts.Sampler(on_invalid="raise")(lazy(BAD))


def test_a_row_is_spread_over_groups():
    sampler, scores = ts.Sampler(seed=0), mx.zeros(151_936)
    with emulated_device() as emulator:
        mx.eval(sampler(scores))
    assert [dispatch.groups for dispatch in emulator.dispatches[-3:]] == [38, 38, 1]


def test_many_short_rows_need_little_memory():
    sampler, scores = ts.Sampler(top_p=0.9, seed=0), mx.zeros((1000, 2))
    mx.eval(sampler(scores[:1]), scores)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(sampler(scores))
    assert mx.get_peak_memory() - before < 300 * len(scores)
