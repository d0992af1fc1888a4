"""DTensors, and transformers' tensor parallelism, on two gloo ranks on loopback."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from tests.hf.models import tiny_model  # noqa: E402
from tests.ranks import rank  # noqa: E402
from tests.ranks.launch import on_two_ranks  # noqa: E402


@pytest.fixture(scope="module")
def model():
    return tiny_model(vocab_size=258)  # the ranks split it in halves


@pytest.fixture(scope="module")
def ranks(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    model.save_pretrained(folder / "model")
    return on_two_ranks(rank.__name__, folder)


def assert_each_has(ranks, name, expected):
    for results in ranks:
        torch.testing.assert_close(results[name], expected, rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["vocabulary", "rows", "replicated", "partial"])
def test_a_dtensor_gives_what_the_whole_tensor_does(ranks, layout):
    assert_each_has(ranks, layout, rank.calls(rank.SCORES))


def test_the_gradient_of_a_score_reaches_the_shards(ranks):
    assert_each_has(ranks, "gradient", rank.gradient(rank.SCORES))


def test_unseeded_draws_from_a_dtensor_take_the_first_ranks_seed(ranks):
    torch.manual_seed(0)
    assert_each_has(ranks, "unseeded", rank.unseeded_calls(rank.SCORES))


def test_the_model_is_sharded(ranks, model):
    whole = model.model.layers[0].mlp.up_proj.weight
    assert torch.equal(torch.cat([results["shard"] for results in ranks]), whole)


def test_generate_gives_the_unsharded_tokens(ranks, model):
    assert_each_has(ranks, "generate", rank.generate(model, 7))


def test_unseeded_generate_takes_the_first_ranks_seed(ranks, model):
    torch.manual_seed(0)
    assert_each_has(ranks, "generate unseeded", rank.generate(model, None))
