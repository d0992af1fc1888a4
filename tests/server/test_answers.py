"""Texts, choices, prompts and stops."""

import http.server
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import tokensampler as ts
from tests.mlx_lm.loops import LENGTH, expected, text_of
from tests.mlx_lm.processes import LOOPBACK
from tests.server.clients import ENDLESS
from tests.server.models import AB, NAN_TOKEN, PADDED_SIZE, THINK, A, B, C
from tests.server.recording import HELLO, TEXT, TOOLS, data_url, picture, png
from tests.server.watched_server import FATAL
from tests.support.tiny_models import EOS, VOCAB_SIZE
from tokensampler.server.schema.bodies import Body, ChatBody, CompletionBody

WARM = {"temperature": 0.9, "max_tokens": LENGTH, "banned_tokens": [EOS]}
ABC = {"model": "@abc", "max_tokens": 8}
LOOPS = pytest.mark.parametrize("loop", [{}, {"draft_model": "@drafter"}], ids=["batch", "draft"])
STREAMS = pytest.mark.parametrize("stream", [False, True])


def wanted(lm, stages, seed, prompt=TEXT, **keys):
    chain = [ts.BannedTokens([EOS]), *stages, ts.Temperature(0.9)]
    return text_of(
        lm[1], expected(lm[0], ts.Sampler(stages=chain, seed=seed), prompt.encode(), **keys)
    )


def test_seeded_requests_in_one_batch_give_the_sampler_s_texts(client, lm):
    cases = [
        ({}, []),
        ({"top_k": 20}, [ts.TopK(20)]),
        ({"top_p": 0.8, "min_p": 0.1}, [ts.TopP(0.8, keep_ties=True), ts.MinP(0.1)]),
        ({"repetition_penalty": 3}, [ts.RepetitionPenalty(3, 20)]),
        ({"dry_multiplier": 2, "dry_sequence_breakers": []}, [ts.DRY(2)]),
        ({"no_repeat_ngram_size": 1}, [ts.NoRepeatNGram(1)]),
    ]

    def text(n):
        return client.text(TEXT[n:], stream=n % 2 == 1, seed=n, **WARM, **cases[n][0])

    with client.begin({**ENDLESS, "seed": 1, "stream": True}) as endless:
        endless.recv(1)  # unless seeded requests are batched, nothing is answered from here on
        with ThreadPoolExecutor(8) as pool:
            texts = list(pool.map(text, range(len(cases))))
    assert texts == [wanted(lm, stages, n, TEXT[n:]) for n, (_, stages) in enumerate(cases)]


@LOOPS
@STREAMS
def test_n_choices_are_the_seed_s_streams_and_the_prompt_is_read_once(client, lm, loop, stream):
    prompt = f"{len(loop)}{stream}: {TEXT}"  # which no other test has left in the cache
    before = len(client.calls())
    usage = {"stream_options": {"include_usage": True}}
    answer = client.complete(prompt, n=4, seed=5, stream=stream, **usage, **WARM, **loop)
    chunks = answer if stream else [answer]
    choices = [choice for chunk in chunks for choice in chunk.choices]
    texts = ["".join(c.text for c in choices if c.index == index) for index in range(4)]
    assert texts == [wanted(lm, [], 5, prompt, stream=index) for index in range(4)]
    assert sorted(c.index for c in choices if c.finish_reason == "length") == [0, 1, 2, 3]
    assert (chunks[-1].usage.prompt_tokens, chunks[-1].usage.completion_tokens) == (len(prompt), 96)
    readings = [rows for rows, length in client.calls()[before:] if length > 8]
    assert readings == [1] * (1 + len(loop))  # the draft model reads it too
    assert client.text(prompt, seed=5, **WARM, **loop) == texts[0]


def test_the_client_s_stream_helper_adds_up_to_the_whole_answer(client):
    fields = {"n": 4, "seed": 1, "temperature": 1, "logprobs": True, "tools": TOOLS}
    whole = client.chat(model="@agent", **fields)
    chats, model = client.openai.chat.completions, client.folders["agent"]
    with chats.stream(model=model, messages=HELLO, extra_body=fields) as stream:
        streamed = stream.get_final_completion()

    def summary(choice):
        message = choice.message
        calls = [call.function.arguments for call in message.tool_calls or ()]
        entries = [(entry.id, entry.token) for entry in choice.logprobs.content]
        return message.role, message.content or None, message.reasoning, calls, entries

    assert list(map(summary, streamed.choices)) == list(map(summary, whole.choices))
    assert {choice.finish_reason for choice in streamed.choices} == {"stop", "tool_calls"}


def test_n_for_a_chat_of_several_segments_and_for_one_token(client):
    messages = [{"role": "system", "content": "Answer in rhyme."}, *HELLO]
    three = client.chat(messages, n=3, seed=1, **WARM).choices
    assert len({choice.message.content for choice in three}) == 3
    assert three[0].message == client.chat(messages, seed=1, **WARM).choices[0].message
    assert len({choice.text for choice in client.complete("q", n=3, **WARM).choices}) == 3


@LOOPS
def test_prompts_of_ids_and_lists_of_prompts(client, lm, loop):
    alone = {text: wanted(lm, [], 3, text) for text in ("one", "three")}
    fields = {"seed": 3, **WARM, **loop}
    assert client.text(list(b"one"), **fields) == alone["one"]
    for prompts in ["one", "three", "one"], [list(b"one"), list(b"three"), list(b"one")]:
        answer = client.complete(prompts, n=2, **fields)
        texts = [choice.text for choice in answer.choices]
        assert [choice.index for choice in answer.choices] == list(range(6))
        assert (texts[0], texts[2]) == (alone["one"], alone["three"])
        assert len(set(texts)) == 6
        assert answer.usage.prompt_tokens == 11


@STREAMS
def test_the_seed_in_an_answer_repeats_it(client, stream):
    def seed_and_text(**fields):
        answer = client.complete(TEXT, stream=stream, **WARM, **fields)
        chunks = answer if stream else [answer]
        (seed,) = {chunk.seed for chunk in chunks}
        return seed, "".join(chunk.choices[0].text for chunk in chunks)

    first, second = seed_and_text(), seed_and_text(seed=-1)
    assert first[1] != second[1]
    assert seed_and_text(seed=first[0]) == first


@pytest.mark.parametrize("kind", [ChatBody, CompletionBody])
def test_null_is_as_absent(client, kind):
    names = {*kind.model_fields, *kind.SPELLINGS, *kind.UNSUPPORTED} - {"prompt", "messages"}
    given = {"messages": HELLO} if kind is ChatBody else {"prompt": TEXT}
    route = "/chat/completions" if kind is ChatBody else "/v1/completions"
    bodies = given, dict.fromkeys(names) | given
    plain, nulls = (client.send(route, body | {"seed": 1}) for body in bodies)
    assert nulls.status == 200
    assert plain.data.partition(b'"model"')[2].partition(b'"usage"')[0] in nulls.data


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"seed": -1, "top_k": -1, "dry_multiplier": 0, "dry_base": 0}, "aaaaaaaa"),
        ({"logit_bias": [[A, -100]]}, "bbbbbbbb"),
        ({"min_p": 1, "min_keep": 2, "temperature": 1, "seed": 3}, "baababaa"),
        ({"max_tokens": None, "n_predict": 2}, "aa"),
        ({"max_tokens": -1, "frequency_penalty": 0.3, "stop": "b"}, "aaaa"),
        ({"frequency_penalty": 0.0404, "max_tokens": 26}, "a" * 26),
        ({"logit_bias": {EOS: 99}}, ""),
        ({"logit_bias": {EOS: 99}, "min_tokens": 3}, "aaa"),
        ({"stop": "a", "min_tokens": 3}, "aaa"),
        ({"stop_token_ids": [A], "min_tokens": 2}, "bb"),
        ({"begin_suppress_tokens": [A, B]}, "caaaaaaa"),
        ({"banned_sequences": [[A, A]]}, "abababab"),
        ({"bad_words": ["aa", "ab"]}, "acacacac"),
        ({"no_repeat_ngram_size": 2, "max_tokens": 6}, "aabaca"),
        ({"echo": True, "max_tokens": 2}, "xaa"),
        ({"echo": True, "logit_bias": {" ": 99}, "max_tokens": 2}, "x  "),
        ({"frequency_penalty": 0.3, "stop": "ab", "include_stop_str_in_output": True}, "aaaab"),
        ({"frequency_penalty": 0.3, "stop": "ab"}, "aaa"),
        ({"frequency_penalty": 0.3, "stop": "ac", "stop_token_ids": [B]}, "aaaa"),
        ({"logit_bias": {0xC3: 99}, "max_tokens": 1}, "\ufffd"),
    ],
)
@STREAMS
def test_fields_on_a_model_that_prefers_a_to_b_to_c(client, fields, text, stream):
    assert client.text(**ABC | fields, stream=stream) == text


@LOOPS
def test_ignore_eos(client, loop):
    answer = client.complete(logit_bias={EOS: 99}, ignore_eos=True, max_tokens=5, **loop)
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == ("", "length")
    assert answer.usage.completion_tokens == 5


@STREAMS
def test_a_stop_string_ends_the_text_however_the_tokens_spell_it(client, stream):
    fields = {"model": "@agent", "allowed_tokens": [AB], "max_tokens": 5, "stream": stream}
    assert client.text("a", **fields) == "ababababab"
    assert client.text("a", stop="ba", **fields) == "a"
    assert client.text("a", stop="b", include_stop_str_in_output=True, **fields) == "ab"


def test_special_tokens_can_be_skipped(client):
    fields = {"model": "@agent", "allowed_tokens": [AB + 1], "max_tokens": 2}
    assert client.text(**fields) == "<pad><pad>"
    assert client.text(skip_special_tokens=True, **fields) == ""


def test_a_thinking_budget(client):
    fields = {"model": "@agent", "logit_bias": {ord("x"): 9, C: 9}, "max_tokens": 12}
    assert client.chat(**fields).choices[0].message.reasoning == "x" * 11
    for opened in False, True:
        template = {"chat_template_kwargs": {"open_thinking": opened}}
        answer = client.chat(
            thinking_token_budget=3, banned_tokens=[THINK + 2], **template, **fields
        )
        assert answer.choices[0].message.reasoning == "xxx"
        assert answer.choices[0].message.content.startswith("acc")


def test_a_budget_finishes_the_character_and_writes_its_message(client):
    fields = {"model": "@agent", "max_tokens": 12, "chat_template_kwargs": {"open_thinking": True}}
    fields |= {"allowed_tokens": [0xC3, 0xA9], "temperature": 0}
    fields |= {"banned_sequences": [[0xC3, 0xC3], [0xA9, 0xA9], [THINK, 0xA9]]}
    answer = client.chat(thinking_budget=3, reasoning_budget_message=" So.", **fields)
    assert answer.choices[0].message.reasoning == "éé So."


def test_banned_strings_and_repetition_detection(client):
    assert client.text(banned_strings=["AA", "bab"], **ABC) == "abacabac"
    loop = {"repetition_detection": {"min_count": 3, "max_pattern_size": 4}}
    (choice,) = client.complete(**ABC, **loop).choices
    assert (choice.text, choice.finish_reason) == ("aaa", "stop")
    fields = {"model": "@agent", "logit_bias": {ord("x"): 9, C: 9}, "banned_tokens": [THINK + 2]}
    message = client.chat(**fields, **loop, max_tokens=20).choices[0].message
    assert (message.reasoning, message.content) == ("xxx", "accc")


def test_a_prompt_that_is_wholly_cached(client, lm):
    prompt = "Once" + client.text("Once", allowed_tokens=[ord("x")], max_tokens=3)
    answer = client.complete(prompt, seed=2, **WARM)
    assert answer.usage.prompt_tokens_details.cached_tokens >= len(prompt) - 2
    assert answer.choices[0].text == wanted(lm, [], 2, prompt)


def test_a_draft_model_changes_no_text(client, lm):
    fields = {"frequency_penalty": 2, "frequency_context_size": 0, "draft_model": "@drafter"}
    for drafted in 3, 0, 1, 7, 2:  # all but the first find the prompt in the cache
        text = client.text(TEXT, seed=6, num_draft_tokens=drafted, **fields, **WARM)
        assert text == wanted(lm, [ts.FrequencyPenalty(2)], 6)


def test_adapters_apply_to_the_default_model_too(client):
    fields = {"seed": 1, **WARM}
    adapted = client.text(TEXT, adapters="@adapter", **fields)
    assert adapted == client.text(TEXT, model="@random", adapters="@adapter", **fields)
    assert adapted != client.text(TEXT, **fields)


def test_ids_without_text_are_never_drawn_or_listed(client):
    fields = {"model": "@padded", "seed": 3, **WARM, "banned_tokens": [NAN_TOKEN]}
    beyond = {PADDED_SIZE - 1: 100, 10**6: 100}
    choice = client.complete(TEXT, logit_bias=beyond, logprobs=20, **fields).choices[0]
    assert choice.text == client.text(TEXT, **fields)
    assert max(e["id"] for entry in choice.logprobs.content for e in entry["top_logprobs"]) <= EOS


def test_an_image_by_url(client):
    fetched = []

    class Pictures(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            fetched.append(self.path)
            self.send_response(200 if self.path == "/red" else 404)
            self.end_headers()
            self.wfile.write(png("red"))

    with http.server.HTTPServer((LOOPBACK, 0), Pictures) as pictures:
        threading.Thread(target=pictures.serve_forever, daemon=True).start()
        url = f"http://{LOOPBACK}:{pictures.server_port}"
        try:
            fields = {"model": "@seeing", "max_tokens": 6, "n": 2}
            by_url = client.chat(picture(f"{url}/red"), **fields)
            assert by_url.choices == client.chat(picture(data_url("red")), **fields).choices
            assert "404" in client.refusal({"messages": picture(f"{url}/gone"), **fields}).message
            client.text(max_tokens=1)
            assert "only text" in client.refusal({"messages": picture(f"{url}/unread")}).message
        finally:
            pictures.shutdown()
    assert fetched == ["/red", "/gone"]


REFUSED = [
    *({name: 0.5} for name in Body.UNSUPPORTED),
    {"temperature": -1},
    {"top_h": 2},
    {"seed": 2**64},
    {"allowed_tokens": []},
    {"allowed_token_ids": [VOCAB_SIZE]},
    {"thinking_budget": 3},
    {"n": 0},
    {"n": 129},
    {"n": 128, "prompt": ["a"] * 17},
    {"best_of": 3},
    {"max_tokens": 0},
    {"num_draft_tokens": 257},
    {"top_logprobs": True},
    {"top_logprobs": 21},
    {"logprobs": 21},
    {"logprobs_mode": "raw_logits"},
    {"echo": True, "logprobs": 0, "max_tokens": 0},
    {"tool_choice": "required"},
    {"stream": "yes"},
    {"stop": [1]},
    {"stop": "\ud800"},
    {"stop": ["x"] * 20_000},
    {"stop": "x" * 20_000},
    *({"prompt": bad} for bad in ("", "\ud800", None, [], [[]], ["a", 1], [-1], [VOCAB_SIZE])),
    {"adapters": "no such folder"},
    {"adapters": "@abc"},
    {"draft_model": "/no/such/folder"},
    {"messages": ["text"]},
    {"messages": []},
    {"messages": [{"content": "no role"}]},
    {"messages": HELLO, "chat_template_kwargs": {"return_tensors": "np"}},
    {"chat_template_kwargs": [1], "messages": HELLO},
]


@pytest.mark.parametrize("fields", REFUSED, ids=lambda fields: ascii(fields)[:40])
def test_a_400_names_the_field(client, fields):
    error = client.refusal(fields)
    assert error.param == next(iter(fields))
    assert error.message.startswith(f"{error.param} ")


def test_half_a_surrogate_pair_in_a_message_is_named(client):
    messages = [{"role": "user", "content": "\ud800"}]
    assert "surrogates not allowed" in client.refusal({"messages": messages}).message


@LOOPS
def test_a_request_with_nothing_left_to_draw_fails(client, loop):
    fields = {"allowed_tokens": [A, B], "no_repeat_ngram_size": 1, **loop}
    assert sorted(client.text(max_tokens=2, **fields)) == ["a", "b"]  # a draw ahead does no harm
    with pytest.raises(openai.BadRequestError, match="no token is left to draw at token 2"):
        client.text(max_tokens=3, **fields)
    with pytest.raises(openai.APIError, match="no token is left"):
        client.text(max_tokens=3, stream=True, **fields)


def test_scores_that_are_all_nan_fail_only_their_request(client):
    fields = {"model": "@padded", "seed": 1, **WARM, "banned_tokens": [NAN_TOKEN, EOS]}
    alone = client.text(TEXT, **fields)
    with ThreadPoolExecutor(2) as pool, client.paced(0.01):
        beside = pool.submit(client.text, TEXT, **fields)
        assert "NaN" in client.refusal({"prompt": f"a{chr(NAN_TOKEN)}", **fields}, 500).message
        assert beside.result() == alone


@LOOPS
@STREAMS
def test_a_failing_model_fails_the_open_requests_and_no_later_one(client, loop, stream):
    before = client.text(TEXT, seed=4, **WARM, **loop)
    with pytest.raises(openai.APIError, match="out of memory"):
        client.text(FATAL, stream=stream, **loop)
    assert client.text(TEXT, seed=4, **WARM, **loop) == before


def test_a_model_that_cannot_be_loaded_fails_one_request(client, tmp_path):
    before = client.text(TEXT, seed=4, **WARM)
    for model in tmp_path, tmp_path / "nowhere":
        assert client.refusal({"model": str(model)}, 404).code == "model_not_found"
    assert client.text(TEXT, seed=4, **WARM) == before
