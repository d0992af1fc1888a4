"""transformers' processors as hooks."""

import multiprocessing
import pickle
import threading

import numpy as np
import pytest

import tokensampler as ts

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tokensampler import hf  # noqa: E402

V = 12
TOKENS = [3, 4, 5, 3, 4]


class Counter(transformers.LogitsProcessor):
    """Favours id 0 on its first call, id 1 on its second, and so on."""

    def __init__(self):
        self.calls = torch.zeros((), dtype=torch.int64)

    def __call__(self, input_ids, scores):
        scores[:, self.calls] += 100
        self.calls += 1
        return scores


class FavourLength(transformers.LogitsProcessor):
    def __init__(self):
        self.bonus = torch.tensor(100.0)

    def __call__(self, input_ids, scores):
        scores[:, input_ids.shape[1]] += self.bonus
        return scores


def favoured(hook, tokens):
    return int(hook(tokens, np.zeros((1, V), np.float32)).argmax())


def convert(framework, values, dtype):
    if framework == "numpy":
        return values.astype("float16" if dtype == "bfloat16" else dtype)
    if framework == "torch":
        return torch.tensor(values).to(getattr(torch, dtype))
    mx = pytest.importorskip("mlx.core")
    return mx.array(values).astype(getattr(mx, dtype))


@pytest.mark.parametrize("framework", ["numpy", "torch", "mlx"])
@pytest.mark.parametrize("leading", [(), (1,), (3,), (2, 3), (2, 1, 2), (0,)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
def test_every_framework_and_rank(framework, leading, dtype):
    values = np.broadcast_to(np.arange(V, dtype=np.float32), (*leading, V)).copy()
    scores = convert(framework, values, dtype)
    hook = hf.wrap(
        [
            FavourLength(),
            transformers.NoRepeatNGramLogitsProcessor(2),
            transformers.RepetitionPenaltyLogitsProcessor(2.0),
        ]
    )
    result = hook(convert(framework, np.array([3, 4, 6, 3], np.int32), "int32"), scores)
    expected = values.copy()
    expected[..., [3, 4, 6]] = 1.5, -np.inf, 3
    assert type(result) is type(scores) and "float32" in str(result.dtype)
    np.testing.assert_array_equal(np.asarray(result), expected)
    assert scores.tolist() == values.tolist()


def test_each_sequence_of_rank_3_has_its_own_history():
    hook = hf.wrap(transformers.NoRepeatNGramLogitsProcessor(1))
    banned = np.argwhere(np.isinf(hook([[1], [2]], np.zeros((2, 2, 4)))))
    assert banned.tolist() == [[0, 0, 1], [0, 1, 1], [1, 0, 2], [1, 1, 2]]


def test_padding_is_no_part_of_the_history():
    result = hf.wrap(FavourLength())([[7], [7, 8, 9]], np.zeros((2, V)))
    assert result.argmax(-1).tolist() == [1, 3]


def test_as_a_stage_that_prints_and_pickles():
    ngrams = transformers.LogitsProcessorList([transformers.NoRepeatNGramLogitsProcessor(3)])
    sampler = pickle.loads(pickle.dumps(ts.Sampler(stages=[hf.wrap(ngrams), ts.TopK(6)])))
    assert repr(sampler) == "Sampler(stages=[wrap(NoRepeatNGramLogitsProcessor), TopK(6)])"
    assert np.flatnonzero(sampler.probs(np.zeros(V), tokens=TOKENS)).tolist() == [0, 1, 2, 3, 4, 6]


def test_only_processors_that_read_the_history_need_one():
    scores = np.arange(V, dtype=np.float32)
    assert ts.Sampler(stages=[hf.wrap(transformers.TopKLogitsWarper(1))])(scores) == V - 1
    with pytest.raises(ValueError, match="needs the tokens so far"):
        ts.Sampler(stages=[hf.wrap(transformers.NoRepeatNGramLogitsProcessor(2))])(scores)
    stateful = ts.Sampler(stages=[hf.wrap(Counter())])
    stateful(scores)
    with pytest.raises(ValueError, match="needs the tokens so far"):
        stateful(scores)


def test_prompt_restores_what_the_loop_left_out():
    hook = hf.wrap(FavourLength(), prompt=[5, 6, 5])
    drafted = [[5], [5, 6], [5, 6, 5], [5], [5, 7]]
    assert [favoured(hook, ids) for ids in drafted] == [3, 4, 5, 3, 4]
    assert [favoured(hook, ids) for ids in ([6, 5], [6, 5, 1])] == [3, 4]
    assert [favoured(hook, ids) for ids in ([5, 6, 5], [5, 6, 5, 1])] == [3, 4]
    with pytest.raises(ValueError, match="prompt= must be the ids of the prompt in use"):
        favoured(hook, [9, 9])


def test_a_stateful_processor_is_fresh_for_each_request():
    counter = Counter()
    hook = hf.wrap(counter)
    for prompt in [1, 2], [1, 2], [7], [7, 0, 0, 5, 5, 5]:
        assert [favoured(hook, prompt + [0] * n) for n in range(3)] == [0, 1, 2]
    assert favoured(hook.for_request(), [7, 0, 0, 5, 5, 5, 0, 0, 0]) == 0
    assert counter.calls == 0


@pytest.mark.parametrize("rewound", [[1, 2], [1, 9], [1, 2, 3]])
def test_a_stateful_processor_raises_on_a_rewind(rewound):
    hook = hf.wrap(Counter())
    for ids in [1], [1, 2], [1, 2, 3]:
        favoured(hook, ids)
    with pytest.raises(ValueError, match="Counter keeps state between calls and cannot rewind"):
        favoured(hook, rewound)


def test_a_stateful_processor_is_not_shared_by_the_rows_of_a_batch():
    hook = hf.wrap(Counter())
    favoured(hook, [1, 2])
    favoured(hook, [3])
    with pytest.raises(ValueError, match="several requests share it"):
        favoured(hook, [1, 2, 0])


def test_a_processor_that_keeps_nothing_may_rewind():
    hook = hf.wrap(FavourLength()).for_request()
    assert [favoured(hook, [1] * n) for n in (1, 2, 3, 2, 3, 1)] == [1, 2, 3, 2, 3, 1]


def test_stateless_runs_the_processor_itself():
    counter = Counter()
    hook = hf.wrap(counter, stateless=True)
    assert [favoured(hook, [1] * n) for n in (1, 2, 2)] == [0, 1, 2]
    assert counter.calls == 3


def test_a_processor_that_cannot_be_copied_serves_one_request():
    counter = Counter()
    counter.native_handle = threading.Lock()
    hook = hf.wrap(counter)
    assert [favoured(hook, [1] * n) for n in (1, 2)] == [0, 1]
    with pytest.raises(ValueError, match="Counter cannot be copied"):
        favoured(hook, [2])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_a_thread_that_it_lacks():
    entered, release = threading.Event(), threading.Event()

    def slow_at_first(input_ids, scores):
        if not entered.is_set():
            entered.set()
            release.wait()
        return scores

    hook = hf.wrap(slow_at_first)
    thread = threading.Thread(target=favoured, args=(hook, [1]))
    thread.start()
    entered.wait()
    child = multiprocessing.get_context("fork").Process(target=favoured, args=(hook, [1]))
    child.start()
    release.set()
    thread.join()
    child.join(60)
    exit_code = child.exitcode
    child.kill()
    assert exit_code == 0


@pytest.mark.parametrize(
    ("tokens", "scores", "error", "message"),
    [
        ([1], [0.0, 1.0], TypeError, "scores must be a NumPy, torch or MLX array"),
        ([1], np.zeros((2, 0)), ValueError, "scores must have a last axis"),
        ([1], np.zeros(2, complex), TypeError, "their dtype is complex128"),
        ([0.5], np.zeros(2), TypeError, "tokens must be a sequence of integer ids"),
        ([[1], 2], np.zeros(2), TypeError, "tokens must be a sequence of integer ids"),
        ([[1], [2]], np.zeros((3, 2)), ValueError, "tokens must be for one row or for each"),
    ],
)
def test_bad_arrays(tokens, scores, error, message):
    with pytest.raises(error, match=message):
        hf.wrap(FavourLength())(tokens, scores)


def test_transformers_own_stateful_watermark():
    def watermark():
        return transformers.SynthIDTextWatermarkLogitsProcessor(2, [3, 1, 4], 64, 0, 8, "cpu")

    hook, scores = hf.wrap(watermark()), torch.linspace(0, 1, V)[None]
    for _ in range(2):
        stock = watermark()
        for n in range(1, 6):
            ids = torch.tensor([TOKENS[:n]])
            assert torch.equal(hook(ids, scores), stock(ids, scores.clone()))
    with pytest.raises(ValueError, match="cannot rewind"):
        hook(TOKENS[:3], scores)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"processor": transformers.TopKLogitsWarper}, "processor must be an instance"),
        ({"processor": [3]}, "processor must be an instance"),
        ({"processor": [], "prompt": "Hello"}, "prompt must be a collection of token ids"),
        ({"processor": [], "stateless": 1}, "stateless must be True or False"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(TypeError, match=message):
        hf.wrap(**arguments)


def test_a_processor_must_return_scores():
    with pytest.raises(ValueError, match=r"must return a tensor of shape \(1, 12\)"):
        favoured(hf.wrap(lambda ids, scores: scores[0]), [1])


def test_copies_share_the_model_of_classifier_free_guidance(model):
    def guidance():
        return transformers.UnbatchedClassifierFreeGuidanceLogitsProcessor(2.0, model)

    calls = []
    model.register_forward_hook(lambda module, *_: calls.append(module))
    hook, scores = hf.wrap(guidance()), torch.zeros(1, model.config.vocab_size)
    for prompt in [1, 2], [3]:
        stock = guidance()
        for ids in torch.tensor([prompt]), torch.tensor([[*prompt, 4]]):
            assert torch.equal(hook(ids, scores), stock(ids, scores).float())
    assert calls == [model] * 8
