"""Clients that leave, stall or send too much, and the flags that guard a server."""

import contextlib
import json
import socket
import time

import openai
import pytest

from tests.server.clients import COMPLETIONS, ENDLESS, error_of, response_on, wait_until
from tests.server.recording import HELLO, TEXT
from tests.server.watched_server import MOST_SENDING


def calls_after(client, leave):
    """How often the model is called once `leave` has been, while the server serves nobody else."""
    before = len(client.calls())
    wait_until(lambda: len(client.calls()) > before + 2)
    leave()
    left = len(client.calls())
    # Another model is loaded only when nothing is running.
    assert client.text(model="@abc", max_tokens=1) == "a"
    return len(client.calls()) - left - 2  # that request calls it twice


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("loop", "step"), [({}, 1), ({"draft_model": "@drafter"}, 4)])
def test_a_client_that_leaves_stops_its_generation(client, loop, step, stream):
    with client.paced(0.1), client.begin({**ENDLESS, **loop, "stream": stream, "n": 2}) as leaving:
        assert calls_after(client, leaving.close) <= 2 * step


def test_a_client_is_seen_to_leave_after_stray_bytes(client):
    def leave():
        leaving.sendall(b"\r\n")
        time.sleep(0.05)
        leaving.close()

    with client.paced(0.1), client.begin(ENDLESS) as leaving:
        assert calls_after(client, leave) <= 2


def test_a_client_that_leaves_while_it_waits_is_never_served(client):
    with client.paced(0.1), client.begin({**ENDLESS, "stream": True}) as running:
        running.recv(1)
        with client.begin({**ENDLESS, "model": "@two", "prompt": "w" * 78}):
            time.sleep(0.3)
        assert calls_after(client, running.close) <= 2
    assert (1, 77) not in client.calls()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "JSON"),
        (b"{", "JSON"),
        (b"[]", "object"),
        ('{"prompt": "caf\xe9"}'.encode("latin-1"), "UTF-8"),
        (b'{"prompt": "a", "x": %s}' % (b"[" * 2000 + b"]" * 2000), "nested"),
        (b'{"prompt": "a", "x": %s}' % (b"[" * 100 + b"]" * 100), "nested"),
        (b'{"prompt": "a", "seed": %s}' % (b"9" * 5000), "digits"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_body_that_cannot_be_read(client, body, words):
    response = client.send(COMPLETIONS, body)
    assert response.status == 400
    assert words in error_of(response.data).message


def test_bodies_at_the_limits_and_as_editors_save_them(client):
    body = {"prompt": "x", "model": client.folders["abc"], "max_tokens": 2}
    body["stop"] = [f"{n:032}" for n in range(512)]
    text = json.dumps(body)[:-1] + ', "x": ' + "[" * 99 + "]" * 99 + ', "y": "%s"}' % ("y" * 10**6)
    for data in (
        text.encode(),
        text.encode("utf-8-sig"),
        text.encode("utf-16"),
        iter([text.encode()]),
    ):
        assert json.loads(client.send(COMPLETIONS, data).data)["choices"][0]["text"] == "aa"


def test_a_large_body_is_refused_unread(client, guarded):
    with client.connect() as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 200000000")
        connection.sendall(b"\r\n\r\n")
        response = response_on(connection)
    assert response.status == 413
    assert "67,108,864" in error_of(response.data).message
    for body in b" " * (3 << 20), iter([b" " * (1 << 16)] * 48):  # the second is sent in chunks
        assert guarded.send(COMPLETIONS, body).status == 413


def test_every_error_has_openai_s_form(client):
    for route, method, status in [("/nowhere", "GET", 404), (COMPLETIONS, "GET", 405)]:
        response = client.send(route, method=method)
        assert (response.status, error_of(response.data).type) == (status, "invalid_request_error")
    for request in b"nonsense\r\n\r\n", b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: x\r\n\r\n":
        with client.connect() as connection:
            connection.sendall(request)
            response = response_on(connection)
        assert (response.status, "HTTP" in error_of(response.data).message) == (400, True)


def test_stalled_connections_are_refused_and_hold_up_nobody(guarded):
    with contextlib.ExitStack() as stack:
        stalled = [stack.enter_context(guarded.connect()) for _ in range(66)]
        for connection in stalled[:33]:
            connection.sendall(b"POST /v1/comple")
        stalled += [stack.enter_context(guarded.begin(ENDLESS, missing=1)) for _ in range(34)]
        assert guarded.text("a", max_tokens=1) == "a"
        for connection in stalled:
            response = response_on(connection)
            assert (response.status, "stalled" in error_of(response.data).message) == (408, True)
            assert connection.recv(1) == b""


def test_of_too_many_stalled_connections_the_oldest_is_refused(client):
    with contextlib.ExitStack() as stack:
        stalled = [stack.enter_context(client.connect()) for _ in range(MOST_SENDING)]
        assert client.send("/health").status == 200
        assert response_on(stalled[0]).status == 503


def test_large_bodies_are_limited_together(guarded):
    large = {"prompt": "a", "max_tokens": 1, "unknown": "x" * 1_000_000}
    with contextlib.ExitStack() as stack:
        begun = [stack.enter_context(guarded.begin(large, missing=1)) for _ in range(10)]
        assert guarded.text("a", max_tokens=1) == "a"
        assert {response_on(connection).status for connection in begun} == {408, 503}
    assert guarded.send(COMPLETIONS, large).status == 200


def test_a_prompt_past_the_limit_is_not_tokenized(client):
    text = "x" * (2**23 + 1)
    assert "8,388,608" in client.refusal({"prompt": text}).message
    assert "8,388,608" in client.refusal({"messages": [{"role": "user", "content": text}]}).message


def test_a_slow_answer_is_no_stall_but_a_trickle_of_bytes_is(guarded):
    with guarded.paced(0.3):
        assert guarded.text("a", max_tokens=4) == "aaaa"
    with guarded.begin({"prompt": "a" * 300}, missing=300) as connection:
        connection.settimeout(0.2)
        for _ in range(250):
            with contextlib.suppress(TimeoutError):
                assert b" 408 " in connection.recv(100)
                break
            connection.sendall(b"a")
        else:
            pytest.fail("the connection was kept")


@pytest.mark.slow
def test_a_client_that_stops_reading_is_dropped(guarded):
    def dropped():
        return guarded.server.log.read_bytes().count(b"A client has left")

    before = dropped()
    body = {**ENDLESS, "stream": True, "logprobs": 20, "n": 8}
    with guarded.begin(body) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        wait_until(lambda: time.sleep(0.5) or dropped() > before)


def test_too_many_requests_get_a_503(guarded):
    with contextlib.ExitStack() as stack, guarded.paced(0.05):
        for _ in range(4):
            stack.enter_context(guarded.begin({**ENDLESS, "stream": True})).recv(1)
        response = guarded.send(COMPLETIONS, {"prompt": "a"})
        assert (response.status, error_of(response.data).code) == (503, "too_many_requests")
        assert response.headers["Retry-After"]
        assert guarded.send("/health").status == 200
    wait_until(lambda: guarded.send(COMPLETIONS, {"prompt": "a", "max_tokens": 1}).status == 200)


def test_health_fails_while_generation_is_stuck(guarded):
    with guarded.paced(3), guarded.begin(ENDLESS):
        wait_until(lambda: guarded.send("/health").status == 503)
        response = guarded.send("/health")
    assert json.loads(response.data)["status"] == "unavailable"
    assert "no step" in error_of(response.data).message
    wait_until(lambda: guarded.send("/health").data == b'{"status":"ok"}')


def test_the_api_key(guarded):
    with pytest.raises(openai.AuthenticationError):
        guarded.server.client.models.list()
    key = guarded.openai.api_key
    for given in None, key, f"Basic {key}", f"Bearer {key}x", "Bearer ", "Bearer \xe9":
        headers = {"Authorization": given} if given else {}
        for route in COMPLETIONS, "/chat/completions", "/v1/chat/completions", "/health/../x":
            response = guarded.send(route, {"prompt": "a"}, headers=headers)
            assert (response.status, error_of(response.data).code) == (401, "invalid_api_key")
    assert guarded.send("/health", headers={}).status == 200
    assert key not in guarded.server.log.read_text(errors="replace")


def test_only_model(guarded):
    assert guarded.refusal({"model": "@abc"}, 404).code == "model_not_found"
    assert guarded.refusal({"adapters": "@adapter"}).param == "adapters"
    assert guarded.refusal({"draft_model": "@agent"}).param == "draft_model"
    template = {"chat_template_kwargs": {"chat_template": "a"}, "messages": HELLO}
    assert guarded.refusal(template).param == "chat_template_kwargs"
    (listed,) = guarded.openai.models.list()
    assert guarded.text("a", model=listed.id, draft_model=None, max_tokens=2) == "aa"


def test_one_line_at_the_start_says_what_is_open(client, guarded):
    lines = [line for line in client.server.log.read_text().split("\n") if "--api-key" in line]
    assert len(lines) == 1
    assert "--only-model" in lines[0]
    assert "--only-model" not in guarded.server.log.read_text(errors="replace")[:500]


def test_origins(client, guarded):
    def allowed(client, origin, method):
        asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        response = client.send("/v1/models", method=method, headers=asking)
        return response.status, response.headers["Access-Control-Allow-Origin"]

    for method, status, without_key in ("OPTIONS", 204, 204), ("GET", 200, 401):
        assert allowed(client, "https://c.test", method) == (status, "*")
        assert allowed(guarded, "https://b.test", method) == (without_key, "https://b.test")
        assert allowed(guarded, "https://c.test", method) == (403, None)
    assert client.send(COMPLETIONS, method="OPTIONS").status == 204


def test_the_log_holds_no_control_sequence(guarded):
    assert guarded.text(TEXT, allowed_tokens=[0x1B], max_tokens=2) == "\x1b\x1b"
    guarded.send(COMPLETIONS, b"\x1b[2J")
    log = guarded.server.log.read_text(errors="replace")
    assert "DEBUG - \\x1b" in log
    assert "\x1b" not in log
