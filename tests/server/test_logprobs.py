import math

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.tokenizer_utils import TokenizerWrapper
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from tests.server.models import AB, A, B, C
from tests.server.recording import TEXT
from tests.support.tiny_models import EOS
from tokensampler.controls.spelling import spelling_of
from tokensampler.server.model import logprobs

ABC = {"model": "@abc", "max_tokens": 8, "temperature": 1, "seed": 3}
LOG_SUM = math.log(math.exp(3) + math.exp(2) + math.exp(1))
MODEL = {"a": 3 - LOG_SUM, "b": 2 - LOG_SUM, "c": 1 - LOG_SUM}


def chat_entries(client, **fields):
    answer = client.chat(**fields)
    chunks = answer if fields.get("stream") else [answer]
    return [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]


def best(entry):
    return [(other.token, pytest.approx(other.logprob, abs=1e-4)) for other in entry.top_logprobs]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("count", [None, 0, 2])
def test_a_chat_s_entries_spell_its_text(client, stream, count):
    entries = chat_entries(client, logprobs=True, top_logprobs=count, stream=stream, **ABC)
    assert "".join(entry.token for entry in entries) == "baababaa"
    for entry in entries:
        assert entry.bytes == [entry.id] == [ord(entry.token)]
        assert entry.logprob == pytest.approx(MODEL[entry.token], abs=1e-4)
        assert best(entry) == list(MODEL.items())[: count or 0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("asked", [{"logprobs": 1}, {"n_probs": 1}, {"top_logprobs": 1}])
def test_a_completion_s_columns(client, stream, asked):
    answer = client.complete(stream=stream, **asked, **ABC)
    parts = [chunk.choices[0].logprobs for chunk in (answer if stream else [answer])]

    def column(name):
        return [value for part in parts for value in getattr(part, name)]

    assert column("tokens") == list("baababaa")
    assert column("text_offset") == list(range(8))
    assert column("token_logprobs") == pytest.approx([MODEL[t] for t in "baababaa"], abs=1e-4)
    assert [list(top) for top in column("top_logprobs")[:2]] == [["a", "b"], ["a"]]
    assert [entry["id"] for entry in column("content")] == list(b"baababaa")


def test_none_unless_asked_for(client):
    assert client.complete(logprobs=False, top_logprobs=-1, **ABC).choices[0].logprobs is None
    assert client.complete(logprobs=0, **ABC).choices[0].logprobs.tokens == list("baababaa")


@pytest.mark.parametrize("mode", [{"logprobs_mode": "sampled"}, {"post_sampling_probs": True}])
def test_the_sampled_distribution(client, mode):
    fields = ABC | {"temperature": 0.5, "top_k": 2, "logit_bias": {C: 2.5}, "top_logprobs": 3}
    sampled = {"c": -math.log(1 + math.exp(-1)), "a": -math.log(1 + math.e)}
    entries = chat_entries(client, **mode, **fields)
    for entry in entries:
        assert entry.logprob == pytest.approx(sampled[entry.token], abs=1e-4)
        assert best(entry) == list(sampled.items())
    of_model = chat_entries(client, **fields)
    assert [entry.id for entry in of_model] == [entry.id for entry in entries]
    assert best(of_model[0]) == list(MODEL.items())


@pytest.mark.parametrize("mode", ["model", "sampled"])
@pytest.mark.parametrize("loop", [{}, {"draft_model": "@drafter"}], ids=["batch", "draft"])
def test_they_are_those_of_the_model_s_scores_at_each_position(client, lm, loop, mode):
    fields = {"temperature": 1, "seed": 1, "max_tokens": 16, "ignore_eos": True, **loop}
    answer = client.complete(TEXT, logprobs=20, logprobs_mode=mode, n=2, **fields)
    for choice in answer.choices:
        entries = choice.logprobs.content
        ids = [entry["id"] for entry in entries]
        scores = lm[0](mx.array([[*TEXT.encode(), *ids]]))[0, len(TEXT) - 1 : -1]
        rows = np.array(scores - mx.logsumexp(scores, axis=-1, keepdims=True))
        for entry, row in zip(entries, rows, strict=True):
            assert entry["logprob"] == pytest.approx(row[entry["id"]], abs=1e-3)
            top = [other["logprob"] for other in entry["top_logprobs"]]
            assert top == pytest.approx(np.sort(row)[::-1][:20], abs=1e-3)
        assert all(len(top) >= 20 for top in choice.logprobs.top_logprobs)  # bytes do not collide
        data = bytes(byte for entry in entries for byte in entry["bytes"])
        assert data == bytes(token for token in ids if token != EOS)


@pytest.mark.parametrize("mode", ["model", "sampled"])
def test_strict_json_where_two_scores_are_finite(client, mode):
    fields = ABC | {"model": "@two", "top_logprobs": 3, "logprobs_mode": mode}
    for entry in chat_entries(client, **fields):
        assert [other.id for other in entry.top_logprobs] == [A, B]


@pytest.mark.parametrize("stream", [False, True])
def test_the_tokens_that_end_a_text_have_entries_with_no_text(client, stream):
    def ids_and_tokens(**fields):
        entries = chat_entries(client, logprobs=True, stream=stream, **fields)
        return [entry.id for entry in entries], [entry.token for entry in entries]

    assert ids_and_tokens(**ABC, logit_bias={EOS: 99}, min_tokens=1) == ([B, EOS], ["b", ""])
    assert ids_and_tokens(**ABC, stop="ab") == (list(b"baab"), ["b", "a", "", ""])
    assert ids_and_tokens(model="@agent", allowed_tokens=[AB], stop="ba") == ([AB, AB], ["a", ""])


@pytest.mark.parametrize(
    ("scores", "token", "logprob", "top"),
    [
        ([0, -40, -math.inf], 1, -40, [0, 1]),
        ([0, math.nan, 0], 2, -math.log(2), [0, 2]),
        ([1, math.inf, math.inf], 1, 0, [1]),
        ([3e38, -3e38, 0], 1, -9999, [0, 2]),
    ],
)
def test_any_scores_give_finite_numbers(lm, scores, token, logprob, top):
    entry = logprobs.of_scores(spelling_of(lm[1]), token, mx.array([scores]), 20, 257)
    assert entry.logprob == pytest.approx(logprob)
    assert [other.id for other in entry.alternatives] == top
    assert all(math.isfinite(other.logprob) for other in entry.alternatives)


def test_the_bytes_of_sentencepiece_tokens():
    pieces = "<0xE2>", "\u2581the", "\xe9", "\u2581", "a", "b"
    core = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    core.normalizer = normalizers.Replace(" ", "\u2581")
    steps = decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer = TokenizerWrapper(PreTrainedTokenizerFast(tokenizer_object=core))
    spellings = [spelling_of(tokenizer)[token] for token in range(4)]
    assert spellings == [b"\xe2", b" the", b"\xc3\xa9", b" "]
