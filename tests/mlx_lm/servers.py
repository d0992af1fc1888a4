"""`tokensampler serve` on loopback, with the real openai client."""

import contextlib
import json
import socket
import time
import urllib.error
import urllib.request

import openai

from tests.mlx_lm.processes import LOOPBACK, free_port, python

COMMAND = ["-m", "tokensampler", "serve"]


class Server:
    def __init__(self, port, process, log):
        self.process, self.log = process, log
        self.url = f"http://{LOOPBACK}:{port}"
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key="unused",
            max_retries=0,
            timeout=120,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def complete(self, prompt, *, stream=False, **fields):
        return self.client.completions.create(
            model="default_model", prompt=prompt, stream=stream, extra_body=fields
        )

    def text(self, prompt, *, stream=False, **fields):
        answer = self.complete(prompt, stream=stream, **fields)
        return "".join(part.choices[0].text for part in (answer if stream else [answer]))

    def send(self, route, body=None):
        """The status and JSON of the answer, for a body that the client would not send."""
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            answer = opener.open(self.url + route, data, timeout=120)
        except urllib.error.HTTPError as error:
            answer = error
        with answer:
            return answer.status, json.load(answer)


@contextlib.contextmanager
def serving(folder, *flags, command=COMMAND):
    port, log = free_port(), folder / "server.log"
    with python([*command, "--host", LOOPBACK, "--port", str(port), *flags], log) as process:
        deadline = time.monotonic() + 300
        while not _listens(port):
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        server = Server(port, process, log)
        with server.client:
            yield server


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0
