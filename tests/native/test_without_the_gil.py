"""What the module shares between threads. `make test-free-threaded` runs this with no GIL."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import tokensampler as ts

SCORES = np.sin(np.arange(2000, dtype=np.float32))


def test_a_history_may_be_refilled_while_another_thread_draws():
    """The list always holds the same ids, but in new objects. A freed one would be miscounted."""
    sampler = ts.Sampler(stages=[ts.FrequencyPenalty(-0.002, window=4096)], seed=1)
    history, stop = [1500] * 3000, threading.Event()

    def refill():
        while not stop.is_set():
            history[:] = [int("1500") for _ in range(3000)]
            _ = [int("1400") for _ in range(3000)]  # these take the freed memory

    def draw():
        draws = (
            sampler.draw(SCORES, position=3000, tokens=history, logprobs=1) for _ in range(300)
        )
        return [each.top_logprobs.tolist() for each in draws]

    alone = draw()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(refill)
        try:
            assert draw() == alone
        finally:
            stop.set()
