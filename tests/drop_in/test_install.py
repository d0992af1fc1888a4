"""install() in this process, where mlx-lm is imported already."""

import concurrent.futures
import importlib
import importlib.util
import inspect
import pickle
import sys
import types
import warnings

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import sample_utils

import tokensampler as ts
import tokensampler.mlx_lm
from tests.mlx_lm.test_mlx_vlm import vlm
from tests.support.tiny_models import CONFIG, VOCAB_SIZE, tiny_llama
from tokensampler.mlx_lm import install, uninstall

SCORES = mx.zeros((1, 1000))


@pytest.fixture(autouse=True)
def _nothing_stays_installed():
    yield
    uninstall()


def is_ours(make_sampler):
    return isinstance(make_sampler(0.7), ts.Sampler)


@pytest.fixture
def program(monkeypatch):
    module = types.ModuleType("program")
    monkeypatch.setitem(sys.modules, "program", module)
    return module


def mlx_lm_globals():
    modules = {name: module for name, module in sys.modules.items() if name.startswith("mlx_lm")}
    return {f"{n}.{k}": v for n, module in modules.items() for k, v in vars(module).items()}


def test_only_make_sampler_changes_and_uninstall_puts_it_back(program):
    program.renamed = sample_utils.make_sampler
    before, finders = mlx_lm_globals(), list(sys.meta_path)
    install()
    changed = {name for name, value in mlx_lm_globals().items() if value is not before[name]}
    assert {name.rpartition(".")[2] for name in changed} == {"make_sampler"}
    assert {"mlx_lm.sample_utils.make_sampler", "mlx_lm.generate.make_sampler"} <= changed
    assert is_ours(program.renamed)
    program.imported_meanwhile = held = sample_utils.make_sampler
    uninstall()
    assert all(value is before[name] for name, value in mlx_lm_globals().items())
    assert program.renamed is program.imported_meanwhile is sample_utils.make_sampler
    assert not is_ours(held)
    assert sys.meta_path == finders


def test_a_block_leaves_things_as_it_found_them():
    with pytest.raises(KeyError), install():
        assert is_ours(sample_utils.make_sampler)
        raise KeyError
    assert not is_ours(sample_utils.make_sampler)
    install()
    first = sample_utils.make_sampler
    with install():
        assert sample_utils.make_sampler is first
    assert is_ours(sample_utils.make_sampler)
    uninstall()
    assert not is_ours(sample_utils.make_sampler)


def test_it_looks_like_the_original():
    signature = inspect.signature(sample_utils.make_sampler)
    install()
    assert inspect.signature(sample_utils.make_sampler) == signature
    assert pickle.loads(pickle.dumps(sample_utils.make_sampler)) is sample_utils.make_sampler


def test_a_module_that_is_imported_later(monkeypatch):
    monkeypatch.delitem(sys.modules, "mlx_lm.sample_utils")
    monkeypatch.delattr(sys.modules["mlx_lm"], "sample_utils")
    install()
    later = importlib.import_module("mlx_lm.sample_utils")
    assert is_ours(later.make_sampler)
    assert is_ours(importlib.reload(later).make_sampler)
    assert "def make_sampler" in later.__loader__.get_source(later.__name__)
    uninstall()
    assert not is_ours(later.make_sampler)


def test_a_lazy_module_is_not_loaded(tmp_path, monkeypatch):
    (tmp_path / "lazy.py").write_text("raise SystemExit")
    spec = importlib.util.spec_from_file_location("lazy", tmp_path / "lazy.py")
    module = importlib.util.module_from_spec(spec)
    importlib.util.LazyLoader(spec.loader).exec_module(module)
    monkeypatch.setitem(sys.modules, "lazy", module)
    monkeypatch.setitem(sys.modules, "blocked", None)
    with install():
        assert type(module) is not types.ModuleType  # as it becomes once it is loaded


def test_our_function_that_was_patched_in_by_hand_stays(monkeypatch):
    ours = tokensampler.mlx_lm.make_sampler
    monkeypatch.setattr(sample_utils, "make_sampler", ours)
    with install():
        assert sample_utils.make_sampler is ours


def test_an_unknown_argument_goes_to_the_original_with_one_warning(monkeypatch):
    def newer(temp=0.0, top_a=0.0, top_p=0.0):
        return temp, top_a, top_p

    monkeypatch.setattr(sample_utils, "make_sampler", newer)
    with install(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert sample_utils.make_sampler(0.5, top_p=0.9).top_p == 0.9
        assert not caught
        assert sample_utils.make_sampler(0.5, top_a=0.2) == (0.5, 0.2, 0.0)
        assert sample_utils.make_sampler(0.5, 0.3, 0.9) == (0.5, 0.3, 0.9)
    assert [("top_a" in str(each.message), each.filename) for each in caught] == [(True, __file__)]


def test_a_misspelt_argument_still_raises():
    with install(), pytest.warns(UserWarning, match="tmep"), pytest.raises(TypeError, match="tmep"):
        sample_utils.make_sampler(tmep=1)


@pytest.mark.parametrize("temp", [float("inf"), -1.0])
def test_a_value_that_only_the_original_takes_goes_to_it(temp):
    """An exception here would end the thread in which mlx-lm's server generates."""
    with install(), pytest.warns(UserWarning, match="temperature"):
        assert sample_utils.make_sampler(temp)(SCORES).shape == (1,)


def test_greedy_requests_share_a_sampler_so_that_a_batch_is_one_call():
    with install():
        settings = {"top_p": 0.9, "xtc_special_tokens": [2, [1]]}  # as from mlx-lm 0.31's server
        greedy, again = (sample_utils.make_sampler(**settings) for _ in range(2))
        assert greedy is again
        assert (greedy.temp, greedy.top_p) == (0, 0.9)
        assert sample_utils.make_sampler(0.7) is not sample_utils.make_sampler(0.7)


def test_mx_random_seed_repeats_a_text_in_any_thread():
    def tokens(seed):
        mx.random.seed(seed)
        sampler = sample_utils.make_sampler(1.0)
        return [sampler(mx.zeros((1, 1000))).item() for _ in range(20)]

    with install(), concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(tokens, 1).result() == tokens(1) != pool.submit(tokens, 2).result()


# In the order of mlx-vlm's parameters, of which the sixth to eighth are not mlx-lm's.
VLM_ARGUMENTS = [
    (0.7, 0.9, 0.02, 1, 30),
    (1.0, 0.0, 0.0, 1, 0, 1.5),
    (3.0, 0.0, 0.0, 1, 0, 0.0, True),
    (3.0, 0.8, 0.1, 1, 20, 2.5, True),
    (2.0, 0.7, 0.0, 1, 0, 0.0, False, 0.6),
    (1.0, 0.0, 0.0, 1, 0, -1.0, False, 0.0, 1.0, 0.05, [3]),
    (1.0, 0.9, 0.0, 1, 0, 0.0, False, 1.0, 1.0),
    (0.001,),
]


@pytest.mark.parametrize("arguments", VLM_ARGUMENTS, ids=str)
def test_mlx_vlm_keeps_its_arguments_and_its_distribution(arguments, monkeypatch):
    utils = vlm("sample_utils")
    scores = np.random.default_rng(0).normal(0, 1.5, (6, 200)).astype(np.float32)
    scores[:, 3] = scores.max(axis=1) - 0.01
    logprobs = mx.array(scores) - mx.logsumexp(mx.array(scores), axis=-1, keepdims=True)
    monkeypatch.setattr(utils, "categorical_sampling", lambda x, temp: mx.softmax(x / temp, -1))
    theirs = np.array(utils.make_sampler(*arguments)(logprobs))
    with install():
        ours = utils.make_sampler(*arguments).probs(logprobs)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_mlx_vlms_generate_step():
    llama, step = vlm("models.llama"), vlm("generate.ar").generate_step
    model = llama.Model(llama.ModelConfig.from_dict({**CONFIG, "vocab_size": VOCAB_SIZE}))
    model.language_model.update(tiny_llama().parameters())

    def tokens(**kwargs):
        mx.random.seed(3)
        steps = step(mx.array([[97, 98]]), model, None, None, max_tokens=12, **kwargs)
        return [token for token, _ in steps]

    settings = {"top_p": 0.9, "top_k": 50, "top_n_sigma": 2.0}
    ours = tokens(sampler=tokensampler.mlx_lm.make_sampler(0.9, **settings))
    assert tokens(temperature=0.9, **settings) != ours
    with install():
        assert tokens(temperature=0.9, **settings) == ours
