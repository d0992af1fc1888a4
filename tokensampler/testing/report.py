"""What the kit found."""

from dataclasses import dataclass
from typing import ClassVar

from tokensampler.terminal import escape_controls
from tokensampler.testing.counts import FALSE_ALARM_RATE

_RESULTS = {True: "pass", False: "FAIL", None: "skip"}


@dataclass(frozen=True)
class Check:
    """`passed` is None if the check does not apply, as bfloat16 does not to NumPy."""

    name: str
    passed: bool | None
    detail: str


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as a table, and is true if no check failed."""

    title: str
    checks: tuple[Check, ...]
    false_alarm_rate: ClassVar[float] = FALSE_ALARM_RATE

    @property
    def failures(self) -> tuple[Check, ...]:
        return tuple(check for check in self.checks if check.passed is False)

    @property
    def passed(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        rows = [("check", "result", "detail")]
        rows += [(check.name, _RESULTS[check.passed], check.detail) for check in self.checks]
        width = max(len(name) for name, _, _ in rows)
        ran = sum(check.passed is not None for check in self.checks)
        verdict = f"Passed all {ran}" if self.passed else f"FAILED {len(self.failures)} of {ran}"
        lines = [
            self.title,
            *(f"{name:<{width}}  {result:<6}  {detail}" for name, result, detail in rows),
            f"{verdict} checks. False-alarm rate: at most {self.false_alarm_rate:g} a run.",
        ]
        return "\n".join(escape_controls(line).replace("\n", "\\n") for line in lines)
