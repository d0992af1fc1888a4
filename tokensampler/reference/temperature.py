"""Temperature scales the steps that follow it. The scores themselves stay as they are."""

from tokensampler.reference.arithmetic import exp2, limit_factor, log2
from tokensampler.reference.row import Row


def temperature(row: Row, value: float) -> None:
    if value == 0:
        row.keep_top(1)
    else:
        row.temperature = limit_factor(row.temperature * value)


def dynamic_temperature(row: Row, low: float, high: float, exponent: float) -> None:
    """low + (high - low) * (entropy / its greatest possible value) ^ exponent."""
    ranking = row.rank()
    if len(ranking.ids) > 1:
        share = min(ranking.entropy / log2(len(ranking.ids)), 1.0)
        power = exp2(exponent * log2(share)) if share > 0 else float(exponent == 0)
        temperature(row, low + (high - low) * power)
