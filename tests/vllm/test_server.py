"""`vllm serve` on two ranks, on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import openai
import pytest

import tokensampler as ts
from tests.vllm.engines import OPTIONS, PROMPTS


def flags(options):
    for name, value in options.items():
        yield f"--{name.replace('_', '-')}"
        if isinstance(value, list):
            yield from value
        elif value is not True:
            yield json.dumps(value) if isinstance(value, dict) else str(value)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def ask(model, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = OPTIONS | {"host": "127.0.0.1", "port": port, "tensor_parallel_size": 2}
    options["logits_processors"] = [*OPTIONS["logits_processors"], "tests.vllm.witness:Witness"]
    command = [Path(sys.executable).with_name("vllm"), "serve", model.folder, *flags(options)]
    log = tmp_path_factory.mktemp("server") / "log"
    with log.open("w") as file:
        server = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)

    def ask(fields, xargs=(), **others):
        """The tokens of each choice."""
        body = {"vllm_xargs": {"tokensampler": json.dumps(fields), **dict(xargs)}}
        answer = client.completions.create(
            model=model.folder,
            prompt=PROMPTS[0],
            max_tokens=8,
            extra_body=body | {"return_token_ids": True},
            **others,
        )
        return [choice.token_ids for choice in answer.choices]

    try:
        deadline = time.monotonic() + 900
        while not is_listening(port):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-8000:]
            time.sleep(0.2)
        yield ask
    finally:
        server.terminate()
        try:
            server.wait(60)
        except subprocess.TimeoutExpired:
            os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def on_each_rank(folder):
    return [list(map(int, (folder / rank).read_text().splitlines())) for rank in "01"]


def test_a_seed_gives_the_unsharded_tokens_on_each_rank(ask, model, tmp_path):
    sampler = ts.Sampler(stages=[ts.DRY(0.8, breakers=list(b'\n:"*')), ts.Temperature(0.8)])
    fields = {"temperature": 0.8, "dry_multiplier": 0.8}
    [tokens] = ask(fields, {"witness": str(tmp_path)}, seed=7)
    assert [tokens] == model.texts(sampler, PROMPTS[0], 7, 8)
    assert on_each_rank(tmp_path) == [tokens, tokens]
    assert ask(fields, seed=7, n=2) == model.texts(sampler, PROMPTS[0], 7, 8, n=2)


def test_the_ranks_agree_without_a_seed(ask, tmp_path):
    [first], [second] = (ask({"temperature": 2}, {"witness": str(tmp_path)}) for _ in range(2))
    assert first != second
    assert on_each_rank(tmp_path) == [first + second] * 2


def test_a_bad_request_gets_status_400_and_the_server_goes_on(ask):
    with pytest.raises(openai.BadRequestError, match="dry_base must be a finite number, 1 or more"):
        ask({"dry_base": 0.5})
    with pytest.raises(openai.BadRequestError, match=r"temperature=0\.5 would do nothing"):
        ask({}, temperature=0.5)
    assert ask({"allowed_tokens": [97]}) == [[97] * 8]
