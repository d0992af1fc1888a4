"""A mapping in some dialect, checked and put into our own names."""

import contextlib
import dataclasses
import numbers
import reprlib
from collections.abc import Iterator, Mapping, Sized
from typing import Any

from tokensampler.settings.dialects import Dialect
from tokensampler.settings.table import ENTRIES

MOST_IDS = 1 << 20  # in one list


class SettingError(ValueError):
    """A setting that cannot be honoured. The message starts with its name."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field, self.problem = field, problem

    def __str__(self) -> str:
        return f"{self.field} {self.problem}"


class _SettingTypeError(SettingError, TypeError):
    pass


@dataclasses.dataclass(frozen=True)
class Settings:
    """Checked settings.

    Attributes:
        values: those that were given, by our names. One is None if a `Span` has turned it off.
        spelled: the name under which each was given, for an error to use.
    """

    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    spelled: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, given: Mapping[str, object], dialect: Dialect) -> "Settings":
        """None counts as absent. A SettingError names the first setting at fault."""
        settings = cls()
        for spelling, value in given.items():
            if value is None or value in dialect.unsupported.get(spelling, ()):
                continue
            if spelling in dialect.unsupported:
                raise SettingError(spelling, "is not supported: leave it out")
            if spelling not in dialect.names:
                raise SettingError(reprlib.repr(spelling), f"is not a setting of {dialect.name}")
            name = dialect.names[spelling]
            other, settings.spelled[name] = settings.spelled.get(name), spelling
            with settings.blaming(name):
                value = _checked(name, value, dialect)
            if settings.values.setdefault(name, value) != value:
                raise SettingError(spelling, f"is another name for {other}, but they differ")
        return settings

    def get(self, name: str) -> Any:
        return self.values.get(name)

    def over(self, defaults: "Settings") -> "Settings":
        """These, and of the defaults what these leave out."""
        kept = defaults.values
        # A penalty's own window outranks penalty_window, but not if it is only a default.
        if "penalty_window" in self.values:
            kept = {name: v for name, v in kept.items() if not name.endswith("_context_size")}
        return Settings(kept | self.values, self.spelled)

    def error(self, name: str, problem: str) -> SettingError:
        return SettingError(self.spelled.get(name, name), problem)

    @contextlib.contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """Report a bad value inside as a fault of this setting, under the name that it came by."""
        try:
            yield
        except SettingError:
            raise
        except (TypeError, ValueError) as error:
            subject, _, rest = f"{error!s:.250}".partition(" ")
            problem = rest if subject == name else f"cannot be used: {subject} {rest}"
            kind = _SettingTypeError if isinstance(error, TypeError) else SettingError
            raise kind(self.spelled.get(name, name), problem) from None


def _checked(name: str, value: Any, dialect: Dialect) -> object:
    entry = ENTRIES[name]
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        for names, low, high, means in dialect.spans:
            if name in names.split() and low <= value <= high:  # type: ignore[operator]
                return means
    if isinstance(value, list | tuple) and entry.form in ("number", "count", "flag"):
        if dialect.is_one_row or name == "seed":
            raise TypeError(f"{name} must be one value, but is {reprlib.repr(value)}")
    elif dialect.is_one_row and isinstance(value, Sized) and len(value) > MOST_IDS:
        raise ValueError(f"{name} must hold at most {MOST_IDS:,} items, but holds {len(value):,}")
    return entry.check(name, value)
