import signal
import subprocess

import pytest

from benchmarks.load import REQUESTS, TOKENS, VARIANTS, Tally, body, load
from tests.server.clients import wait_until

pytestmark = pytest.mark.slow


def memory(client):
    """The blocks that Python holds, the bytes that MLX does, and the resident bytes."""
    process, report = client.server.process, client.server.log.with_name("memory")
    client.text(max_tokens=2 * TOKENS, ignore_eos=True)  # it outlasts the requests that were left
    report.write_text("")
    process.send_signal(signal.SIGUSR1)
    wait_until(lambda: report.read_text().endswith("\n"))
    kilobytes = subprocess.check_output(["ps", "-o", "rss=", "-p", str(process.pid)])
    return *map(int, report.read_text().split()), int(kilobytes) << 10


def test_a_load_keeps_every_seeded_text_and_flat_memory(client):
    alone = {variant: {client.text(**body(variant, True))} for variant in range(VARIANTS)}
    tally = Tally()
    load(client.port, range(400), True, tally)
    before = memory(client)
    load(client.port, range(400, REQUESTS), True, tally)
    blocks, in_mlx, resident = (b - a for a, b in zip(before, memory(client), strict=True))

    assert (tally.failures, tally.tokens) == (0, REQUESTS * 3 // 4 * TOKENS)
    assert tally.texts == alone
    assert blocks < 1000  # fewer than one for each request
    assert in_mlx < 1 << 20
    assert resident < 80 << 20  # the allocators' spare memory comes and goes by tens of MB
