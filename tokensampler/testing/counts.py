"""Exact binomial tests of how often groups of ids were drawn.

A run has at most MOST_TESTS of them, each at level FALSE_ALARM_RATE / MOST_TESTS. So the union
bound gives the stated rate, however the tests depend on each other.
"""

import math

import numpy as np

FALSE_ALARM_RATE = 1e-6
MOST_TESTS = 100
LEVEL = FALSE_ALARM_RATE / MOST_TESTS


def p_value(count: int, draws: int, chance: float) -> float:
    """Twice the smaller tail of the binomial distribution at `count`, and at most 1."""
    if not 0 < chance < 1:
        return float(count == draws * (chance >= 1))
    k = np.arange(draws + 1)
    log_factorials = np.concatenate([[0], np.cumsum(np.log(k[1:]))])
    log_ways = log_factorials[-1] - log_factorials - log_factorials[::-1]
    with np.errstate(under="ignore"):
        pmf = np.exp(log_ways + k * math.log(chance) + (draws - k) * math.log1p(-chance))
    return min(1.0, 2 * float(min(pmf[: count + 1].sum(), pmf[count:].sum())))
