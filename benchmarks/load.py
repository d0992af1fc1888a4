"""Tokens a second from `tokensampler serve` and `mlx_lm.server`, under one load on loopback."""

import asyncio
import contextlib
import json
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from benchmarks import report
from benchmarks.options import Options
from benchmarks.servers import LOOPBACK, OURS, STOCK, serving
from benchmarks.tiny_models import EOS, save_tiny_llama

CLIENTS, REQUESTS, TOKENS = 64, 2000, 8
VARIANTS = 16  # of prompt and seed
PATIENCE = 120  # seconds for one request
COMMANDS = {"`tokensampler serve`": OURS, "`mlx_lm.server`": STOCK}


@dataclass
class Tally:
    seconds: float = 0
    tokens: int = 0
    failures: int = 0  # requests that got no answer, or the wrong status
    texts: dict[int, set[str]] = field(default_factory=dict)  # of each variant


def body(variant: int, seeded: bool) -> dict[str, object]:
    return {
        "prompt": f"{variant}: The ferry left the harbour",
        "temperature": 0.9,
        "top_p": 0.95,
        "max_tokens": TOKENS,
        "logit_bias": {EOS: -100},
        **({"seed": variant} if seeded else {}),
    }


async def _request(port: int, number: int, seeded: bool, tally: Tally) -> None:
    """Of each eight, one is malformed and one leaves after its first bytes. Three are streamed."""
    variant, kind = number // 8 % VARIANTS, number % 8
    is_stream = kind % 2 == 1
    fields = {**body(variant, seeded), "stream": is_stream}
    data = json.dumps(fields | {"stream_options": {"include_usage": True}})
    if kind == 6:
        data = data[:-1] if variant % 2 else json.dumps(fields | {"temperature": -1})
    reader, writer = await asyncio.open_connection(LOOPBACK, port)
    with contextlib.closing(writer):
        head = f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(data)}\r\n\r\n"
        writer.write((head + data).encode())
        answer = (await reader.read(1 if kind == 7 else -1)).decode()
    if kind == 7:
        return
    if answer[9:12] != ("400" if kind == 6 else "200"):
        tally.failures += 1
    elif kind != 6:
        lines = [line.removeprefix("data: ") for line in answer.split("\n")]
        chunks = [json.loads(line) for line in lines if line.startswith("{")]
        text = "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])
        tally.tokens += chunks[-1]["usage"]["completion_tokens"]
        tally.texts.setdefault(variant, set()).add(text)


def load(port: int, numbers: Iterable[int], seeded: bool, tally: Tally) -> None:
    """Send these requests from all clients at once, each on a connection of its own."""

    async def client(left: Iterator[int]) -> None:
        for number in left:
            try:
                await asyncio.wait_for(_request(port, number, seeded, tally), PATIENCE)
            except (OSError, asyncio.TimeoutError):
                tally.failures += 1

    async def clients() -> None:
        left = iter(numbers)
        await asyncio.gather(*(client(left) for _ in range(CLIENTS)))

    start = time.perf_counter()
    asyncio.run(clients())
    tally.seconds += time.perf_counter() - start


def main(options: Options) -> None:
    requests, rounds = options.size((REQUESTS // 4, 2), (16, 2))
    tallies = {(name, seeded): Tally() for name in COMMANDS for seeded in (False, True)}
    with tempfile.TemporaryDirectory() as root, contextlib.ExitStack() as stack:
        model, ports = save_tiny_llama(root), {}
        for name, command in COMMANDS.items():
            ports[name] = stack.enter_context(serving(command, model)).port
            for seeded in False, True:  # MLX compiles mlx-lm's sampler at its first use
                load(ports[name], range(4), seeded, Tally())
        for first in range(0, requests, requests // rounds):
            for (name, seeded), tally in tallies.items():
                load(ports[name], range(first, first + requests // rounds), seeded, tally)

    def row(seeded: bool, target: int) -> list[object]:
        ours, stock = (tallies[name, seeded] for name in COMMANDS)
        rates = [tally.tokens / tally.seconds for tally in (ours, stock)]
        ratio = report.at_least(rates[0] / rates[1], target)
        failures = f"{ours.failures}, {stock.failures}"
        return ["seeded" if seeded else "unseeded", *map(report.number, rates), ratio, failures]

    report.paragraph(
        f"Tokens a second in finished answers, when {CLIENTS} clients send {requests:,} "
        f"completions of {TOKENS} tokens. An eighth are malformed and an eighth leave. The model "
        "has one layer and 257 ids, so this measures the servers."
    )
    report.table(["Requests", *COMMANDS, "Ratio", "Failed, of each"], [row(False, 1), row(True, 2)])
