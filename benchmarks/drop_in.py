"""mlx-lm's own server with and without `tokensampler run`, and what that adds to a start-up."""

import concurrent.futures
import contextlib
import http.client
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import report
from benchmarks.options import Options

LOOPBACK = "127.0.0.1"
VOCAB_SIZE = 151_936
RUN = [sys.executable, "-m", "tokensampler", "run", "--quiet"]
SERVERS = {"alone": [sys.executable, "-m", "mlx_lm", "server"], "ours": [*RUN, "mlx_lm.server"]}
CUTS = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
CASES = {  # the request's fields, and how many clients send it at once
    "T=0.7, k=50, p=0.9": (CUTS, 1),
    "the same, from 4 clients": (CUTS, 4),
    "T=1": ({"temperature": 1.0}, 1),
    "greedy": ({"temperature": 0.0}, 1),
}


def save_model(folder: Path) -> None:
    """A random Llama of one narrow layer, whose scores have a standard deviation near 3."""
    import mlx.core as mx
    from mlx_lm.models import llama
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    config = {"model_type": "llama", "vocab_size": VOCAB_SIZE, "rms_norm_eps": 1e-5}
    config |= {"hidden_size": 16, "intermediate_size": 16, "tie_word_embeddings": False}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    mx.random.seed(0)
    model = llama.Model(llama.ModelArgs.from_dict(config))
    model.lm_head.weight = 0.75 * mx.random.normal(model.lm_head.weight.shape)
    model.save_weights(str(folder / "model.safetensors"))
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    words = models.WordLevel({f"w{token}": token for token in range(VOCAB_SIZE)}, "w1")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), eos_token="w0")
    tokenizer.save_pretrained(folder)


@contextlib.contextmanager
def started(command: list[str], folder: str) -> Iterator[tuple[subprocess.Popen, int]]:
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--model", folder, "--host", LOOPBACK, "--port", str(port), "--log-level", "ERROR"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    with subprocess.Popen([*command, *flags], env=environment, stderr=subprocess.DEVNULL) as server:
        try:
            yield server, port
        finally:
            server.kill()


def wait_for(server: subprocess.Popen, port: int) -> None:
    while server.poll() is None:
        with contextlib.suppress(OSError), socket.create_connection((LOOPBACK, port)):
            return
        time.sleep(0.1)
    raise RuntimeError(f"{' '.join(server.args)} has ended")


def tokens_a_second(port: int, fields: dict[str, float], clients: int, length: int) -> float:
    def complete(_: int) -> int:
        with contextlib.closing(http.client.HTTPConnection(LOOPBACK, port, timeout=120)) as client:
            body = {"prompt": "w2", "max_tokens": length, **fields}
            client.request("POST", "/v1/completions", json.dumps(body))
            return json.load(client.getresponse())["usage"]["completion_tokens"]

    with concurrent.futures.ThreadPoolExecutor(clients) as pool:
        start = time.perf_counter()
        return sum(pool.map(complete, range(clients))) / (time.perf_counter() - start)


def start_up(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True)
    return time.perf_counter() - start


def medians(measure: Callable, contestants: list, rounds: int) -> list[float]:
    """The contestants take turns."""
    results = [[measure(each) for each in contestants] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*results, strict=True)]


def main(options: Options) -> None:
    length, rounds = options.size((16, 3), (2, 1))
    report.heading("mlx-lm's server under `tokensampler run`")
    report.paragraph(
        f"Tokens a second from `mlx_lm.server` on loopback, in completions of {length} tokens: the "
        f"median of {rounds} interleaved rounds. The model is a random Llama of one narrow layer "
        f"and {VOCAB_SIZE:,} ids, so the sampler's share is far larger than with a real one."
    )
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        save_model(Path(folder))
        servers = [stack.enter_context(started(command, folder)) for command in SERVERS.values()]
        for server in servers:
            wait_for(*server)
        ports = [port for _, port in servers]

        def row(name: str, fields: dict[str, float], clients: int) -> list[str]:
            for port in ports:  # MLX compiles mlx-lm's sampler at its first use
                tokens_a_second(port, fields, clients, 2)
            alone, ours = medians(
                lambda port: tokens_a_second(port, fields, clients, length), ports, rounds
            )
            return [name, *map(report.number, (ours, alone, ours / alone))]

        rows = (row(name, *case) for name, case in options.select(CASES).items())
        report.table(["Requests", "With it", "Without", "Ratio"], rows)
        (script := Path(folder, "empty.py")).touch()
        bare, run = medians(start_up, [[sys.executable, script], [*RUN, script]], 3 * rounds)
    report.paragraph(
        f"Seconds that it adds to a script's start-up: {report.at_most(run - bare, 0.1)}."
    )
