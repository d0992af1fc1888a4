"""A small request's time and the server's memory beside each heavy request, on loopback."""

import contextlib
import http.client
import json
import re
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks import report
from benchmarks.options import Options
from benchmarks.servers import LOOPBACK, OURS, Server, serving
from benchmarks.tiny_models import CONFIG, save_tiny_llama

SMALL = {"prompt": "The ferry", "max_tokens": 3, "ignore_eos": True}
STREAM = SMALL | {"max_tokens": 10**9, "stream": True}
LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
PATIENCE = 20  # seconds for one request
PAUSE = 0.1  # seconds between two requests of a client
MB = 10**6
# The seconds of each case. The later ones take that long to reach the model.
SECONDS = [3, 3, 3, 3, 8, 8, 12, 40]
LONG_PROMPT = "a prompt of 8 MB"
CACHE_BYTES = 2 * 4 * CONFIG["hidden_size"] * CONFIG["num_hidden_layers"]  # of a token, in float32


class Strain(NamedTuple):
    seconds: float  # the small request's mean time, each weighted by its length
    growth: int  # of the bytes of the server and its workers
    own_growth: int  # of the server's alone
    tokens_read: int  # of a streamed request's prompt


def heavy_requests(share: float) -> dict[str, list[dict[str, object]]]:
    """The requests of each case, with the heavy one last."""
    texts = [f"w{number}" for number in range(int(200_000 * share))]
    words = [text.ljust(250, "x") for text in texts[: int(10_000 * share)]]
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    return {
        "an unknown model, and a stream": [STREAM, SMALL | {"model": "gpt-4o"}],
        "`n: 32`": [STREAM | {"n": 32}],
        "64 breakers": [SMALL | {"dry_multiplier": 1, "dry_sequence_breakers": ["e"] * 64}],
        "an endless template": [chat | {"chat_template_kwargs": {"chat_template": LOOPS}}],
        "200,000 biases": [SMALL | {"logit_bias": dict.fromkeys(texts, 1e-6)}],
        "10,000 long `bad_words`": [SMALL | {"bad_words": words}],
        "60 MB that are ignored": [SMALL | {"ignored": [[]] * int(20 * MB * share)}],
        LONG_PROMPT: [SMALL | {"prompt": "The ferry " * int(0.8 * MB * share), "stream": True}],
    }


def encoded(body: dict[str, object]) -> tuple[str, bytes]:
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return route, json.dumps(body, separators=(",", ":")).encode()


def ask(connection: http.client.HTTPConnection, route: str, data: bytes, read: list[int]) -> int:
    """The status. Each report of how much of the prompt has been read is added to `read`."""
    connection.request("POST", route, data)
    response = connection.getresponse()
    while chunk := response.read1(1 << 16):
        read += map(int, re.findall(rb"keepalive (\d+)", chunk))
    response.close()
    return response.status


@contextlib.contextmanager
def asking(port: int, route: str, data: bytes, read: list[int]) -> Iterator[None]:
    """A client that repeats its request, and leaves at the end of the block."""
    connection = http.client.HTTPConnection(LOOPBACK, port)
    connection.connect()
    connection.auto_open, held = False, connection.sock

    def repeat() -> None:
        with (
            contextlib.suppress(OSError, http.client.HTTPException),
            contextlib.closing(connection),
        ):
            while ask(connection, route, data, read):
                time.sleep(PAUSE)

    (client := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            held.shutdown(socket.SHUT_RDWR)
        client.join()


def resident(server: Server) -> tuple[int, int]:
    """The bytes of the server with its workers, and without."""
    table = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid=,rss="], text=True)
    rows = [list(map(int, line.split())) for line in table.splitlines()]
    sizes = {pid: size << 10 for pid, parent, size in rows if server.process.pid in (pid, parent)}
    return sum(sizes.values()), sizes[server.process.pid]


def beside(server: Server, requests: list[tuple[str, bytes]], seconds: float) -> Strain:
    times, sizes, read = [], [resident(server)], [0]
    with contextlib.ExitStack() as stack:
        for request in requests:
            stack.enter_context(asking(server.port, *request, read))
        end = time.perf_counter() + seconds
        while not times or time.perf_counter() < end:
            time.sleep(PAUSE)
            connection = http.client.HTTPConnection(LOOPBACK, server.port, PATIENCE)
            start = time.perf_counter()
            with contextlib.closing(connection), contextlib.suppress(TimeoutError):
                if (status := ask(connection, *encoded(SMALL), [])) != 200:
                    raise RuntimeError(f"the small request got the status {status}")
            times.append(time.perf_counter() - start)
            sizes.append(resident(server))
    growth, own_growth = (max(column) - column[0] for column in zip(*sizes, strict=True))
    return Strain(sum(each * each for each in times) / sum(times), growth, own_growth, max(read))


def main(options: Options) -> None:
    share = options.size(1, 0.01)

    def row(
        server: Server, name: str, bodies: list[dict[str, object]], seconds: int
    ) -> list[object]:
        requests = list(map(encoded, bodies))
        ordinary = beside(server, [encoded(STREAM)], share)
        strain = beside(server, requests, share * seconds)
        growth, apart = strain.growth, report.NOT_RUN
        if name == LONG_PROMPT:
            cache = CACHE_BYTES * strain.tokens_read
            growth = max(strain.own_growth - cache, 0)
            apart = (
                f"{report.number(strain.growth / MB)} in all; "
                f"{report.number(cache / MB)} of cache for {strain.tokens_read:,} tokens"
            )
        ratio = report.at_most(strain.seconds / ordinary.seconds, 3)
        allowed = round(100 + 10 * len(requests[-1][1]) / MB)
        return [name, ratio, report.at_most(growth / MB, allowed), apart]

    report.paragraph(
        "A request of 3 tokens beside each heavy request for 3 to 40 seconds, as a multiple of "
        "its time beside one stream. The mean is weighted by time, so that one long stall shows. "
        "The memory is that of the server and its workers. For the long prompt it leaves out the "
        "workers, one of which tokenizes it, and the KV cache. The model is a random Llama of one "
        "layer, with one token for each byte. Its prompts need no attention, so a part of one "
        "takes far less than with a real model."
    )
    with tempfile.TemporaryDirectory() as folder, serving(OURS, save_tiny_llama(folder)) as server:
        beside(server, [encoded(STREAM)], 0)
        cases = zip(heavy_requests(share).items(), SECONDS, strict=True)
        rows = (row(server, *case, seconds) for case, seconds in cases)
        report.table(
            ["Beside", "Time", "Growth of memory, MB", "With tokenizing and the cache"], rows
        )
