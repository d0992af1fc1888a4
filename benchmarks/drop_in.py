"""mlx-lm's own server with and without `tokensampler run`, and what that adds to a start-up."""

import concurrent.futures
import contextlib
import http.client
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from benchmarks import report
from benchmarks.options import Options
from benchmarks.servers import LOOPBACK, STOCK, serving
from benchmarks.tiny_models import EOS, save_tiny_llama, tiny_llama

RUN = [sys.executable, "-m", "tokensampler", "run", "--quiet"]
CUTS = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
CASES = {  # the request's fields, and how many clients send it at once
    "T=0.7, k=50, p=0.9": (CUTS, 1),
    "the same, from 4 clients": (CUTS, 4),
    "T=1": ({"temperature": 1.0}, 1),
    "greedy": ({"temperature": 0.0}, 1),
}


def main(options: Options) -> None:
    size, length, rounds = options.size((151_936, 16, 3), (1000, 2, 1))
    report.paragraph(
        f"Tokens a second from `mlx_lm.server` on loopback, in completions of {length} tokens. The "
        f"model is a random Llama of one narrow layer and {size:,} ids, so the sampler's share is "
        "far larger than with a real one."
    )
    with tempfile.TemporaryDirectory() as folder:
        _save_model(folder, size)
        with serving([*RUN, "mlx_lm.server"], folder) as ours, serving(STOCK, folder) as stock:
            ports = [ours.port, stock.port]
            lines = [[name, *_cells(ports, *case, length, rounds)] for name, case in CASES.items()]
        report.table(["Requests", "Under `tokensampler run`", "Without it", "Ratio"], lines)
        (script := Path(folder, "empty.py")).touch()
        bare, run = _medians(_start_up, [[sys.executable, script], [*RUN, script]], 3 * rounds)
    report.paragraph(
        f"Seconds that `tokensampler run` adds to a start-up: {report.at_most(run - bare, 0.1)}."
    )


def _save_model(folder: str, size: int) -> None:
    """The server needs a text for every id, so each is a word."""
    save_tiny_llama(folder, tiny_llama(vocab_size=size))
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(size)}, "w1"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token=f"w{EOS}").save_pretrained(folder)


def _cells(ports: list[int], fields: dict, clients: int, length: int, rounds: int) -> list[str]:
    for port in ports:  # MLX compiles mlx-lm's sampler at its first use
        _tokens_a_second(port, fields, clients, 2)
    ours, stock = _medians(lambda x: _tokens_a_second(x, fields, clients, length), ports, rounds)
    return [report.number(value) for value in (ours, stock, ours / stock)]


def _tokens_a_second(port: int, fields: dict, clients: int, length: int) -> float:
    def complete(_: int) -> int:
        with contextlib.closing(http.client.HTTPConnection(LOOPBACK, port, timeout=120)) as client:
            body = {"prompt": "w2", "max_tokens": length, **fields}
            client.request("POST", "/v1/completions", json.dumps(body))
            return json.load(client.getresponse())["usage"]["completion_tokens"]

    with concurrent.futures.ThreadPoolExecutor(clients) as pool:
        start = time.perf_counter()
        return sum(pool.map(complete, range(clients))) / (time.perf_counter() - start)


def _start_up(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True)
    return time.perf_counter() - start


def _medians(measure: Callable, contestants: list, rounds: int) -> list[float]:
    """The contestants take turns."""
    results = [[measure(each) for each in contestants] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*results, strict=True)]
