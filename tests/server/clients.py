"""Clients for a test's own server. Every answer and chunk is checked with openai's models."""

import contextlib
import http.client
import json
import socket
import time

import pytest
from openai.types import Completion, ErrorObject
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.mlx_lm.processes import LOOPBACK
from tests.mlx_lm.servers import serving
from tests.server.recording import HELLO, with_folders

COMPLETIONS, CHATS = "/v1/completions", "/v1/chat/completions"
ENDLESS = {"prompt": "a", "max_tokens": 10**9, "ignore_eos": True}


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def error_of(data):
    return ErrorObject.model_validate(strict_json(data)["error"], strict=True)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Client:
    def __init__(self, server, folders, key=None):
        self.server, self.folders = server, folders
        self.port = int(server.url.rpartition(":")[2])
        self.openai = server.client.with_options(api_key=key or "unused")
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}

    def complete(self, prompt="x", **fields):
        return self._create(self.openai.completions, Completion, {"prompt": prompt}, fields)

    def chat(self, messages=HELLO, **fields):
        kind = ChatCompletionChunk if fields.get("stream") else ChatCompletion
        return self._create(self.openai.chat.completions, kind, {"messages": messages}, fields)

    def text(self, prompt="x", **fields):
        answer = self.complete(prompt, **fields)
        chunks = answer if fields.get("stream") else [answer]
        return "".join(choice.text for chunk in chunks for choice in chunk.choices)

    def send(self, route, body=None, method=None, headers=None):
        """The response, with its `.data`, to what the openai client would not send."""
        data = json.dumps(body) if isinstance(body, dict | list) else body
        with contextlib.closing(http.client.HTTPConnection(LOOPBACK, self.port, 120)) as connection:
            method = method or ("GET" if data is None else "POST")
            connection.request(method, route, data, self.headers if headers is None else headers)
            response = connection.getresponse()
            response.data = response.read()
        return response

    def refusal(self, body, status=400, headers=None):
        route = CHATS if "messages" in body else COMPLETIONS
        body = {name: with_folders(value, self.folders) for name, value in body.items()}
        body = body if "messages" in body else {"prompt": "x", **body}
        response = self.send(route, body, headers=headers)
        assert response.status == status, response.data
        return error_of(response.data)

    def connect(self):
        return socket.create_connection((LOOPBACK, self.port), 120)

    def begin(self, body, missing=0):
        """A socket that has sent a request, all but its last `missing` bytes."""
        data = json.dumps({name: with_folders(v, self.folders) for name, v in body.items()})
        head = "".join(f"{name}: {value}\r\n" for name, value in self.headers.items())
        route = CHATS if "messages" in body else COMPLETIONS
        request = f"POST {route} HTTP/1.1\r\nHost: x\r\n{head}Content-Length: {len(data)}"
        connection = self.connect()
        connection.sendall(f"{request}\r\n\r\n{data[: len(data) - missing]}".encode())
        return connection

    def calls(self):
        """The shape of the input of each call of the model so far."""
        lines = self.server.log.with_name("calls").read_text().split("\n")[:-1]
        return [tuple(map(int, line.split())) for line in lines]

    @contextlib.contextmanager
    def paced(self, seconds):
        pace = self.server.log.with_name("pace")
        pace.write_text(str(seconds))
        try:
            yield
        finally:
            pace.write_text("0")

    def _create(self, resource, kind, given, fields):
        fields = {name: with_folders(value, self.folders) for name, value in fields.items()}
        stream, model = fields.pop("stream", False), fields.pop("model", "default_model")
        raw = resource.with_raw_response.create(
            model=model, stream=stream, extra_body=fields, **given
        )
        if not stream:
            return kind.model_validate(strict_json(raw.text), strict=True)
        return [_checked(kind, chunk.to_dict(warnings=False)) for chunk in raw.parse()]


def _checked(kind, chunk):
    """OpenAI sends a completion's chunks with a null finish_reason, which its own model forbids."""
    json.dumps(chunk, allow_nan=False)
    unfinished = [c for c in chunk["choices"] if kind is Completion and not c["finish_reason"]]
    for choice in unfinished:
        choice["finish_reason"] = "stop"
    checked = kind.model_validate(chunk, strict=True)
    for choice in checked.choices[: len(unfinished)]:
        choice.finish_reason = None
    return checked


def response_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    response.data = response.read()
    return response


@contextlib.contextmanager
def watched(folder, folders, flags, key=None):
    command = ["-m", "tests.server.watched_server", str(folder)]
    flags = [with_folders(word, folders) for word in flags.split()]
    with serving(folder, *flags, command=command) as server:
        yield Client(server, folders, key)
