"""mlx-lm's own programs under `tokensampler run`. Each takes seconds to start."""

import concurrent.futures
import os
import re
import signal
import subprocess
import sys

import mlx.core as mx
import mlx_lm
import pytest

from tests.mlx_lm.processes import OFFLINE, ROOT
from tests.mlx_lm.servers import serving
from tokensampler.mlx_lm import make_sampler

RUN = ["-m", "tokensampler", "run"]
LENGTH = 24
MESSAGES = [{"role": "user", "content": "hello"}]


def run(*arguments, typed=""):
    command = [sys.executable, *RUN, *arguments]
    options = {"cwd": ROOT, "env": os.environ | OFFLINE, "capture_output": True, "text": True}
    done = subprocess.run(command, input=typed, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout, drawn(done.stderr)


def drawn(log):
    last = log.splitlines()[-1]
    return int(re.fullmatch(r"tokensampler: drew (\d+) tokens on the \w+ back end", last)[1])


def visible(text):
    return "".join(letter for letter in text if "!" <= letter <= "~")


def our_text(folder, *, is_served=False):
    """What mlx-lm writes when it is given our sampler."""
    mx.random.seed(3)
    model, tokenizer = mlx_lm.load(folder)  # which takes random numbers too
    if is_served:
        mx.random.seed(3)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)
    sampler = make_sampler(1, 0.9)
    text = mlx_lm.generate(model, tokenizer, prompt, max_tokens=LENGTH, sampler=sampler)
    assert len(visible(text)) > 4
    return visible(text)


def flags(folder):
    return "--model", folder, "--seed=3", "--temp=1", "--top-p=0.9", f"--max-tokens={LENGTH}"


def test_generate(model_folder):
    output, count = run("mlx_lm.generate", *flags(model_folder), "--prompt=hello", "--verbose=F")
    assert visible(output) == our_text(model_folder)
    assert count == LENGTH + 1  # mlx-lm draws one token ahead


@pytest.mark.slow
def test_chat(model_folder):
    output, count = run("mlx_lm.chat", *flags(model_folder), typed="hello\nq\n")
    assert our_text(model_folder) in visible(output)
    assert count == LENGTH + 1


@pytest.mark.slow
def test_server(model_folder, tmp_path):
    fields = {"messages": MESSAGES, "temperature": 1.0, "top_p": 0.9, "max_tokens": LENGTH}
    with serving(tmp_path, "--model", model_folder, command=[*RUN, "mlx_lm.server"]) as server:

        def complete(**others):
            status, answer = server.send("/v1/chat/completions", fields | others)
            assert status == 200, answer
            text = answer["choices"][0]["message"].get("content") or ""
            return visible(text), answer["usage"]["completion_tokens"]

        answers = [complete(seed=3), complete(seed=3)]
        assert answers[0][0] == answers[1][0] == our_text(model_folder, is_served=True)
        with concurrent.futures.ThreadPoolExecutor(4) as pool:  # unseeded ones run in a batch
            answers += pool.map(lambda temp: complete(temperature=temp), [0.0, 0.0, 1.0, 1.0])
        assert answers[2] == answers[3]
        server.process.send_signal(signal.SIGINT)
        server.process.wait(60)
    assert drawn(server.log.read_text()) >= sum(count for _, count in answers)
