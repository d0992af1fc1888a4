"""A web page gets only what it was given."""

import argparse

import pytest

from tests.mlx_lm.processes import LOOPBACK
from tests.server.clients import CHATS, COMPLETIONS, error_of
from tests.server.recording import HELLO, picture
from tokensampler.server.errors import ApiError
from tokensampler.server.http.intake import make_job
from tokensampler.server.http.middleware import is_guest
from tokensampler.server.schema.bodies import CompletionBody

PAGE = {"Origin": "https://c.test", "Content-Type": "text/plain"}
POWERS = [
    {"model": "@abc"},
    {"model": "/no/such/folder"},
    {"model": "nobody/nothing"},
    {"draft_model": "@drafter"},
    {"adapters": "@adapter"},
    {"messages": HELLO, "chat_template_kwargs": {"chat_template": "a"}},
    {"messages": picture(f"http://{LOOPBACK}:0/red")},
]


def test_an_origin_that_is_not_allowed_is_refused_before_its_body_is_read(guarded):
    for origin in "https://c.test", "https://a.test.c.test", "null", "http://localhost", "":
        headers = guarded.headers | PAGE | {"Origin": origin}
        for route, body in (COMPLETIONS, b"{"), (CHATS, b"{"), ("/v1/models", None):
            response = guarded.send(route, body, headers=headers)
            assert response.status == 403
            assert "--allowed-origins" in error_of(response.data).message
    headers = guarded.headers | {"Origin": "https://b.test"}
    assert guarded.send(COMPLETIONS, {"prompt": "a", "max_tokens": 1}, None, headers).status == 200


@pytest.mark.parametrize("fields", POWERS, ids=lambda fields: ascii(fields)[-40:])
def test_a_page_has_none_of_the_user_s_powers(client, fields):
    error = client.refusal(fields, 403, PAGE)
    assert error.param == list(fields)[-1]
    assert "--allowed-origins" in error.message


def test_a_page_may_chat_with_a_listed_model_and_one_on_loopback_with_any(client):
    body = {"messages": HELLO, "max_tokens": 1, "chat_template_kwargs": {"enable_thinking": False}}
    for name in None, "default_model", client.openai.models.list().data[-1].id:
        response = client.send(CHATS, body | {"model": name}, headers=PAGE)
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (200, "*")
    body["model"] = client.folders["abc"]
    assert client.send(CHATS, body, headers={"Origin": "http://localhost:3000"}).status == 200


def test_who_is_a_guest():
    def guests(origins, api_key=None, allowed=None):
        flags = argparse.Namespace(api_key=api_key, allowed_origins=allowed)
        return [origin for origin in origins if is_guest(origin, flags)]

    near = [
        None,
        "http://localhost",
        "http://127.0.0.1:8000",
        "http://[::1]:1",
        "app://a.localhost",
    ]
    far = ["null", "", "http://localhost.c.test", "http://127.0.0.1.c.test", "http://[", "file://"]
    assert guests(near + far) == far
    assert guests(far, api_key="key") == guests(far, allowed=["*"]) == []


def test_a_page_cannot_put_the_draft_model_in_the_model_s_place():
    flags = argparse.Namespace(model="a/large", draft_model="a/small", only_model=False)
    with pytest.raises(ApiError, match=r"model: .*--allowed-origins"):
        make_job(flags, None, CompletionBody, b'{"prompt": "x", "model": "a/small"}', True, 0)
