import signal
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import openai
import pytest

import tokensampler as ts
from tests.mlx_lm.fragile_server import FATAL
from tests.mlx_lm.loops import LENGTH, PROMPT, expected, text_of
from tests.mlx_lm.processes import two_ranks
from tests.mlx_lm.servers import COMMAND, serving
from tests.support.tiny_models import EOS, VOCAB_SIZE, save_tiny_llama, tiny_llama

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai's text completions

TEXT = bytes(PROMPT).decode()
NAN_TOKEN, PADDED_SIZE = 0x7F, 300
BANNED = [NAN_TOKEN, EOS]
FLAGS = ["--temp", "0.9", "--max-tokens", str(LENGTH)]
WARM = ts.Temperature(0.9)

# The fields of a request, and the chain that they stand for.
GOOD = [
    ({}, [WARM]),
    ({"temperature": 1.3, "top_k": 20}, [ts.TopK(20), ts.Temperature(1.3)]),
    ({"top_p": 0.8, "min_p": 0.1}, [ts.TopP(0.8, keep_ties=True), ts.MinP(0.1), WARM]),
    ({"repetition_penalty": 3}, [ts.RepetitionPenalty(3, 20), WARM]),
    ({"dry_multiplier": 2, "dry_sequence_breakers": []}, [ts.DRY(2), WARM]),
    ({"mirostat": 2, "mirostat_tau": 3}, [WARM, ts.Mirostat(3)]),
    ({"top_n_sigma": 1.5, "typical_p": 0.7}, [ts.TopNSigma(1.5), ts.Typical(0.7), WARM]),
    ({"xtc_probability": 0.5}, [ts.XTC(0.5, keep_ties=True, special_tokens=[10, EOS]), WARM]),
]
BAD = [
    {"temperature": -1},
    {"temperature": float("nan")},
    {"top_k": 0.5},
    {"top_p": 1.5},
    {"seed": -1},
    {"seed": 2**64},
    {"typical_p": [0.5, 0.6]},
    {"dry_base": 0.5},
    {"mirostat": 1},
    {"logit_bias": {"-1": 1}},
    {"logit_bias": {"1": None}},
    {"logit_bias": {"1": 10**400}},
    {"allowed_tokens": []},
    {"allowed_tokens": [VOCAB_SIZE]},
    {"messages": ["text"]},
    {"top_logprobs": True},
    {"chat_template_kwargs": [1]},
    {"stop": [1]},
    {"stop": 5},
    {"stop": "\ud800"},
    {"prompt": ""},
    {"prompt": "\ud800"},
    {"prompt": ["two", "texts"]},
]


@pytest.fixture(scope="module")
def model():
    """It has ids that the tokenizer lacks, and one token turns all later scores to NaN."""
    model = tiny_llama(vocab_size=PADDED_SIZE)
    model.model.embed_tokens.weight[NAN_TOKEN] = mx.nan
    return model


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    flags = ["--model", save_tiny_llama(folder, model), "--log-level", "DEBUG", *FLAGS]
    with serving(folder, *flags, command=["-m", "tests.mlx_lm.fragile_server"]) as server:
        yield server
        assert server.send("/health") == (200, {"status": "ok"})


def wanted(model, tokenizer, stages, seed, prompt=TEXT):
    stages = [ts.BannedTokens(BANNED), *stages]
    sampler = ts.Sampler(stages=stages, seed=seed, vocab_size=VOCAB_SIZE)
    return text_of(tokenizer, expected(model, sampler, prompt.encode()))


def test_concurrent_seeded_requests_among_bad_ones_give_the_text_they_give_alone(server, model, lm):
    def good(n):
        return server.text(TEXT[n:], stream=n % 2 == 1, seed=n, banned_tokens=BANNED, **GOOD[n][0])

    def bad(fields):
        return server.send("/v1/completions", {"prompt": TEXT, **fields})

    alone = [good(n) for n in range(8)]
    assert alone == [wanted(model, lm[1], GOOD[n][1], n, TEXT[n:]) for n in range(8)]

    # Unless seeded requests are batched, nothing is answered while this one runs.
    endless = {"seed": 1, "banned_tokens": BANNED, "max_tokens": 10**9}
    with server.complete(TEXT, stream=True, **endless) as stream, ThreadPoolExecutor(32) as pool:
        next(stream)
        not_numbers = pool.submit(server.text, f"a{chr(NAN_TOKEN)}", seed=1, top_logprobs=3)
        refusals = pool.map(bad, BAD)
        assert list(pool.map(good, range(8))) == alone
        assert [status for status, _ in refusals] == [400] * len(BAD)
        assert not_numbers.result() == text_of(lm[1], [0] * LENGTH)


@pytest.mark.parametrize("fields", BAD, ids=lambda fields: ascii(fields)[:40])
def test_a_bad_setting_gets_a_400_that_names_it(server, fields):
    status, answer = server.send("/v1/completions", {"prompt": TEXT, **fields})
    assert status == 400
    assert next(iter(fields)) in answer["error"]["message"]


def test_a_body_that_is_not_utf_8_gets_a_400(server):
    status, answer = server.send("/v1/completions", '{"prompt": "caf\xe9"}'.encode("latin-1"))
    assert status == 400
    assert "UTF-8" in answer["error"]["message"]


@pytest.mark.parametrize(("probability", "threshold"), [(1, 0.1), (0, 0)])
def test_xtc_takes_whole_numbers(server, probability, threshold):
    whole, decimal = (
        server.text(TEXT, seed=1, xtc_probability=p, xtc_threshold=t, banned_tokens=BANNED)
        for p, t in [(probability, threshold), (float(probability), float(threshold))]
    )
    assert whole == decimal


def test_the_client_raises_the_400(server):
    with pytest.raises(openai.BadRequestError, match="top_h must be above 0"):
        server.text(TEXT, top_h=2)


def test_chat_and_stop_strings(server, model, lm):
    def chat(**fields):
        answer = server.client.chat.completions.create(
            model="default_model",
            messages=[{"role": "user", "content": "hello"}],
            seed=5,
            extra_body={"banned_tokens": BANNED, **fields},
        )
        return answer.choices[0].message.content

    text = chat()
    assert text == wanted(model, lm[1], [WARM], 5, "user: hello\nassistant:")
    stop = next(letter for letter in text[3:] if letter.isascii() and letter not in text[:3])
    assert text.startswith(chat(stop=stop))
    assert stop not in chat(stop=stop)
    with pytest.raises(openai.BadRequestError, match="messages"):
        chat(chat_template_kwargs={"return_tensors": "np"})


def test_unseeded_requests_differ_even_after_a_seeded_one(server):
    def after_a_seeded_one():
        server.text(TEXT, seed=1)
        return server.text(TEXT, temperature=5, banned_tokens=BANNED)

    assert after_a_seeded_one() != after_a_seeded_one()


def test_stream_options_may_be_empty(server):
    assert server.text(TEXT, stream=True, stream_options={}, seed=1) == server.text(TEXT, seed=1)


def test_a_prompt_that_is_wholly_cached(server, model, lm):
    prompt = "Once" + server.text("Once", allowed_tokens=[ord("x")], max_tokens=3)
    answer = server.complete(prompt, seed=2, banned_tokens=BANNED)
    assert answer.usage.prompt_tokens_details.cached_tokens > 0
    assert answer.choices[0].text == wanted(model, lm[1], [WARM], 2, prompt)


def test_ids_without_text_are_never_drawn(server):
    beyond = {str(PADDED_SIZE - 1): 100, str(10**6): 100}
    assert server.text(TEXT, seed=3, logit_bias=beyond) == server.text(TEXT, seed=3)


@pytest.mark.parametrize("stream", [False, True])
def test_a_failing_model_fails_the_open_requests_and_no_later_one(server, stream):
    before = server.text(TEXT, seed=4)
    with pytest.raises(openai.APIError, match="out of memory"):
        server.text(FATAL, stream=stream)
    assert server.text(TEXT, seed=4) == before


def test_a_model_that_cannot_be_loaded_fails_one_request(server, tmp_path):
    before = server.text(TEXT, seed=4)
    assert server.send("/v1/completions", {"prompt": TEXT, "model": str(tmp_path)})[0] == 404
    assert server.text(TEXT, seed=4) == before


def test_the_log_holds_no_control_sequence(server):
    assert server.text(TEXT, allowed_tokens=[0x1B], max_tokens=2) == "\x1b\x1b"
    log = server.log.read_text(errors="replace")
    assert "DEBUG - \\x1b" in log
    assert "\x1b" not in log


def test_a_draft_model_changes_no_text_and_an_interrupt_ends_the_server(lm, draft, tmp_path):
    folders = [save_tiny_llama(tmp_path / "a", lm[0]), save_tiny_llama(tmp_path / "b", draft)]
    text = wanted(lm[0], lm[1], [ts.FrequencyPenalty(2), WARM], 6)
    fields = {"frequency_penalty": 2, "frequency_context_size": 0, "banned_tokens": BANNED}
    with serving(tmp_path, "--model", folders[0], "--draft-model", folders[1], *FLAGS) as server:
        for drafted in 3, 0, 1, 7, 2:  # all but the first find the prompt in the cache
            assert server.text(TEXT, seed=6, num_draft_tokens=drafted, **fields) == text
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(timeout=120) == 0


def test_two_ranks_serve_one_text(lm, model_folder, tmp_path):
    with serving(tmp_path, "--model", model_folder, *FLAGS, command=two_ranks(*COMMAND)) as server:
        assert server.text(TEXT, seed=8, banned_tokens=BANNED) == wanted(*lm, [WARM], 8)
