"""A regression kit for anyone's sampler."""

from collections.abc import Callable
from typing import Any

from tokensampler.plan import VOCABULARY_LIMIT
from tokensampler.stages.settings import Rule
from tokensampler.testing.checks import run_checks, synthetic_rows
from tokensampler.testing.report import Check, Report
from tokensampler.testing.subject import Subject

__all__ = ["Check", "Report", "check_sampler"]

_VOCAB_SIZE = Rule(
    "a whole number from 16 to 2^24 - 1", lambda n: 16 <= n < VOCABULARY_LIMIT, integer=True
)


def check_sampler(
    sampler: Callable[[Any], Any], *, vocab_size: int = 151_936, framework: str = "numpy"
) -> Report:
    """Test a callable from log-probabilities [..., V] to token ids [...].

    It is taken to be plain sampling at temperature 1, with rows and calls independent. A correct
    sampler fails at most once in a million runs. An exception from it fails the check that met it.

    Args:
        framework: the kind of array that it takes: "numpy", "torch" or "mlx".
    """
    if not callable(sampler):
        raise TypeError(f"sampler must be a callable from scores to token ids, but is {sampler!r}")
    size = _VOCAB_SIZE.check("vocab_size", vocab_size)
    if not isinstance(size, int):
        raise TypeError(f"vocab_size must be one number, but is {vocab_size!r}")
    checks = run_checks(Subject(sampler, framework), *synthetic_rows(size))
    return Report(f"{size:,} ids, {framework} arrays", checks)
