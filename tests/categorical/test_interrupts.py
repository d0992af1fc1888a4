"""A long batch ends between rows when a signal's handler raises, as that of Ctrl-C does."""

import signal

import numpy as np
import pytest

import tokensampler as ts
from tokensampler.backends.cpu import _core

ROWS, SIZE = 20_000, 10_000
SCORES = np.broadcast_to(np.float32([0, 1] * (SIZE // 2)), (ROWS, SIZE))


# Each of these gives a call and its output, of which no memory is used before it is written.
def cdf():
    output = np.zeros((ROWS, SIZE), np.uint64)
    return lambda: _core.fixed_point_cdf(SCORES, output), output


def search():
    table = np.tile(np.uint64([0, 1]), (ROWS, 1))
    words, output = np.zeros((ROWS, SIZE), np.uint32), np.zeros((ROWS, SIZE), np.uint32)
    return lambda: _core.categorical_search(table, words, output), output


def draws():
    output = np.zeros((ROWS, 100), np.uint32)
    return lambda: _core.categorical(SCORES, 0, output), output


def distinct_draws():
    output, drawn = np.zeros((ROWS, 100), np.uint32), np.zeros(ROWS, np.uint32)
    return lambda: _core.categorical_distinct(SCORES, 0, output, drawn), output


@pytest.fixture
def one_thread():
    threads = ts.get_num_threads()
    ts.set_num_threads(1)
    yield
    ts.set_num_threads(threads)


@pytest.mark.parametrize("job", [cdf, search, draws, distinct_draws])
def test_the_last_rows_are_never_reached(one_thread, job):
    call, output = job()
    handler = signal.signal(signal.SIGPROF, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_PROF, 0.01)  # of processor time, so within the call
            call()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
    assert output[0].any() and not output[-1].any()
